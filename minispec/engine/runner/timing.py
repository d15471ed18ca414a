"""Times passes while an engine warms up, so that a policy need not learn their cost on requests."""

from collections.abc import Callable
from typing import NamedTuple

from minispec.engine.batch import Batch
from minispec.engine.runner.limits import Limits

# Closest where a GPU's products turn from reading the weights to multiplying by them.
SIZES = (1, 16, 64, 91, 128, 181, 256, 362, 512, 1024)
SEQUENCES, CONTEXT = 32, 4096  # at most, in the pass that times the reading of KV


class PassCosts(NamedTuple):
    by_tokens: dict[int, float]  # seconds, with no context
    context_token_s: float  # what each token in the batch's contexts adds


def time_passes(
    seconds: Callable[[Batch], float],
    limits: Limits,
    num_blocks: int,
    block_size: int,
    vocab_size: int,
) -> PassCosts:
    """The pool must be empty: these passes write to it."""

    def least(batch: Batch) -> float:
        return min(seconds(batch), seconds(batch))

    def token(row: int) -> int:
        return 7919 * row % vocab_size  # equal tokens would all go to the same few experts

    def short(tokens: int) -> Batch:
        batch, each = Batch(), -(-tokens // limits.seqs)
        for first in range(0, tokens, each):
            count = min(each, tokens - first)
            ids = [token(row) for row in range(first, first + count)]
            batch.add(ids, 0, [0] * -(-count // block_size), count)
        return batch

    largest = min(limits.graph_tokens, limits.seqs * limits.model_len)
    by_tokens = {size: least(short(size)) for size in SIZES if size <= largest}
    sequences = min(SEQUENCES, limits.seqs, largest, num_blocks)
    width = min(-(-min(CONTEXT, limits.model_len) // block_size), num_blocks // sequences)
    length, long = min(width * block_size, limits.model_len), Batch()
    for index in range(sequences):
        long.add([token(index)], length - 1, range(index * width, (index + 1) * width), 1)
    extra_s = least(long) - least(short(sequences))
    return PassCosts(by_tokens, max(0.0, extra_s) / (sequences * length))
