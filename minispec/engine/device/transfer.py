"""Carries a step's small arrays to the device and back, without making the host wait early."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

ALIGNMENT = 16  # bytes: Triton compiles a kernel anew for a pointer that is aligned differently


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """One copy from pinned memory, which queues behind the device's work."""
    if device.type == "cpu":
        return [torch.from_numpy(array) for array in arrays]
    sizes = [-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays]
    starts = [0, *itertools.accumulate(sizes)]
    host = torch.empty(starts.pop(), dtype=torch.uint8, pin_memory=device.type == "cuda")
    memory = host.numpy()
    for array, start in zip(arrays, starts, strict=True):
        memory[start : start + array.nbytes].view(array.dtype)[:] = array.ravel()
    packed = host.to(device, non_blocking=True)
    return [
        packed[start : start + array.nbytes]
        .view(getattr(torch, array.dtype.name))
        .view(array.shape)
        for array, start in zip(arrays, starts, strict=True)
    ]


class Download:
    """Tensors on their way to the host, in one copy, as float32. Ids below 2**24 stay exact."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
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
        values, start, arrays = self._host.numpy(), 0, []
        for shape in self._shapes:
            arrays.append(values[start : start + shape.numel()].reshape(shape))
            start += shape.numel()
        return arrays
