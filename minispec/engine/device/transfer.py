"""Carries a step's small arrays to the device and back, without making the host wait early."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch

ALIGNMENT = 16  # bytes: Triton compiles a kernel anew for a pointer that is aligned differently


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """One copy from pinned memory, which queues behind the device's work."""
    if device.type == "cpu":
        return [torch.from_numpy(array) for array in arrays]
    return unpack(pack(arrays, device).to(device, non_blocking=True), arrays)


def pack(arrays: Sequence[np.ndarray], device: torch.device) -> torch.Tensor:
    """The arrays' bytes in one host tensor. PyTorch reuses it only after a copy from it is over."""
    *starts, size = _offsets(arrays)
    host = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    memory = host.numpy()
    for array, start in zip(arrays, starts, strict=True):
        memory[start : start + array.nbytes].view(array.dtype)[:] = array.ravel()
    return host


def unpack(packed: torch.Tensor, arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
    """Views of the places that `pack` gives to arrays of these shapes and types."""
    return [
        packed[start : start + array.nbytes]
        .view(getattr(torch, array.dtype.name))
        .view(array.shape)
        for array, start in zip(arrays, _offsets(arrays), strict=False)
    ]


def _offsets(arrays: Sequence[np.ndarray]) -> list[int]:
    return [0, *itertools.accumulate(-(-a.nbytes // ALIGNMENT) * ALIGNMENT for a in arrays)]


class Download:
    """Tensors on their way to the host, in one copy, as float32. Ids below 2**24 stay exact."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], check: Callable[[], None] | None = None
    ) -> None:
        self._check = check  # called once they have arrived; raises if they cannot be trusted
        self._shapes = [tensor.shape for tensor in tensors]
        self._copied = None
        flat = [tensor.flatten().float() for tensor in tensors] or [torch.empty(0)]
        self._host = torch.cat(flat) if len(flat) > 1 else flat[0]
        if self._host.is_cuda:
            stream = torch.cuda.current_stream(self._host.device)
            self._host = self._host.to("cpu", non_blocking=True)  # into pinned memory
            self._copied = stream.record_event()

    def ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def wait(self) -> list[np.ndarray]:
        if self._copied:
            self._copied.synchronize()
        if self._check:
            self._check()
        values, start, arrays = self._host.numpy(), 0, []
        for shape in self._shapes:
            arrays.append(values[start : start + shape.numel()].reshape(shape))
            start += shape.numel()
        return arrays
