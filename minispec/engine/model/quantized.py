"""The one form of a quantized matrix, into which every format is read.

It lasts only while a layer loads, so it is made to be cut and joined, and spends a byte on a code.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F

from minispec.engine.model.schemes import GROUP

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
ZEROS = {"fp8": 0, "int8": 128, "int4": 8}  # the code of 0, where the range is symmetric
ROWS_AT_ONCE = 16384  # so that quantizing all of a layer's experts needs no float32 copy of them


@dataclass(frozen=True)
class Quantized:
    """W[n, k] = (codes[n, k] - zeros[n, g]) * scales[n, g], where g is groups[k]."""

    kind: str  # fp8, int8 or int4
    codes: torch.Tensor  # uint8 [outputs, inputs]; for fp8, its bits
    scales: torch.Tensor  # float32 [outputs, groups]
    zeros: torch.Tensor  # uint8 [outputs, groups]
    groups: torch.Tensor  # [inputs], on the host

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: torch.Tensor) -> Self:
        return replace(
            self, codes=self.codes[rows], scales=self.scales[rows], zeros=self.zeros[rows]
        )


Matrix = torch.Tensor | Quantized


def unpack(matrix: Matrix) -> torch.Tensor:
    if not isinstance(matrix, Quantized):
        return matrix
    codes = matrix.codes.view(FP8) if matrix.kind == "fp8" else matrix.codes
    return codes.float().sub_(matrix.zeros[:, matrix.groups]).mul_(matrix.scales[:, matrix.groups])


def join(parts: Sequence[Matrix]) -> Matrix | None:
    """One part's outputs after another's. None if they are not quantized alike."""
    first, quantized = parts[0], [part for part in parts if isinstance(part, Quantized)]
    if len(parts) == 1:
        return first
    if not quantized:
        return torch.cat([unpack(part) for part in parts])
    if not isinstance(first, Quantized) or not all(_alike(first, part) for part in parts):
        return None
    return _stack(quantized)


def quantize(weight: torch.Tensor, kind: str) -> Quantized:
    """Round to the nearest code, with a scale for each `GROUP` inputs of each output."""
    return _stack([_round(rows, kind) for rows in weight.split(ROWS_AT_ONCE)])


def _round(weight: torch.Tensor, kind: str) -> Quantized:
    inputs, zero = weight.shape[1], ZEROS[kind]
    grouped = torch.unflatten(F.pad(weight.float(), (0, -inputs % GROUP)), 1, (-1, GROUP))
    scales = grouped.abs().amax(2).clamp_min_(1e-20) / (FP8_MAX if kind == "fp8" else zero - 1)
    values = (grouped / scales[..., None]).flatten(1)[:, :inputs]
    if kind == "fp8":
        codes = values.to(FP8).view(torch.uint8)
    else:
        codes = values.round_().add_(zero).to(torch.uint8)
    zeros = torch.full_like(scales, zero, dtype=torch.uint8)
    return Quantized(kind, codes, scales, zeros, torch.arange(inputs) // GROUP)


def _alike(one: Quantized, other: Matrix) -> bool:
    return (
        isinstance(other, Quantized)
        and (one.kind, one.scales.shape[1]) == (other.kind, other.scales.shape[1])
        and one.groups.equal(other.groups)
    )


def _stack(parts: Sequence[Quantized]) -> Quantized:
    tensors = zip(*((part.codes, part.scales, part.zeros) for part in parts), strict=True)
    codes, scales, zeros = (torch.cat(each) for each in tensors)
    return replace(parts[0], codes=codes, scales=scales, zeros=zeros)
