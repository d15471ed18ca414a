"""Reads tensors from safetensors files, one at a time, and checks each against the config."""

import contextlib
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from minispec.api.errors import CheckpointError
from minispec.engine.model.files import CONFIG, ModelFiles, refuse_lfs_pointer
from minispec.engine.model.quantized import Matrix

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FLOATS = ("F16", "BF16", "F32", "F64")

Index = tuple[slice | int, ...]


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], part: Index = ()) -> torch.Tensor:
        """`part` of the tensor `name`, whose whole shape must be `shape`."""

    def matrix(self, name: str, shape: tuple[int, ...], part: Index = ()) -> Matrix:
        """Likewise for a linear layer, which may stay quantized."""
        return self.read(name, shape, part)


class SafetensorsWeights(Weights):
    def __init__(self, files: ModelFiles) -> None:
        self._model = files.name
        self._paths: dict[str, Path] = {}
        for shard in _find_shards(files):
            path = files.require(shard)
            with _open(path) as file:
                self._paths.update(dict.fromkeys(file.keys(), path))
        self._keys = _keys_by_name(self._paths, files)

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __getitem__(self, name: str) -> torch.Tensor:
        """As it is stored, unchecked."""
        key = self._keys.get(name, name)
        with _open(self._paths[key]) as file:
            tensor: torch.Tensor = file.get_tensor(key)
            return tensor.clone()

    @property
    def names(self) -> list[str]:
        """Of each tensor once, as a whole model has it."""
        return list({key: name for name, key in reversed(self._keys.items())}.values())

    @property
    def file_bytes(self) -> int:
        return sum(path.stat().st_size for path in set(self._paths.values()))

    def where(self, name: str) -> str:
        key = self._keys.get(name, name)
        return f"{key} in {self._paths[key]}"

    def shape(self, name: str) -> tuple[int, ...]:
        with self._slices(name) as stored:
            return tuple(stored.get_shape())

    def read(
        self, name: str, shape: tuple[int, ...], part: Index = (), dtypes: Collection[str] = FLOATS
    ) -> torch.Tensor:
        with self._slices(name) as stored:
            if stored.get_dtype() not in dtypes:
                raise CheckpointError(
                    f"{self.where(name)} is {stored.get_dtype()}, not {' or '.join(dtypes)}: a "
                    "quantized tensor needs its scales, and a quantization_config in config.json"
                )
            if tuple(stored.get_shape()) != shape:
                raise CheckpointError(
                    f"{self.where(name)} has shape {stored.get_shape()}; "
                    f"config.json implies {list(shape)}"
                )
            tensor: torch.Tensor = stored[part or ...]
            return tensor.clone()

    @contextlib.contextmanager
    def _slices(self, name: str) -> Iterator[Any]:
        if name not in self._keys:
            packed = [name.removesuffix("weight") + end for end in ("qweight", "weight_packed")]
            like = [key for key in self._paths if key.endswith(f".{name}") or key in packed]
            only = "".join(f", only {key}" for key in like)
            raise CheckpointError(f"the checkpoint of {self._model} has no tensor {name}{only}")
        # An open file keeps every page that was read resident, so each tensor opens it anew.
        with _open(self._paths[self._keys[name]]) as file:
            yield file.get_slice(self._keys[name])


class DummyWeights(Weights):
    """Made-up weights for timing: slices of one random pattern, made on the model's device."""

    def __init__(self, device: torch.device) -> None:
        pattern = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) * 0.02
        self._pattern = pattern.to(device, torch.bfloat16)

    def __contains__(self, name: str) -> bool:
        return name != HEAD

    def read(self, name: str, shape: tuple[int, ...], part: Index = ()) -> torch.Tensor:
        size = torch.empty(shape, device="meta")[part].shape
        if self._pattern.is_meta or name.endswith("norm.weight"):
            return self._pattern.new_ones(size)
        first, period = zlib.crc32(f"{name} {part}".encode()) % 1000, len(self._pattern)
        values = self._pattern.repeat(-(-(first + size.numel()) // period))
        return values[first : first + size.numel()].view(size).clone()


def _find_shards(files: ModelFiles) -> list[str]:
    # Saving over a sharded checkpoint leaves its index behind, so a single file comes first.
    if files.find(SINGLE):
        return [SINGLE]
    if files.find(INDEX):
        weight_map = files.read_json(INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise CheckpointError(f"{INDEX} of {files.name} has no weight_map")
        return sorted(set(map(str, weight_map.values())))
    missing = f"{files.name} has no {SINGLE} or {INDEX}"
    if other := min(files.folder.glob("*.safetensors"), default=None):
        raise CheckpointError(f"{missing}, only files such as {other.name}")
    raise CheckpointError(
        f"{missing}; pickled weights are never loaded, so load it with transformers and save it"
    )


def _keys_by_name(stored: Collection[str], files: ModelFiles) -> dict[str, str]:
    """Where each tensor is stored, under the name that a whole model gives it."""
    keys = {key: key for key in stored}
    if "embed_tokens.weight" in stored:  # saved without a head, as by `AutoModel`
        keys = {f"model.{key}": key for key in stored} | keys
    # Of two tied tensors, some tools store the head. A draft head has no embedding either.
    head_only = HEAD in keys and EMBEDDING not in keys and "model.norm.weight" in keys
    if head_only and files.read_json(CONFIG).get("tie_word_embeddings"):
        keys[EMBEDDING] = keys.pop(HEAD)
    return keys


def _open(path: Path) -> Any:
    refuse_lfs_pointer(path)
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from error
