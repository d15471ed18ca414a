"""Triton kernels that each do the work of several of PyTorch's, and round where those do.

No kernel is specialised for the number of tokens, so a new one compiles nothing.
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


def route(
    logits: torch.Tensor, active: int, normalise: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """As `mlp.route`."""
    tokens, experts = logits.shape
    shares = logits.new_empty(tokens, active)
    chosen = logits.new_empty(tokens * active, dtype=torch.int32)
    order, counts = (logits.new_empty(size, dtype=torch.long) for size in (len(chosen), experts))
    sizes = {"EXPERTS": experts, "WIDTH": triton.next_power_of_2(experts), "ACTIVE": active}
    choose_kernel[(tokens,)](
        logits.contiguous(), shares, chosen, NORMALISE=normalise, num_warps=1, **sizes
    )
    sort_kernel[(experts,)](chosen, order, counts, len(chosen), BLOCK=BLOCK)
    return shares, order, counts


@triton.jit
def choose_kernel(
    logits: tl.tensor,
    shares: tl.tensor,
    chosen: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    x = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, -float("inf")).to(tl.float32)
    odds = tl.exp(x - tl.max(x))
    probs = odds / tl.sum(odds)
    # A token that is not finite must still name distinct experts, as they become addresses.
    left = tl.where(expert < EXPERTS, tl.where(probs >= 0, probs, 0.0), -1.0)
    ranks = tl.full((WIDTH,), ACTIVE, tl.int32)
    for rank in tl.static_range(ACTIVE):
        best = expert == tl.argmax(left, 0)
        ranks, left = tl.where(best, rank, ranks), tl.where(best, -1.0, left)
    taken = ranks < ACTIVE
    if NORMALISE:
        probs /= tl.sum(tl.where(taken, probs, 0.0))
    tl.store(shares + token * ACTIVE + ranks, probs, taken)
    tl.store(chosen + token * ACTIVE + ranks, expert, taken)


@triton.jit(do_not_specialize=["length"])
def sort_kernel(
    chosen: tl.tensor, order: tl.tensor, counts: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A counting sort. Each expert finds where its part of `order` begins, and then fills it."""
    expert, first, start = tl.program_id(0), 0, 0
    while start < length:  # the interpreter's `range` takes no tensors
        at = start + tl.arange(0, BLOCK)
        first += tl.sum((tl.load(chosen + at, at < length, expert) < expert).to(tl.int32))
        start += BLOCK
    count, start = 0, 0
    while start < length:
        at = start + tl.arange(0, BLOCK)
        ours = (tl.load(chosen + at, at < length, -1) == expert).to(tl.int32)
        tl.store(order + first + count + tl.cumsum(ours, 0) - 1, at, ours == 1)
        count += tl.sum(ours)
        start += BLOCK
    tl.store(counts + expert, count)
