"""Linear layers and norms, and the choice of their kernels.

Speculation pays only if a few rows cost little more than one. On a CPU, `F.linear` is three to
four times slower for five rows; FBGEMM's packed kernels are bound by reading the weights.
"""

import functools
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, cast

import torch
import torch.nn.functional as F

from minispec.api.errors import ConfigError, first_line
from minispec.config import EngineConfig
from minispec.engine.device import hardware
from minispec.engine.model.basis import Basis
from minispec.engine.model.quantized import Matrix, Quantized, join, quantize, unpack
from minispec.engine.model.schemes import Scheme, choose_scheme

log = logging.getLogger(__name__)

LARGE_LAYER = 2**22  # weights; reading them takes far longer than a few small operations

Linear = Callable[[torch.Tensor], torch.Tensor]  # [tokens, in] -> [tokens, out]
# Adds an update, if there is one, to the residual stream in place, and returns the stream's norm.
AddAndNorm = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]


@dataclass(frozen=True)
class Kernels:
    """Where and how a model computes."""

    device: torch.device
    dtype: torch.dtype  # of activations
    packing: str | None = None  # how a CPU keeps weights, if not in `dtype`: float16 or int8
    rounding: str | None = None  # what float matrices are quantized to: fp8, int8 or int4
    fp8_cache: bool = False
    # If given, it collects every float weight in turn, so that `update.py` can overwrite them.
    kept: "list[torch.Tensor | Float16Linear] | None" = field(default=None, compare=False)

    @property
    def kv_dtype(self) -> torch.dtype:
        return torch.uint8 if self.fp8_cache else self.dtype

    @property
    def keeps_quantized(self) -> bool:
        """If not, matrices are unpacked as they load. The meta device stands for a GPU."""
        return bool(self.fused) or self.device.type == "meta"

    @functools.cached_property
    def fused(self) -> ModuleType | None:
        """`fused.py`, where it can run. It imports Triton, which PyTorch's CPU builds lack."""
        return import_module("minispec.engine.model.fused") if _runs_triton(self.device) else None

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.dtype == torch.float16 and overflows_float16(tensor):
            raise ConfigError("this model has weights too large for float16; set dtype to bfloat16")
        return self.keep(tensor.to(self.device, self.dtype))

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.kept is not None:
            self.kept.append(tensor)
        return tensor

    def norm(self, weight: torch.Tensor, eps: float) -> Linear:
        """RMSNorm over the last dimension."""
        size = weight.shape[-1]
        if self.device.type != "cpu" or self.dtype != torch.float32:
            weight = self.place(weight)
            if weight.dim() == 1:
                return lambda x: F.rms_norm(x, (size,), weight, eps)
            return lambda x: F.rms_norm(x, (size,), None, eps).mul_(weight)
        # On a CPU `F.rms_norm` is a dozen small operations, and a drafter's step is bound by their
        # number. This is four: x / sqrt(mean(x²) + eps) = x·√n / hypot(‖x‖, √(n·eps)).
        scaled, floor = self.place(weight.float() * size**0.5), torch.tensor((size * eps) ** 0.5)
        norm = torch.linalg.vector_norm
        return lambda x: torch.div(x, norm(x, 2, -1, True).hypot_(floor)).mul_(scaled)

    def add_and_norm(self, weight: torch.Tensor, eps: float) -> AddAndNorm:
        weight = self.place(weight.contiguous())
        norm, fused = self.norm(weight, eps), self.fused

        def run(hidden: torch.Tensor, update: torch.Tensor | None) -> torch.Tensor:
            if update is None:
                return norm(hidden)
            if fused:
                return cast(torch.Tensor, fused.add_and_norm(hidden, update, weight, eps))
            return norm(hidden.add_(update))

        return run

    def linear(
        self,
        weight: Matrix | list[Matrix],
        bias: torch.Tensor | None = None,
        outliers: bool = False,
    ) -> Linear:
        """The outputs of a list's matrices follow each other.

        `outliers` marks a layer whose inputs span too wide a range for one int8 scale.
        """
        parts = weight if isinstance(weight, list) else [weight]
        whole, bias = self.join(parts), None if bias is None else self.place(bias)
        if isinstance(whole, torch.Tensor):
            return self._float_linear(whole, bias, outliers)
        layer = _side_by_side([*map(self.linear, parts)]) if whole is None else self.pack(whole)
        return layer if bias is None else lambda x: layer(x).add_(bias)

    def join(self, parts: list[Matrix]) -> Matrix | None:
        """As one matrix that these kernels take, or None if the parts are not quantized alike."""
        whole = join(parts if self.keeps_quantized else [unpack(part) for part in parts])
        if not self.rounding or not isinstance(whole, torch.Tensor):
            return whole
        rounded = quantize(whole, self.rounding)
        return rounded if self.keeps_quantized else unpack(rounded)

    def pack(self, matrix: Quantized, experts: int = 1) -> Callable[..., torch.Tensor]:
        from minispec.engine.model.packed import Packed  # it imports Triton

        return Packed(matrix, self.device, experts)

    def output_layer(self, weight: torch.Tensor) -> Linear:
        """Draft heads borrow it, so it takes its input in the checkpoint's basis."""
        if self.packing != "int8":
            return self._float_linear(weight)
        basis = Basis(weight.shape[1])
        layer = self.linear(torch.cat([basis.enter(some) for some in weight.split(4096)]))
        return lambda x: layer(basis.enter(x))

    def _float_linear(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, outliers: bool = False
    ) -> Linear:
        # Only the layers that widen read the residual stream, which is in int8's basis already.
        spiky = outliers or len(weight) <= weight.shape[1]
        if self.packing == "int8" and spiky and weight.numel() >= LARGE_LAYER:
            return _pack_int8_in_basis(weight, bias)
        if self.packing == "int8" and not outliers:
            return _pack_int8(weight.float(), bias)
        if self.packing and not overflows_float16(weight):  # packing would clip it
            layer = Float16Linear(weight, bias)
            if self.kept is not None:
                self.kept.append(layer)
            return layer
        return functools.partial(F.linear, weight=self.place(weight), bias=bias)


