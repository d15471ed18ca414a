"""Triton kernels that each do the work of two of PyTorch's, and round where those do.

The number of tokens sets only the grid, so a new one compiles nothing, and none launches nothing.
"""

import torch
import triton
import triton.language as tl

BLOCK = 1024  # numbers that a program takes at once: 16 bytes a thread, in 16 bits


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


def gate(gate_up: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up, from [tokens, 2 * inner]."""
    tokens, inner = len(gate_up), gate_up.shape[1] // 2
    gated = gate_up.new_empty(tokens, inner)
    gate_kernel[(tokens, -(-inner // BLOCK))](gate_up.contiguous(), gated, INNER=inner, BLOCK=BLOCK)
    return gated


@triton.jit
def gate_kernel(
    gate_up: tl.tensor, gated: tl.tensor, INNER: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = token * 2 * INNER + column, column < INNER
    x = tl.load(gate_up + at, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + at + INNER, inside, 0.0)
    silu = (x / (1 + tl.exp(-x))).to(up.dtype)
    product = silu.to(tl.float32) * up.to(tl.float32)
    tl.store(gated + token * INNER + column, product.to(up.dtype), inside)
