"""Fits the attention kernel's tiles to a model and a GPU. This needs no Triton."""

from typing import NamedTuple

import torch

from minispec.engine.attention.layout import Planner
from minispec.engine.device.hardware import Gpu
from minispec.engine.model.attention import CacheShape

PROGRAMS_PER_PROCESSOR = 4  # contexts are split until there are about this many


class Tiling(NamedTuple):
    """How `attend` is compiled."""

    rows: int  # tokens times the heads that share a KV head
    slots: int  # read in one turn of its loop
    warps: int
    stages: int


def choose_tiling(shape: CacheShape, dtype: torch.dtype, gpu: Gpu) -> Tiling:
    least_rows = power_of_two(shape.group)
    if dtype == torch.float32:  # exact products do without the matrix units
        return Tiling(max(16, least_rows), 32, 4, 1)
    slots = 64 if gpu.major == 9 and shape.head_dim <= 128 else 32  # more would spill registers
    return Tiling(max(64, least_rows), slots, 4, 3)


def make_planner(shape: CacheShape, tiling: Tiling, gpu: Gpu, block_size: int) -> Planner:
    busy_pieces = -(-PROGRAMS_PER_PROCESSOR * gpu.processors // shape.num_kv_heads)
    return Planner(block_size, tiling.rows // shape.group, busy_pieces)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
