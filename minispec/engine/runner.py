"""Loads a model, sizes its KV pool, and runs scheduled work through it."""

import logging
import time
from collections.abc import Sequence

import torch

from minispec.config import EngineConfig
from minispec.engine import hardware
from minispec.engine.batch import Batch
from minispec.engine.model.architecture import read_architecture
from minispec.engine.model.attention import InPlaceAttention
from minispec.engine.model.decoder import Decoder
from minispec.engine.model.files import ModelFiles
from minispec.engine.model.linear import choose_kernels
from minispec.engine.model.weights import DummyWeights, SafetensorsWeights
from minispec.errors import ConfigError

log = logging.getLogger(__name__)

CPU_POOL_SHARE = 0.3  # of the memory left after loading, so that two servers fit on one machine


class Runner:
    def __init__(self, config: EngineConfig, files: ModelFiles) -> None:
        started = time.monotonic()
        self.arch = read_architecture(files)
        self.device = hardware.choose_device(config.device)
        wanted_len = config.max_model_len or self.arch.max_positions
        self.max_model_len = min(wanted_len, self.arch.max_positions)
        if wanted_len > self.max_model_len and not config.clip_model_len:
            raise ConfigError(
                f"max_model_len {wanted_len} exceeds the {self.arch.max_positions} "
                f"positions of {config.model}"
            )
        on_cpu = self.device.type == "cpu"
        self.max_batched_tokens = config.max_num_batched_tokens or (512 if on_cpu else 8192)
        self.block_size = config.block_size or 16
        if config.threads:
            torch.set_num_threads(config.threads)
        kernels = choose_kernels(self.device, config.dtype, config.quantization)
        log.info(
            "loading %s on %s (%s)", config.model, self.device, kernels.packing or kernels.dtype
        )
        weights = DummyWeights() if config.load_format == "dummy" else SafetensorsWeights(files)
        self.model = Decoder(self.arch, weights, kernels)
        hardware.return_freed_memory()
        if on_cpu:
            hardware.use_huge_pages()

        shape = self.model.cache_shape
        block_bytes = shape.elements_per_token * self.block_size * kernels.dtype.itemsize
        available = hardware.available_memory()
        useful = config.max_num_seqs * -(-self.max_model_len // self.block_size)
        affordable = int(CPU_POOL_SHARE * available / block_bytes)
        self.num_blocks = config.num_kv_blocks or max(1, min(2 * useful, affordable))
        try:
            self.attention = InPlaceAttention(shape, self.num_blocks, self.block_size, kernels)
        except (OSError, OverflowError, torch.OutOfMemoryError) as error:
            raise ConfigError(
                f"num_kv_blocks {self.num_blocks} takes {self.num_blocks * block_bytes / 1e9:.1f} "
                f"GB, and {available / 1e9:.1f} GB are free"
            ) from error
        log.info(
            "loaded in %.1f s; the KV cache holds %d tokens (%.1f GB when full)",
            time.monotonic() - started,
            self.num_blocks * self.block_size,
            self.num_blocks * block_bytes / 1e9,
        )

    @torch.inference_mode()
    def forward(self, batch: Batch) -> torch.Tensor:
        """Fill in the batch's KV, and return its logits [logit rows, vocabulary]."""
        tokens, positions = torch.tensor([batch.tokens, batch.positions()], device=self.device)
        rows = torch.tensor(batch.logit_rows, dtype=torch.long, device=self.device)
        # Asking packed weights for a `__torch_function__` throws a C++ exception in every call.
        with torch._C.DisableTorchFunction():
            return self.model(tokens, positions, rows, self.attention.prepare(batch))


def to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Fetch several small tensors in one transfer, as float32."""
    flat = torch.cat([tensor.flatten().float() for tensor in tensors]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
