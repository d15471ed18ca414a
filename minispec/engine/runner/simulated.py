"""A device for benchmarks: it takes a GPU's time for a pass, and computes nothing.

As on a GPU, a launch returns at once and reading a result waits. All else in the engine is real,
so what a run loses against the passes alone is the host's doing.
"""

import bisect
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch

from minispec.api.errors import ConfigError
from minispec.config import EngineConfig
from minispec.config.curves import curve, parse_points
from minispec.engine.attention.backends import BLOCK
from minispec.engine.attention.tiling import choose_tiling, make_planner
from minispec.engine.batch import Batch
from minispec.engine.device.hardware import Gpu
from minispec.engine.device.transfer import Download, pack
from minispec.engine.model.architecture import read_architecture
from minispec.engine.model.attention import CacheShape
from minispec.engine.model.decoder import Taps
from minispec.engine.model.files import ModelFiles
from minispec.engine.model.weights import Weights
from minispec.engine.proposer import Proposer
from minispec.engine.runner import roofline
from minispec.engine.runner.graphs import graph_sizes
from minispec.engine.runner.limits import Limits
from minispec.engine.runner.runner import Runner
from minispec.engine.work import Work

log = logging.getLogger(__name__)

PREFERRED_TOKEN = 10
LEAD = 40.0  # of its logit over the others
SPIN_S = 2e-4  # a long sleep would overshoot by about this, where a wait for CUDA spins
POOL_TOKENS = 2**20
SMALL_VOCABULARY = 264  # sampling from a real one takes a CPU far longer than it takes a GPU


def runner_class(config: EngineConfig) -> type[Runner]:
    return SimulatedGpu if config.simulated_gpu else SimulatedCurve if config.simulated else Runner


class SimulatedRunner(Runner, ABC):
    busy_s = 0.0  # in all its passes
    time_scale = 1  # 0 while the bench sets the scene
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
        pass_s = self._launch(batch) * self.time_scale
        self._busy_until_s = max(self._busy_until_s, time.monotonic()) + pass_s
        self.busy_s += pass_s
        return self._logits.repeat(len(batch.logit_rows), 1)

    def download(self, tensors: Sequence[torch.Tensor]) -> Download:
        return _LateDownload(tensors, self._busy_until_s)

    def seconds(self, batch: Batch, clock: Callable[[], float]) -> float:
        """What the clock would show, without the wait."""
        return self._launch(batch)

    @abstractmethod
    def _launch(self, batch: Batch) -> float:
        """Do the host's part of a launch. Returns the time of the pass."""

    def _load(self, config: EngineConfig, weights: Weights | None) -> None:
        self.device = torch.device("cpu")
        self.max_batched_tokens = config.max_num_batched_tokens or 8192
        self.block_size = config.block_size or BLOCK
        seqs, tokens = config.max_num_seqs, self.max_batched_tokens
        self.limits = Limits(self.max_model_len, seqs, tokens, self.max_picks)
        torch.set_num_threads(config.threads or 1)
        width = min(self.arch.vocab_size, SMALL_VOCABULARY)
        self._logits = torch.randn(width, generator=torch.Generator().manual_seed(0))
        self._logits[PREFERRED_TOKEN % width] = LEAD
        log.warning("%s runs on a simulated device: its text means nothing", config.model)


class SimulatedCurve(SimulatedRunner):
    """A pass takes a given time by its number of tokens."""

    def _load(self, config: EngineConfig, weights: Weights | None) -> None:
        super()._load(config, weights)
        self.num_blocks = config.num_kv_blocks or POOL_TOKENS // self.block_size
        self._pass_s = curve(parse_points("simulated_pass_ms", config.simulated_pass_ms))

    def _launch(self, batch: Batch) -> float:
        return self._pass_s(len(batch.tokens))


class SimulatedGpu(SimulatedRunner):
    """A pass takes what the roofline says of its tokens and their contexts."""

    def _load(self, config: EngineConfig, weights: Weights | None) -> None:
        super()._load(config, weights)
        self.roofline = _roofline(config)
        [self.num_blocks] = pool_blocks([config])
        shape = CacheShape.of(self.arch, config.tensor_parallel_size)
        tiling = choose_tiling(shape, torch.bfloat16, Gpu())
        self._planner = make_planner(shape, tiling, Gpu(), self.block_size)
        self._sizes = graph_sizes(self.limits.graph_tokens)

    def _launch(self, batch: Batch) -> float:
        """The batch is laid out and packed as for a graph's replay."""
        size = len(batch.tokens)
        if size <= self._sizes[-1]:
            size = self._sizes[bisect.bisect_left(self._sizes, size)]
        layout = self._planner.lay_out(
            batch, size, self._planner.max_pieces(size, self.limits.seqs)
        )
        pack([*layout, np.array(batch.logit_rows, np.int64)], self.device)
        starts, ends = np.array([(span.start, span.end) for span in batch.spans]).T
        return self.roofline.batch_s(starts, ends, len(batch.logit_rows))


def pool_blocks(configs: Sequence[EngineConfig]) -> list[int]:
    """For models on one simulated card: each pool as given, or else all of one size."""
    first = configs[0]
    share = roofline.MEMORY_SHARE if first.drafts_only else first.gpu_memory_utilization
    tokens = roofline.pool_tokens([_roofline(config) for config in configs], share)
    blocks = [each.num_kv_blocks or int(tokens // (each.block_size or BLOCK)) for each in configs]
    if min(blocks) < 1:
        raise ConfigError(
            f"the weights of {first.model} leave no room for a KV cache on a simulated "
            f"{first.simulated_gpu}; raise --tensor-parallel-size"
        )
    return blocks


def widen_if_needed(logits: torch.Tensor, work: Sequence[Work], vocab_size: int) -> torch.Tensor:
    """A step gets the whole vocabulary only if it may look up a token past the small one."""
    width = logits.shape[1]
    for item in work:
        request, sampler = item.request, item.request.sampler
        drawn = () if sampler.exact else request.proposal
        if (
            sampler.history
            or sampler.constraint
            or request.scored is not None
            or (drawn and any(max(draft.q_ids, default=0) >= width for draft in drawn))
        ):
            return torch.nn.functional.pad(logits, (0, vocab_size - width), value=-LEAD)
    return logits


def _roofline(config: EngineConfig) -> roofline.Roofline:
    card = roofline.CARDS[config.simulated_gpu or ""]
    card = card.reached(roofline.BANDWIDTH_SHARE, roofline.ARITHMETIC_SHARE)
    arch = read_architecture(ModelFiles.of(config))
    ranks = config.tensor_parallel_size
    return roofline.Roofline(arch, card, ranks, config.quantization, config.kv_cache_dtype)


class _LateDownload(Download):
    def __init__(self, tensors: Sequence[torch.Tensor], due_s: float) -> None:
        super().__init__(tensors)
        self._due_s = due_s

    def ready(self) -> bool:
        return time.monotonic() >= self._due_s

    def wait(self) -> list[np.ndarray]:
        if (left_s := self._due_s - time.monotonic()) > SPIN_S:
            time.sleep(left_s - SPIN_S)
        while not self.ready():
            time.sleep(1e-6)
        return super().wait()
