"""What the Triton kernels of the products and of attention share."""

# mypy: allow-untyped-decorators

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

from minispec.engine.device.hardware import Gpu
from minispec.engine.model.quantized import FP8

FP8_NAN = tl.constexpr(0x7F)
FP8_SHIFT = tl.constexpr(2.0**120)  # between the exponents' biases, float32's 127 and FP8's 7


def _count(start: Any, stop: Any, step: Any, **_: Any) -> Iterator[Any]:
    while start < stop:
        yield start
        start += step


# Only a `for` loop is pipelined by the compiler, and the interpreter's `range` takes no tensors.
steps: Any = _count if triton.knobs.runtime.interpret else tl.range


def fp8_dtype(gpu: Gpu) -> torch.dtype:
    """What kernels see FP8 as. Hopper converts it in one instruction, and Ampere cannot at all."""
    return FP8 if gpu.major >= 9 else torch.uint8


@triton.jit
def from_fp8(code: tl.tensor, KEEP_NAN: tl.constexpr) -> Any:
    """To float16, exactly. Without `KEEP_NAN`, which takes time, NaN may become 480."""
    if code.dtype == tl.uint8:
        bits = (code.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080  # 0xBF80
        if KEEP_NAN:
            bits = tl.where(code & 0x7F == FP8_NAN, 0x7FFF, bits).to(tl.int16)
        value = bits.to(tl.float16, bitcast=True) * 256
    else:
        value = code.to(tl.float16)
    return value


@triton.jit
def to_fp8(x: tl.tensor) -> Any:
    """The byte that is nearest to a float32, or the even one of two.

    Triton's own cast is missing on Ampere, and wrong in its interpreter.
    """
    size = (tl.minimum(tl.abs(x), 448.0) * (1 / FP8_SHIFT)).to(tl.int32, bitcast=True)
    code = (size + 0x7FFFF + ((size >> 20) & 1)) >> 20
    code = tl.where(tl.abs(x) < float("inf"), tl.where(x < 0, code | 0x80, code), FP8_NAN)
    return code.to(tl.uint8)
