"""A quantized matrix as a GPU keeps it, and the Triton product with it.

Its inputs are ordered by group and divided into *steps*, each within one group. So the kernel needs
one scale for each output and step, wherever a rank's cut fell and however the groups were shuffled.
Activations stay in 16 bits, and the weights become that in registers.
"""

# mypy: allow-untyped-decorators

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from minispec.engine.device.hardware import describe_gpu
from minispec.engine.model.quantized import Quantized
from minispec.engine.model.schemes import GROUP
from minispec.engine.model.triton_parts import FP8_NAN, fp8_dtype, from_fp8, steps

MOST_TOKENS = 1024  # a longer prefill repays unpacking the matrix for the library's product
PROGRAMS_PER_PROCESSOR = 4  # the inputs are split until there are about this many
LEAST_STEPS = 8  # of a split, so that its loads overlap
UNPACKED_OUTPUTS = 32  # for each program


class Packed:
    """One layer's matrix, or those of all its `experts`, one after another."""

    def __init__(self, matrix: Quantized, device: torch.device, experts: int = 1) -> None:
        self.outputs, self.experts = len(matrix) // experts, experts
        self._gpu = describe_gpu(device)
        step, columns = _divide(matrix.groups)
        self._step, self._kind = step, matrix.kind
        in_order = columns.equal(torch.arange(len(matrix.groups)))
        self._columns = None if in_order else columns.to(device)
        codes = matrix.codes if in_order else matrix.codes[:, columns]
        codes = torch.unflatten(codes, 1, (-1, step))
        groups = matrix.groups[columns[::step]]
        scales, zeros = matrix.scales[:, groups], matrix.zeros[:, groups]
        if matrix.kind == "fp8":  # on Ampere the kernel would take a NaN for a number
            scales.masked_fill_((codes & 0x7F).amax(2) == FP8_NAN.value, torch.nan)
            codes = codes.view(fp8_dtype(self._gpu))
        if matrix.kind == "int4":  # a byte holds a code from each half of its step
            codes = codes[..., : step // 2] | codes[..., step // 2 :] << 4

        def place(tensor: torch.Tensor) -> torch.Tensor:
            """By step, then by output, so that what a program reads at once lies together."""
            return tensor.transpose(0, 1).contiguous().to(device)

        self._tensors = place(codes), place(scales), None if matrix.kind == "fp8" else place(zeros)

    def __call__(self, x: torch.Tensor, counts: torch.Tensor | None = None) -> torch.Tensor:
        """With `counts`, the rows of `x` are sorted by expert, and each expert has that many."""
        x = x.contiguous() if self._columns is None else F.pad(x, (0, 1))[:, self._columns]
        tokens, num_steps = len(x), x.shape[1] // self._step
        if counts is None and tokens > MOST_TOKENS:
            return F.linear(x, self._unpack(x))
        # Tokens choose their experts unevenly, so a tile has room for twice the mean.
        expected = tokens if counts is None else 2 * tokens // self.experts
        tiling = _tiling(expected, x.dtype)
        tiles = min(tokens, -(-tokens // tiling["TOKENS"]) + self.experts - 1)
        grid = tiles, -(-self.outputs // tiling["OUTPUTS"])
        wanted = PROGRAMS_PER_PROCESSOR * self._gpu.processors // max(1, grid[0] * grid[1])
        splits = max(1, min(wanted, num_steps // LEAST_STEPS))
        sums = x.new_empty(splits, tokens, self.outputs)
        if not x.is_meta:  # which has shapes, and nothing to compute
            product[(*grid, splits)](
                x,
                *self._tensors,
                counts,
                sums,
                tokens,
                self.outputs,
                num_steps,
                KIND=self._kind,
                STEP=self._step,
                EXPERTS=self.experts,
                WIDTH=triton.next_power_of_2(self.experts),
                **tiling,
            )
        return sums[0] if splits == 1 else sums.sum(0)

    def _unpack(self, x: torch.Tensor) -> torch.Tensor:
        weight = x.new_empty(self.outputs, x.shape[1])
        if not x.is_meta:
            grid = -(-self.outputs // UNPACKED_OUTPUTS), x.shape[1] // self._step
            sizes = {"STEP": self._step, "OUTPUTS": UNPACKED_OUTPUTS}
            unpack[grid](*self._tensors, weight, self.outputs, KIND=self._kind, **sizes)
        return weight


def _divide(groups: torch.Tensor) -> tuple[int, torch.Tensor]:
    """The size of a step, and the inputs in their new order. -1 fills a group's last step."""
    sizes, order = groups.bincount(), groups.argsort(stable=True)
    step = next((step for step in (GROUP, GROUP // 2) if not (sizes % step).any()), GROUP // 4)
    padding = -sizes % step
    columns = torch.full((int((sizes + padding).sum()),), -1)
    columns[torch.arange(len(order)) + (padding.cumsum(0) - padding)[groups[order]]] = order
    return step, columns


def _tiling(tokens: int, dtype: torch.dtype) -> dict[str, int]:
    if dtype == torch.float32:  # exact products do without the matrix units
        return {"TOKENS": 16, "OUTPUTS": 32, "num_warps": 4, "num_stages": 1}
    if tokens > 64:
        return {"TOKENS": 128, "OUTPUTS": 128, "num_warps": 8, "num_stages": 3}
    tile = max(16, triton.next_power_of_2(tokens))
    return {"TOKENS": tile, "OUTPUTS": 64, "num_warps": 4, "num_stages": 4}


@triton.jit(do_not_specialize=["num_tokens", "num_steps"])
def product(
    x: tl.tensor,  # [tokens, steps * STEP]
    codes: tl.tensor,  # [steps, EXPERTS * outputs, a step's bytes]
    scales: tl.tensor,  # [steps, EXPERTS * outputs]
    zeros: tl.tensor,  # likewise, or None
    counts: tl.tensor,  # [EXPERTS], or None
    sums: tl.tensor,  # [splits, tokens, outputs], written
    num_tokens: tl.tensor,
    num_outputs: tl.tensor,
    num_steps: tl.tensor,
    KIND: tl.constexpr,
    STEP: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,  # `EXPERTS`, up to a power of two
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """A tile of tokens by a tile of outputs, over one split of the inputs.

    The weights are the left operand, which the matrix units take from registers and 64 rows high.
    """
    expert, first, end = 0, tl.program_id(0) * TOKENS, num_tokens
    if counts is not None:
        expert, first, end = _find_expert(counts, tl.program_id(0), EXPERTS, WIDTH, TOKENS)
        if first >= end:
            return
    token = first + tl.arange(0, TOKENS)[None, :]
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    BYTES: tl.constexpr = STEP // 2 if KIND == "int4" else STEP
    x += token.to(tl.int64) * num_steps * STEP + tl.arange(0, BYTES)[:, None]
    split, length = tl.program_id(2), tl.cdiv(num_steps, tl.num_programs(2))
    row = expert * num_outputs + tl.minimum(output, num_outputs - 1)
    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for step in steps(split * length, tl.minimum(split * length + length, num_steps), 1):
        low, high = _weights(codes, scales, zeros, step * EXPERTS * num_outputs, row, KIND, BYTES)
        inputs = tl.load(x + step * STEP, token < end, 0.0)
        total = tl.dot(low.to(inputs.dtype), inputs, total, input_precision="ieee")
        if KIND == "int4":
            inputs = tl.load(x + step * STEP + BYTES, token < end, 0.0)
            total = tl.dot(high.to(inputs.dtype), inputs, total, input_precision="ieee")
    sums += (split * num_tokens + token).to(tl.int64) * num_outputs + output
    tl.store(sums, total.to(sums.dtype.element_ty), (token < end) & (output < num_outputs))


@triton.jit
def _find_expert(
    counts: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
) -> Any:
    """Whose tile this is, its first token, and the end of that expert's. Some tiles are spare."""
    each = tl.arange(0, WIDTH)
    tokens = tl.load(counts + each, each < EXPERTS, 0).to(tl.int32)
    tiles = tl.cdiv(tokens, TOKENS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    first = tile * TOKENS - tl.sum(tl.where(before, tiles * TOKENS - tokens, 0))
    return expert, first, tl.sum(tl.where(each <= expert, tokens, 0))


@triton.jit
def _weights(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    first: tl.tensor,  # the step's first row
    row: tl.tensor,  # from there on
    KIND: tl.constexpr,
    BYTES: tl.constexpr,
) -> Any:
    """A step of some outputs, in float32: both halves for int4, or else the whole of it twice."""
    code = tl.load(codes + first.to(tl.int64) * BYTES + (row * BYTES + tl.arange(0, BYTES)))
    scale = tl.load(scales + first + row)
    if KIND == "fp8":
        low = from_fp8(code, False).to(tl.float32) * scale
    else:
        offset = _plus_256(tl.load(zeros + first + row), 0, 255) * scale
        low = _plus_256(code, 0, 15 if KIND == "int4" else 255) * scale - offset
    return low, _plus_256(code, 4, 15) * scale - offset if KIND == "int4" else low


@triton.jit
def _plus_256(code: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr) -> Any:
    """A field, set into the mantissa of 256.0. A conversion would be slower."""
    bits = ((code.to(tl.int32) >> SHIFT) & MASK) << 15 | 0x43800000
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def unpack(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    weight: tl.tensor,  # [outputs, steps * STEP], written
    num_outputs: tl.tensor,
    KIND: tl.constexpr,
    STEP: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    BYTES: tl.constexpr = STEP // 2 if KIND == "int4" else STEP
    step, output = tl.program_id(1), tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    inside, row = output < num_outputs, tl.minimum(output, num_outputs - 1)
    low, high = _weights(codes, scales, zeros, step * num_outputs, row, KIND, BYTES)
    weight += (output.to(tl.int64) * tl.num_programs(1) + step) * STEP + tl.arange(0, BYTES)
    tl.store(weight, low.to(weight.dtype.element_ty), inside)
    if KIND == "int4":
        tl.store(weight + BYTES, high.to(weight.dtype.element_ty), inside)
