"""Linear layers and norms, and the choice of their kernels.

Speculation pays only if a few rows cost little more than one. On a CPU, `F.linear` is three to
four times slower for five rows; FBGEMM's packed kernels are bound by reading the weights.
"""

import functools
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, cast

import torch
import torch.nn.functional as F

from minispec.api.errors import ConfigError, first_line
from minispec.engine.device import hardware
from minispec.engine.model.basis import Basis

log = logging.getLogger(__name__)

Linear = Callable[[torch.Tensor], torch.Tensor]  # [tokens, in] -> [tokens, out]
# Adds an update, if there is one, to the residual stream in place, and returns the stream's norm.
AddAndNorm = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]


@dataclass(frozen=True)
class Kernels:
    """Where and how a model computes."""

    device: torch.device
    dtype: torch.dtype  # of activations and the KV cache
    packing: str | None = None  # how weights are kept, if not in `dtype`: float16 or int8

    @functools.cached_property
    def fused(self) -> ModuleType | None:
        """`fused.py`, where it can run. It imports Triton, which PyTorch's CPU builds lack."""
        return import_module("minispec.engine.model.fused") if _runs_triton(self.device) else None

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.dtype == torch.float16 and _overflows_float16(tensor):
            raise ConfigError("this model has weights too large for float16; set dtype to bfloat16")
        return tensor.to(self.device, self.dtype)

    def norm(self, weight: torch.Tensor, eps: float) -> Linear:
        """RMSNorm over the last dimension."""
        size, weight = weight.shape[-1], self.place(weight)
        if self.device.type != "cpu" or self.dtype != torch.float32:
            if weight.dim() == 1:
                return lambda x: F.rms_norm(x, (size,), weight, eps)
            return lambda x: F.rms_norm(x, (size,), None, eps).mul_(weight)
        # On a CPU `F.rms_norm` is a dozen small operations, and a drafter's step is bound by their
        # number. This is four: x / sqrt(mean(x²) + eps) = x·√n / hypot(‖x‖, √(n·eps)).
        scaled, floor = weight * size**0.5, torch.tensor((size * eps) ** 0.5)
        norm = torch.linalg.vector_norm
        return lambda x: torch.div(x, norm(x, 2, -1, True).hypot_(floor)).mul_(scaled)

    def add_and_norm(self, weight: torch.Tensor, eps: float) -> AddAndNorm:
        weight = self.place(weight).contiguous()
        norm, fused = self.norm(weight, eps), self.fused

        def run(hidden: torch.Tensor, update: torch.Tensor | None) -> torch.Tensor:
            if update is None:
                return norm(hidden)
            if fused:
                return cast(torch.Tensor, fused.add_and_norm(hidden, update, weight, eps))
            return norm(hidden.add_(update))

        return run

    def linear(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, outliers: bool = False
    ) -> Linear:
        """`outliers` marks a layer whose inputs span too wide a range for one int8 scale."""
        bias = None if bias is None else self.place(bias)
        if self.packing == "int8" and not outliers:
            return _pack_int8(weight.float(), bias)
        if self.packing and not _overflows_float16(weight):  # packing would clip it
            return _pack_float16(weight.float(), bias)
        return functools.partial(F.linear, weight=self.place(weight), bias=bias)

    def output_layer(self, weight: torch.Tensor) -> Linear:
        """Draft heads borrow it, so it takes its input in the checkpoint's basis."""
        if self.packing != "int8":
            return self.linear(weight)
        basis = Basis(weight.shape[1])
        layer = self.linear(torch.cat([basis.enter(some) for some in weight.split(4096)]))
        return lambda x: layer(basis.enter(x))


def choose_kernels(device: torch.device, dtype: str, quantization: str | None) -> Kernels:
    if quantization:
        if device.type != "cpu" or not has_packed_kernels():
            raise ConfigError("quantization int8 needs an x86 CPU and PyTorch's FBGEMM kernels")
        return Kernels(device, torch.float32, "int8")
    if device.type == "cpu" and dtype in ("auto", "float16"):
        if has_packed_kernels():
            return Kernels(device, torch.float32, "float16")
        log.warning("this PyTorch has no packed float16 kernels; using the slower float32 path")
        return Kernels(device, torch.float32)
    return Kernels(device, torch.bfloat16 if dtype == "auto" else getattr(torch, dtype))


def has_packed_kernels() -> bool:
    try:
        _pack_float16(torch.ones(8, 8), None)(torch.ones(1, 8))
    except (AttributeError, RuntimeError, NotImplementedError):
        return False
    return True


def _runs_triton(device: torch.device) -> bool:
    if device.type != "cuda" or not find_spec("triton") or hardware.describe_gpu(device).major < 8:
        return False
    try:  # This builds Triton's driver. A machine with no C compiler can still serve, with sdpa.
        import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        log.warning("using PyTorch's slower kernels, as Triton cannot start: %s", first_line(error))
        return False
    return True


def _overflows_float16(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or tensor.dtype == torch.float16 or not tensor.numel():
        return False
    least, most = torch.aminmax(tensor)
    return max(-least.item(), most.item()) > torch.finfo(torch.float16).max


def _pack_float16(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    """16-bit weights with float32 arithmetic."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    run = _unwrapped(torch.ops.quantized.linear_dynamic_fp16.default)
    return lambda x: run(x, packed)


def _pack_int8(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    """A scale for each output channel, and one for all the activations of a call."""
    scales = (weight.abs().amax(1) / 127).clamp_min(1e-12).double()
    zeros = torch.zeros(len(weight), dtype=torch.long)
    with warnings.catch_warnings(action="ignore"):  # quantized tensors are deprecated
        quantized = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(quantized, bias)
    run = _unwrapped(torch.ops.quantized.linear_dynamic.default)
    return lambda x: run(x, packed, True)  # 7-bit activations: AVX2's 16-bit sums would saturate


def _unwrapped(operator: Any) -> Callable[..., torch.Tensor]:
    """The C++ entry point. Its Python wrapper searches the packed weights for tracing stand-ins."""
    entry: Callable[..., torch.Tensor] = getattr(operator, "_op", operator)
    return entry
