"""A device for benchmarks: it takes a GPU's time for a pass, and computes nothing.

As on a GPU, a launch returns at once and reading a result waits. All else in the engine is real,
so what a run loses against the passes alone is the host's doing.
"""

import logging
import time
from collections.abc import Sequence

import numpy as np
import torch

from minispec.api.errors import ConfigError
from minispec.config import EngineConfig
from minispec.config.curves import curve, parse_points
from minispec.engine.batch import Batch
from minispec.engine.device.transfer import Download
from minispec.engine.model.decoder import Taps
from minispec.engine.model.weights import Weights
from minispec.engine.proposer import Proposer
from minispec.engine.runner.runner import Runner

log = logging.getLogger(__name__)

PREFERRED_TOKEN = 10
LEAD = 40.0  # of its logit over the others
SPIN_S = 2e-4  # a long sleep would overshoot by about this, where a wait for CUDA spins
POOL_TOKENS = 2**20
SMALL_VOCABULARY = 2048


class SimulatedRunner(Runner):
    busy_s = 0.0  # in all its passes
    _busy_until_s = 0.0
    _logits: torch.Tensor  # [vocabulary], the same after every token

    @property
    def asynchronous(self) -> bool:
        return True

    def watch(self, proposer: Proposer) -> None:
        if proposer.hidden_layers or proposer.wants_logits:
            raise ConfigError(
                "a simulated device has no hidden states or logits to show a proposer"
            )

    def run_shard(self, batch: Batch, taps: Taps | None = None) -> torch.Tensor:
        pass_s = self._pass_s(len(batch.tokens))
        self._busy_until_s = max(self._busy_until_s, time.monotonic()) + pass_s
        self.busy_s += pass_s
        return self._logits.repeat(len(batch.logit_rows), 1)

    def download(self, tensors: Sequence[torch.Tensor]) -> Download:
        return _LateDownload(tensors, self._busy_until_s)

    def _load(self, config: EngineConfig, weights: Weights | None) -> None:
        self.device = torch.device("cpu")
        self.max_batched_tokens = config.max_num_batched_tokens or 8192
        self.block_size = config.block_size or 16
        self.num_blocks = config.num_kv_blocks or POOL_TOKENS // self.block_size
        torch.set_num_threads(config.threads or 1)
        self._pass_s = curve(parse_points("simulated_pass_ms", config.simulated_pass_ms))
        vocab_size = self.arch.vocab_size
        self._logits = torch.randn(vocab_size, generator=torch.Generator().manual_seed(0))
        self._logits[PREFERRED_TOKEN % vocab_size] = LEAD
        log.warning("%s runs on a simulated device: its text means nothing", config.model)
        if vocab_size > SMALL_VOCABULARY:
            log.warning(
                "sampling from %d tokens takes this CPU far longer than it would take a GPU; "
                "simulate with a small vocabulary",
                vocab_size,
            )


class _LateDownload(Download):
    def __init__(self, tensors: Sequence[torch.Tensor], due_s: float) -> None:
        super().__init__(tensors)
        self._due_s = due_s

    def ready(self) -> bool:
        return time.monotonic() >= self._due_s

    def wait(self) -> list[np.ndarray]:
        time.sleep(max(0.0, self._due_s - time.monotonic() - SPIN_S))
        while not self.ready():
            time.sleep(1e-6)
        return super().wait()
