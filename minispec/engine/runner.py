"""Loads a model with its KV cache, and runs batches through it."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from minispec.config import EngineConfig
from minispec.engine.batch import Batch
from minispec.engine.device import backends, hardware
from minispec.engine.device.gpu_attention import BatchedAttention
from minispec.engine.device.graphs import Graphs, cuda_recorder
from minispec.engine.device.ranks import Ranks
from minispec.engine.device.transfer import Download
from minispec.engine.model.architecture import read_architecture
from minispec.engine.model.decoder import Decoder
from minispec.engine.model.files import ModelFiles, first_line
from minispec.engine.model.linear import choose_kernels
from minispec.engine.model.shard import Shard, check_divisible
from minispec.engine.model.weights import DummyWeights, SafetensorsWeights, Weights
from minispec.errors import ConfigError, UnavailableError

log = logging.getLogger(__name__)

MIN_PICKS = 1024  # rows of logits that a step may sample from, however few its sequences


class Runner:
    """One rank's. Rank 0 is given no `ranks`: it starts or joins the others itself."""

    def __init__(self, config: EngineConfig, files: ModelFiles, ranks: Ranks | None = None) -> None:
        self.arch = read_architecture(files)
        check_divisible(self.arch, config.tensor_parallel_size)
        wanted_len = config.max_model_len or self.arch.max_positions
        self.max_model_len = min(wanted_len, self.arch.max_positions)
        if wanted_len > self.max_model_len and not config.clip_model_len:
            raise ConfigError(
                f"max_model_len {wanted_len} exceeds the {self.arch.max_positions} "
                f"positions of {config.model}"
            )
        self.max_picks = max(MIN_PICKS, 4 * config.max_num_seqs)
        made_up = config.load_format == "dummy" or config.simulated_pass_ms
        weights = None if made_up else SafetensorsWeights(files)
        self.ranks = ranks or (Ranks.form(config) if config.tensor_parallel_size > 1 else None)
        self._failure = ""
        try:
            self._load(config, weights)
        except BaseException:
            self.close()
            raise

    def forward(self, batch: Batch) -> torch.Tensor:
        """Fill in the batch's KV, and return its logits [logit rows, vocabulary]."""
        with self._in_step_with_ranks(batch):
            return self.run_shard(batch)

    @property
    def asynchronous(self) -> bool:
        """Whether `forward` returns before the pass is over, leaving the host free meanwhile."""
        return self.device.type != "cpu"

    def download(self, tensors: Sequence[torch.Tensor]) -> Download:
        return Download(tensors)

    def padded(self, tokens: np.ndarray) -> np.ndarray:
        """How many tokens the device computes for passes of these sizes."""
        return tokens

    def check_ranks(self) -> None:
        """Raise if a rank has died. An idle engine would not notice otherwise."""
        with self._in_step_with_ranks(Batch()):
            pass

    @torch.inference_mode()
    def run_shard(self, batch: Batch) -> torch.Tensor:
        # Asking packed weights for a `__torch_function__` throws a C++ exception in every call.
        with torch._C.DisableTorchFunction(), hardware.current(self.device):
            hidden = self.graphs.run(batch) if self.graphs else None
            if hidden is None:
                inputs = torch.tensor([batch.tokens, batch.positions()]).to(self.device)
                rows = torch.tensor(batch.logit_rows, dtype=torch.long).to(self.device)
                hidden = self.model(inputs[0], inputs[1], self.attention.prepare(batch))[rows]
            return self.model.logits(hidden)

    def close(self) -> None:
        if self.ranks:
            self._failure = self._failure or "the engine is closed"
            self.ranks.close()

    @contextlib.contextmanager
    def _in_step_with_ranks(self, batch: Batch) -> Iterator[None]:
        if not self.ranks:
            yield
            return
        if self._failure:
            raise UnavailableError(self._failure)
        try:
            self._failure = "a step was interrupted, and the ranks are out of step; start anew"
            self.ranks.send(batch)
            yield
            self._failure = ""
        except RuntimeError as error:
            self._failure = f"a tensor-parallel rank has failed: {first_line(error)}"
            raise UnavailableError(self._failure) from error

    def _load(self, config: EngineConfig, weights: Weights | None) -> None:
        started, ranks = time.monotonic(), self.ranks
        place = (ranks.local_rank, ranks.local_size) if ranks else (0, 1)
        self.device = hardware.choose_device(config.device, *place)
        on_cpu = self.device.type == "cpu"
        self.max_batched_tokens = config.max_num_batched_tokens or (512 if on_cpu else 8192)
        if config.threads or ranks:
            torch.set_num_threads(config.threads or max(1, hardware.count_cores() // place[1]))
        kernels = choose_kernels(self.device, config.dtype, config.quantization)
        name, make_attention, self.block_size = backends.choose_attention(
            kernels, config.block_size
        )
        precision = kernels.packing or str(kernels.dtype).removeprefix("torch.")
        log.info(
            "loading %s on %s: %s weights, %s attention", config.model, self.device, precision, name
        )
        with hardware.current(self.device):
            shard = ranks.connect(self.device) if ranks else Shard()
            try:
                self.model = Decoder(
                    self.arch, weights or DummyWeights(self.device), kernels, shard
                )
            except torch.OutOfMemoryError as error:
                raise ConfigError(
                    f"{config.model} does not fit on {self.device}; raise tensor_parallel_size"
                ) from error
            hardware.return_freed_memory()
            if on_cpu:
                hardware.use_huge_pages()
            if ranks:
                ranks.smallest(0)  # loading may take each a different time; a step may not
            self._allocate(config, make_attention)
        log.info("loaded in %.1f s", time.monotonic() - started)

    def _allocate(self, config: EngineConfig, make: backends.MakeAttention) -> None:
        model, size = self.model, self.block_size
        block_bytes = model.cache_shape.elements_per_token * size * model.kernels.dtype.itemsize
        if not (blocks := config.num_kv_blocks):
            budget = backends.pool_bytes(config, model, make, size, self.max_batched_tokens)
            useful = 2 * config.max_num_seqs * -(-self.max_model_len // size)
            blocks = max(1, min(useful, budget // block_bytes))
        self.num_blocks = self.ranks.smallest(blocks) if self.ranks else blocks
        gigabytes = self.num_blocks * block_bytes / 1e9
        try:
            self.attention = make(model.cache_shape, self.num_blocks, size, model.kernels)
        except (OSError, OverflowError, torch.OutOfMemoryError) as error:
            raise ConfigError(
                f"num_kv_blocks {blocks} needs {gigabytes:.1f} GB, too much"
            ) from error
        self.graphs = None
        if not config.enforce_eager and backends.can_graph(model):
            assert isinstance(self.attention, BatchedAttention)
            self.graphs = Graphs(model, self.attention, cuda_recorder())
        log.info(
            "the KV cache holds %d tokens (%.1f GB when full)", self.num_blocks * size, gigabytes
        )


def to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Fetch several small tensors in one transfer, as float32."""
    flat = torch.cat([tensor.flatten().float() for tensor in tensors]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
