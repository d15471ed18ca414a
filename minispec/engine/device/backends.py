"""Chooses, once at start-up, the attention back end, the size of the pool, and whether to graph."""

import functools
import importlib
import importlib.util
from collections.abc import Callable

import torch

from minispec.config import EngineConfig
from minispec.engine.batch import Batch
from minispec.engine.device import hardware
from minispec.engine.device.attention import Attention, CacheShape, InPlaceAttention
from minispec.engine.device.gpu_attention import (
    FLASH_BLOCK,
    GATHER_ELEMENTS,
    FlashAttention,
    GatherAttention,
)
from minispec.engine.model.decoder import Decoder
from minispec.engine.model.linear import Kernels
from minispec.engine.model.mlp import Mixture
from minispec.errors import ConfigError

CPU_POOL_SHARE = 0.3  # of the memory left after loading, so that two servers fit on one machine
SAMPLING_COPIES = 6  # of the float32 logits, at the peak of top-p sampling with verification
GRAPH_BYTES = 2**29

MakeAttention = Callable[[CacheShape, int, int, Kernels], Attention]


def choose_attention(kernels: Kernels, block_size: int | None) -> tuple[str, MakeAttention, int]:
    """The back end's name, its constructor, and the block size."""
    if kernels.device.type == "cpu":
        return "in-place", InPlaceAttention, block_size or 16
    if (
        kernels.dtype != torch.float32
        and (block_size or 0) % FLASH_BLOCK == 0
        and importlib.util.find_spec("flash_attn")
        and torch.cuda.get_device_capability(kernels.device) >= (8, 0)
    ):
        varlen = importlib.import_module("flash_attn").flash_attn_varlen_func
        return "flash", functools.partial(FlashAttention, varlen=varlen), block_size or FLASH_BLOCK
    return "gather", GatherAttention, block_size or 16


def can_graph(model: Decoder) -> bool:
    """A graph cannot wait for the host, as experts do without Hopper's grouped kernel or later."""
    if model.kernels.device.type != "cuda":
        return False
    mixtures = [layer.mlp for layer in model.layers if isinstance(layer.mlp, Mixture)]
    major = torch.cuda.get_device_capability(model.kernels.device)[0]
    return all(mixture.grouped and major in (9, 10) for mixture in mixtures)


def pool_bytes(
    config: EngineConfig, model: Decoder, make: MakeAttention, block_size: int, max_tokens: int
) -> int:
    """The memory that the KV pool may take. On a GPU, what a largest step leaves of its share."""
    device = model.kernels.device
    if device.type == "cpu":
        return int(CPU_POOL_SHARE * hardware.available_memory() / model.shard.size)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    loaded = torch.cuda.memory_allocated(device)
    _largest_step(
        model, make(model.cache_shape, 1, block_size, model.kernels), block_size, max_tokens
    )
    step = torch.cuda.max_memory_allocated(device) - loaded
    torch.cuda.empty_cache()
    rows = min(max_tokens, 4 * config.max_num_seqs)
    reserve = max(step, SAMPLING_COPIES * rows * model.arch.vocab_size * 4)
    reserve += 0 if config.enforce_eager else GRAPH_BYTES
    reserve += 3 * GATHER_ELEMENTS * model.kernels.dtype.itemsize if make is GatherAttention else 0
    free, total = torch.cuda.mem_get_info(device)
    held = torch.cuda.memory_reserved(device)
    budget = int(min(config.gpu_memory_utilization * total - held, free)) - reserve
    if budget <= 0:
        raise ConfigError(
            f"no memory is left for the KV cache on {device}: of {total / 1e9:.1f} GB, the weights "
            f"take {held / 1e9:.1f}, a step {reserve / 1e9:.1f}, and {free / 1e9:.1f} are free; "
            "raise gpu_memory_utilization or tensor_parallel_size, or lower max_num_seqs"
        )
    return budget


@torch.inference_mode()
def _largest_step(model: Decoder, attention: Attention, block_size: int, max_tokens: int) -> None:
    batch = Batch()
    for first in range(0, max_tokens, block_size):
        batch.add([0] * min(block_size, max_tokens - first), 0, [0], 0)
    inputs = torch.tensor([batch.tokens, batch.positions()], device=model.kernels.device)
    model(inputs[0], inputs[1], attention.prepare(batch))
