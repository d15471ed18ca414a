"""Overwrites some of a float model's weights in place, so that its graphs stay valid.

Only the code that builds a layer knows how it cuts, joins and reorders the checkpoint's tensors.
So that code runs again, with NaN for each tensor that is to stay. Wherever it would keep a weight,
the numbers go into the one that it kept before.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from minispec.api.errors import CheckpointError, ConfigError
from minispec.config import EngineConfig
from minispec.engine.model.architecture import Architecture
from minispec.engine.model.basis import is_finite
from minispec.engine.model.decoder import ENDS, Decoder
from minispec.engine.model.files import ModelFiles
from minispec.engine.model.linear import Float16Linear, Kernels, Linear, overflows_float16
from minispec.engine.model.weights import EMBEDDING, HEAD, Index, SafetensorsWeights, Weights

Tensors = Mapping[str, torch.Tensor]
Source = str | os.PathLike[str] | Tensors | Iterable[tuple[str, torch.Tensor]]


def refuse_unless_float(config: EngineConfig, arch: Architecture) -> None:
    obstacles = {
        "a checkpoint that has a quantization_config": arch.scheme,
        f"quantization {config.quantization}": config.quantization,
        "kv_cache_dtype fp8, whose scales follow from them": config.kv_cache_dtype == "fp8",
        "a simulated device": config.simulated,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise ConfigError(f"weights cannot be updated with {obstacle}")


class Update:
    """New weights, by the model's parts. All are checked as this is made."""

    def __init__(self, model: Decoder, source: Source) -> None:
        self._model = model
        self._read: Callable[[str], torch.Tensor]
        if isinstance(source, str | os.PathLike):
            if not os.path.isdir(source):
                raise CheckpointError(f"there is no folder {source}")
            stored = SafetensorsWeights(ModelFiles(os.fspath(source)))
            names, self._read, whole = stored.names, stored.__getitem__, True
        else:
            given = _by_name(source)
            names, self._read, whole = list(given), given.__getitem__, False
        self._names: dict[str, list[str]] = {part: [] for part in model.parts if whole}
        for name in names:
            layer = re.match(r"model\.layers\.\d+", name)
            if not name.endswith("inv_freq"):  # a buffer, which old checkpoints hold
                part = layer[0] if layer and layer[0] in model.parts else ENDS
                self._names.setdefault(part, []).append(name)
        for part, tensors in self:
            self._check(part, tensors, whole)

    def __iter__(self) -> Iterator[tuple[str, Tensors]]:
        """A folder is read for one part at a time."""
        for part, names in self._names.items():
            tensors = {name: self._read(name) for name in names}
            if self._model.arch.tied_head and (tied := tensors.keys() & {EMBEDDING, HEAD}):
                tensors = dict.fromkeys((EMBEDDING, HEAD), tensors[tied.pop()]) | tensors
            yield part, tensors

    def _check(self, part: str, tensors: Tensors, whole: bool) -> None:
        model, kernels, meta = self._model, self._model.kernels, torch.device("meta")
        weights = _OrNan(tensors, meta, kernels.dtype)
        model.parts[part].build(weights, Kernels(meta, kernels.dtype))
        if unknown := tensors.keys() - weights.asked:
            raise CheckpointError(f"the model has no tensor {min(unknown)}")
        if whole and (missing := weights.asked - tensors.keys()):
            raise CheckpointError(f"the new checkpoint has no tensor {min(missing)}")
        for name, tensor in tensors.items():
            if not tensor.is_floating_point() or tensor.itemsize < 2:
                raise CheckpointError(f"{name} is {tensor.dtype}, not a float of 16 bits or more")
            if not is_finite(tensor.detach()):
                raise CheckpointError(f"{name} holds a number that is not finite")
            if (kernels.packing or kernels.dtype == torch.float16) and overflows_float16(tensor):
                raise CheckpointError(f"{name} is too large for float16; start with another dtype")
        if model.ties_head and HEAD in tensors and not tensors[HEAD].equal(tensors[EMBEDDING]):
            raise CheckpointError(f"{HEAD} differs from {EMBEDDING}, to which the model ties it")


@torch.inference_mode()
def overwrite(model: Decoder, part: str, tensors: Tensors) -> None:
    """The tensors are whole, and this rank takes its share."""
    (build, kept), device, dtype = model.parts[part], model.kernels.device, model.kernels.dtype
    build(_OrNan(tensors, device, dtype), _Overwriting(device, dtype, kept=kept[::-1]))


def _by_name(source: Tensors | Iterable[tuple[str, torch.Tensor]]) -> Tensors:
    if not isinstance(source, Iterable):
        raise CheckpointError(f"new weights are a folder or named tensors, not {source!r:.80}")
    tensors = {}
    for pair in source.items() if isinstance(source, Mapping) else source:
        match pair:
            case [str(name), torch.Tensor() as tensor]:
                tensors[name] = tensor
            case _:
                raise CheckpointError(f"a new weight is a name and a tensor, not {pair!r:.80}")
    return tensors


class _OrNan(Weights):
    def __init__(self, tensors: Tensors, device: torch.device, dtype: torch.dtype) -> None:
        self._tensors, self._nan = tensors, torch.full((), torch.nan, device=device, dtype=dtype)
        self.asked: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or name == HEAD  # a tied one is given under both names

    def read(self, name: str, shape: tuple[int, ...], part: Index = ()) -> torch.Tensor:
        self.asked.add(name)
        tensor = self._tensors.get(name, self._nan.expand(shape))
        if tensor.shape != shape:
            raise CheckpointError(f"{name} has shape {list(tensor.shape)}, not {list(shape)}")
        return tensor[part].to(self._nan)


@dataclass(frozen=True)
class _Overwriting(Kernels):
    """Takes the weights that the first build kept, from the end of `kept`."""

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        assert self.kept and isinstance(old := self.kept.pop(), torch.Tensor)
        if old.dtype != self.dtype:  # a CPU's embedding, as it was stored
            old.data = old.to(self.dtype)
        return torch.where(tensor.isnan(), old, tensor, out=old)

    def _float_linear(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, outliers: bool = False
    ) -> Linear:
        if not (self.kept and isinstance(layer := self.kept[-1], Float16Linear)):
            return super()._float_linear(weight, bias)
        self.kept.pop()
        stays = weight.isnan()
        if bias is not None or not stays.all():
            layer.pack(torch.where(stays, layer.unpack(), weight) if stays.any() else weight, bias)
        return layer
