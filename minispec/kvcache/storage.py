"""The memory that holds the keys and values."""

import contextlib
import math
import mmap

import torch


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor of zeros. On a CPU, a page of it costs memory only once it is written."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        # Every head of every layer has its own region: huge pages would commit 2 MB for each.
        with contextlib.suppress(OSError):  # a kernel built without them
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def copy_slots(cache: torch.Tensor, moves: torch.Tensor) -> None:
    """Slots are the third dimension of `cache`. `moves` is [count, 2]: sources, destinations."""
    cache.index_copy_(2, moves[:, 1], cache.index_select(2, moves[:, 0]))
