"""Times passes before an engine serves, so that a policy need not learn their cost on requests."""

from collections.abc import Callable
from typing import NamedTuple

from minispec.engine.batch import Batch
from minispec.engine.runner.graphs import Replayable
from minispec.engine.runner.runner import Runner
from minispec.kvcache.blocks import BlockPool
from minispec.kvcache.table import BlockTable

# Closest where a GPU's products turn from reading the weights to multiplying by them.
GPU_SIZES = (1, 16, 64, 91, 128, 181, 256, 362, 512, 1024)
CPU_SIZES = (1, 4, 6, 7, 12, 13, 2, 16, 32, 64)  # its kernels take a few rows at a time
CPU_BUDGET_S = 6.0  # no further size is begun after this
SEQUENCES, CONTEXT = 32, 4096  # at most, in the pass that times the reading of KV


class PassCosts(NamedTuple):
    by_tokens: dict[int, float]  # seconds, with no context
    context_token_s: float  # what each token in the batch's contexts adds; 0 if it is not known


def time_passes(runner: Runner, pool: BlockPool, clock: Callable[[], float]) -> PassCosts:
    """The passes write to blocks that they borrow from the pool."""
    wanted = SEQUENCES * CONTEXT if runner.asynchronous else 1
    table = BlockTable(pool)
    table.grow(min(wanted, pool.num_free * pool.block_size))
    try:
        if not table.blocks:
            return PassCosts({}, 0.0)
        timer = _Timer(runner, table, clock)
        return timer.on_a_gpu() if runner.asynchronous else timer.on_a_cpu()
    finally:
        table.rollback(0)


class _Timer(NamedTuple):
    runner: Runner
    table: BlockTable
    clock: Callable[[], float]

    def on_a_gpu(self) -> PassCosts:
        limits, blocks, size = self.runner.limits, self.table.blocks, self.runner.block_size
        largest = min(limits.graph_tokens, limits.seqs * limits.model_len)
        by_tokens = {n: self._least(self._short(n, limits.seqs)) for n in GPU_SIZES if n <= largest}
        sequences = min(SEQUENCES, limits.seqs, largest, len(blocks))
        width = min(-(-min(CONTEXT, limits.model_len) // size), len(blocks) // sequences)
        length, long = min(width * size, limits.model_len), Batch()
        for index in range(sequences):
            long.add([self._token(index)], length - 1, blocks[index * width :][:width], 1)
        extra_s = self._least(long) - self._least(self._short(sequences, sequences))
        return PassCosts(by_tokens, max(0.0, extra_s) / (sequences * length))

    def on_a_cpu(self) -> PassCosts:
        if isinstance(self.runner.attention, Replayable):  # Triton's interpreter, in a test
            return PassCosts({}, 0.0)
        limits, until_s, by_tokens = self.runner.limits, self.clock() + CPU_BUDGET_S, {}
        for size in CPU_SIZES:
            if size <= min(limits.graph_tokens, limits.model_len) and self.clock() < until_s:
                by_tokens[size] = self._least(self._short(size, sequences=1))
        return PassCosts(by_tokens, 0.0)

    def _least(self, batch: Batch) -> float:
        return min(self.runner.seconds(batch, self.clock) for _ in range(2))

    def _short(self, tokens: int, sequences: int) -> Batch:
        batch, each = Batch(), -(-tokens // sequences)
        for first in range(0, tokens, each):
            ids = list(map(self._token, range(first, min(first + each, tokens))))
            blocks = self.table.blocks[:1] * -(-len(ids) // self.runner.block_size)
            batch.add(ids, 0, blocks, len(ids))
        return batch

    def _token(self, row: int) -> int:
        """Equal tokens would all go to the same few experts."""
        return 7919 * row % self.runner.arch.vocab_size