def _side_by_side(layers: list[Linear]) -> Linear:
    return lambda x: torch.cat([layer(x) for layer in layers], 1)


def kernels_for(config: EngineConfig, stored: Scheme | None, device: torch.device) -> Kernels:
    kernels = choose_kernels(device, config.dtype, config.quantization, stored)
    rounding = stored.kind if stored and config.made_up else kernels.rounding
    return replace(kernels, rounding=rounding, fp8_cache=config.kv_cache_dtype == "fp8")


def choose_kernels(
    device: torch.device, dtype: str, quantization: str | None = None, stored: Scheme | None = None
) -> Kernels:
    """`stored` is how the checkpoint is quantized."""
    if device.type == "cpu" and quantization == "int8":
        if not has_packed_kernels():
            raise ConfigError("quantization int8 needs a GPU, or an x86 CPU with FBGEMM's kernels")
        return Kernels(device, torch.float32, "int8")
    scheme = choose_scheme(stored, quantization)
    rounding = scheme.kind if scheme and not stored else None
    if device.type == "cpu" and dtype in ("auto", "float16"):
        if has_packed_kernels():
            return Kernels(device, torch.float32, "float16", rounding)
        log.warning("this PyTorch has no packed float16 kernels; using the slower float32 path")
        dtype = "float32"
    return Kernels(device, getattr(torch, "bfloat16" if dtype == "auto" else dtype), None, rounding)


def has_packed_kernels() -> bool:
    try:
        Float16Linear(torch.ones(8, 8), None)(torch.ones(1, 8))
    except (AttributeError, RuntimeError, NotImplementedError):
        return False
    return True


@functools.cache
def _runs_triton(device: torch.device) -> bool:
    if device.type != "cuda" or not find_spec("triton") or hardware.describe_gpu(device).major < 8:
        return False
    try:  # This builds Triton's driver. A machine with no C compiler can still serve, with sdpa.
        import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        log.warning("using PyTorch's slower kernels, as Triton cannot start: %s", first_line(error))
        return False
    return True


def overflows_float16(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or tensor.dtype == torch.float16 or not tensor.numel():
        return False
    least, most = torch.aminmax(tensor)
    return max(-least.item(), most.item()) > torch.finfo(torch.float16).max


class Float16Linear:
    """16-bit weights with float32 arithmetic."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._run = _unwrapped(torch.ops.quantized.linear_dynamic_fp16.default)
        self.pack(weight, bias)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._run(x, self._packed)

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float().contiguous(), bias)

    def unpack(self) -> torch.Tensor:
        weight: torch.Tensor = torch.ops.quantized.linear_unpack_fp16(self._packed)[0]
        return weight


def _pack_int8(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    """A scale for each output channel, and one for all the activations of a call."""
    scales = (weight.abs().amax(1) / 127).clamp_min(1e-12).double()
    zeros = torch.zeros(len(weight), dtype=torch.long)
    with warnings.catch_warnings(action="ignore"):  # quantized tensors are deprecated
        quantized = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(quantized, bias)
    run = _unwrapped(torch.ops.quantized.linear_dynamic.default)
    # Without VNNI, products are summed in 16 bits, which leaves activations only 7.
    seven_bits = not torch.cpu._is_vnni_supported()
    return lambda x: run(x, packed, seven_bits)


def _pack_int8_in_basis(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    """Each call spreads its inputs' large channels over all, and makes its rows equally large."""
    basis = Basis(weight.shape[1])
    layer = _pack_int8(basis.enter(weight), None)

    def run(x: torch.Tensor) -> torch.Tensor:
        x = basis.enter(x)
        sizes = x.abs().amax(-1, keepdim=True).clamp_min_(1e-20)
        out = layer(x.div_(sizes)).mul_(sizes)
        return out if bias is None else out.add_(bias)

    return run


def _unwrapped(operator: Any) -> Callable[..., torch.Tensor]:
    """The C++ entry point. Its Python wrapper searches the packed weights for tracing stand-ins."""
    entry: Callable[..., torch.Tensor] = getattr(operator, "_op", operator)
    return entry
