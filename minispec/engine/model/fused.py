"""Triton kernels that each do the work of two of PyTorch's, and round where those do.

The number of tokens sets only the grid, so a new one compiles nothing, and none launches nothing.
"""

import torch
import triton
import triton.language as tl


def add_and_norm(
    hidden: torch.Tensor, update: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    """Add `update` to `hidden` in place, and return its RMSNorm. Both are [tokens, size]."""
    assert hidden.is_contiguous()
    tokens, size = hidden.shape
    normed, width = torch.empty_like(hidden), triton.next_power_of_2(size)
    warps = min(max(width // 512, 1), 16)  # 16 numbers a thread, so that a row fits in registers
    add_and_norm_kernel[(tokens,)](
        hidden, update.contiguous(), weight, normed, eps, SIZE=size, WIDTH=width, num_warps=warps
    )
    return normed


@triton.jit
def add_and_norm_kernel(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,  # `SIZE`, up to a power of two
) -> None:
    column = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    before = tl.load(hidden + at, inside, 0.0)
    added = tl.load(update + at, inside, 0.0)
    scale = tl.load(weight + column, inside, 0.0)
    total = (before.to(tl.float32) + added.to(tl.float32)).to(before.dtype)
    x = total.to(tl.float32)
    x = x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * scale.to(tl.float32)
    tl.store(hidden + at, total, inside)
    tl.store(normed + at, x.to(before.dtype), inside)
