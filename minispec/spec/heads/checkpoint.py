"""A head's tensors, under the names that the decoder's layers ask for."""

import pickle
from collections.abc import Iterator
from typing import Protocol

import torch

from minispec.api.errors import CheckpointError, first_line
from minispec.engine.model.files import ModelFiles, refuse_lfs_pointer
from minispec.engine.model.weights import (
    INDEX,
    SINGLE,
    DummyWeights,
    Index,
    SafetensorsWeights,
    Weights,
)

PICKLE = "pytorch_model.bin"
FOR_TRAINING = ("t2d", "d2t", "verifier_norm.weight", "verifier_lm_head.weight", "inv_freq")


class Tensors(Protocol):
    def __iter__(self) -> Iterator[str]: ...

    def __getitem__(self, name: str) -> torch.Tensor: ...


class HeadWeights(Weights):
    """`Weights` that know which tensors are left over. Each of those is a variant that we lack."""

    def __init__(self, files: ModelFiles, load_format: str, device: torch.device) -> None:
        self.name = files.name
        self.elements = 0  # read so far
        self._dummy = DummyWeights(device) if load_format == "dummy" else None
        self._tensors = {} if self._dummy else _open(files, load_format)
        self._stored = {_usual_name(name): name for name in self._tensors}
        self._unread = dict(self._stored)

    def __contains__(self, name: str) -> bool:
        return _usual_name(name) in self._stored

    def read(self, name: str, shape: tuple[int, ...], part: Index = ()) -> torch.Tensor:
        tensor = self._dummy.read(name, shape) if self._dummy else self._take(name, shape)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise CheckpointError(
                f"{name} of {self.name} is {tensor.dtype}: a quantized checkpoint"
            )
        self.elements += tensor.numel()
        return tensor[part]

    def read_target_ids(self, count: int, vocab_size: int) -> torch.Tensor:
        """Of a reduced vocabulary. `d2t` holds how far each is from its place there."""
        ids = torch.arange(count)
        if not self._dummy:
            ids += self._take("d2t", (count,)).long()
        if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < count:
            raise CheckpointError(f"d2t of {self.name} holds no offsets to distinct token ids")
        return ids

    def refuse_unread(self) -> None:
        if left := [name for name in self._unread.values() if not name.endswith(FOR_TRAINING)]:
            raise CheckpointError(
                f"{self.name} has tensors that its config.json gives no use to: "
                f"{', '.join(left[:4])}{' and more' if len(left) > 4 else ''}"
            )

    def _take(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        name = _usual_name(name)
        if name not in self._stored:
            raise CheckpointError(f"the checkpoint of {self.name} has no tensor {name}")
        self._unread.pop(name, None)
        tensor = self._tensors[self._stored[name]]
        if tensor.shape != shape:
            raise CheckpointError(
                f"{self._stored[name]} of {self.name} has shape {list(tensor.shape)}; "
                f"its config.json and the target imply {list(shape)}"
            )
        return tensor


def _usual_name(name: str) -> str:
    return name.removeprefix("model.").replace("midlayer.", "layers.0.")


def _open(files: ModelFiles, load_format: str) -> Tensors:
    if files.find(SINGLE) or files.find(INDEX):
        return SafetensorsWeights(files)
    if load_format != "pt":
        raise CheckpointError(
            f"{files.name} has no {SINGLE}. If it comes as {PICKLE}, which is a pickle, and you "
            "trust its source, pass --draft-load-format pt"
        )
    path = files.require(PICKLE)
    refuse_lfs_pointer(path)
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:  # its message suggests running the file's code
        raise CheckpointError(f"{path} is damaged, or holds more than tensors") from error
    except Exception as error:  # a damaged archive raises errors of many classes
        raise CheckpointError(f"{path} is truncated or damaged: {first_line(error)}") from error
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and torch.is_tensor(tensor) for name, tensor in tensors.items()
    ):
        raise CheckpointError(f"{path} does not hold tensors by their names")
    return tensors
