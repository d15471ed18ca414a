"""Chooses, once at start-up, the attention back end and whether to record graphs."""

import functools
import logging
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch

from minispec.api.errors import ConfigError
from minispec.config import EngineConfig
from minispec.engine.attention.sdpa import SdpaAttention
from minispec.engine.device import hardware
from minispec.engine.model.attention import Attention, CacheShape
from minispec.engine.model.decoder import Decoder
from minispec.engine.model.linear import Kernels
from minispec.engine.model.mlp import Mixture

log = logging.getLogger(__name__)

BLOCK = 16
FLASH_BLOCK = 256  # flash-attn's paged cache takes multiples of this


class BackendChoice(NamedTuple):
    name: str
    make: Callable[[CacheShape, int, int, Kernels], Attention]  # (shape, blocks, block size, …)
    block_size: int


def choose_backend(config: EngineConfig, kernels: Kernels) -> BackendChoice:
    name = config.attention_backend
    if name == "auto":
        name = _default(kernels)
    if name == "sdpa":
        return BackendChoice(name, SdpaAttention, config.block_size or BLOCK)
    obstacle = _against_flash(config, kernels) if name == "flash" else _against_triton(kernels)
    if obstacle:
        raise ConfigError(f"attention_backend {name} needs {obstacle}")
    # These two import Triton, which PyTorch's CPU builds come without.
    from minispec.engine.attention.flash import FlashAttention
    from minispec.engine.attention.paged import TritonAttention

    if name == "triton":
        return BackendChoice(name, TritonAttention, config.block_size or BLOCK)
    varlen = import_module("flash_attn").flash_attn_varlen_func
    make = functools.partial(FlashAttention, varlen=varlen)
    return BackendChoice(name, make, config.block_size or FLASH_BLOCK)


def can_graph(config: EngineConfig, model: Decoder, backend: BackendChoice) -> bool:
    """A graph cannot wait for the host, as some kinds of experts do."""
    device = model.kernels.device
    if config.enforce_eager or device.type != "cuda" or backend.name == "sdpa":
        return False
    mixtures = [layer.mlp for layer in model.layers if isinstance(layer.mlp, Mixture)]
    return not any(each.waits_for_host for each in mixtures)


def _default(kernels: Kernels) -> str:
    if kernels.device.type == "cpu":
        return "sdpa"
    if obstacle := _against_triton(kernels):
        log.warning("attention falls back to the slow sdpa, as triton needs %s", obstacle)
        return "sdpa"
    return "triton"


def _against_triton(kernels: Kernels) -> str | None:
    if not find_spec("triton"):
        return "the package triton"
    if kernels.device.type == "cpu":
        interpreted = import_module("triton").knobs.runtime.interpret
        if not interpreted or kernels.dtype == torch.bfloat16:
            return "a GPU, or else TRITON_INTERPRET=1 and dtype float32"
    elif hardware.describe_gpu(kernels.device).major < 8:
        return "a GPU of compute capability 8.0 or later"
    return None


def _against_flash(config: EngineConfig, kernels: Kernels) -> str | None:
    if kernels.device.type == "cpu" or kernels.dtype == torch.float32:
        return "a GPU, and dtype bfloat16 or float16"
    if kernels.fp8_cache:
        return "kv_cache_dtype auto"
    if (config.block_size or 0) % FLASH_BLOCK:
        return f"a block_size that is a multiple of {FLASH_BLOCK}"
    if not find_spec("flash_attn"):
        return 'the package flash-attn: pip install "minispec[flash]" --no-build-isolation'
    return _against_triton(kernels)
