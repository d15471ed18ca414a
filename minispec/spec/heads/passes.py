"""Runs a head over its own KV cache, in graphs where the target has them.

The cache has the target's block numbers, so prefix hits and preemption carry over. Past those come
spare blocks for the rows of drafts, as the target has given its requests no slots for them yet.
"""

from array import array
from collections.abc import Callable, Sequence

import torch

from minispec.engine.attention.backends import BackendChoice
from minispec.engine.batch import Batch
from minispec.engine.model.attention import CacheShape, Inputs
from minispec.engine.model.linear import Kernels
from minispec.engine.request import Request
from minispec.engine.runner.graphs import Replays, graph_sizes
from minispec.engine.runner.runner import Runner
from minispec.spec.heads.choice import Draws

# (inputs, draws, *arguments) -> results. Every tensor but the inputs has a row for each request.
Forward = Callable[..., Sequence[torch.Tensor]]


class HeadCache:
    def __init__(
        self,
        shape: CacheShape,
        draft_rows: int,
        runner: Runner,
        backend: BackendChoice,
        kernels: Kernels,
    ) -> None:
        """A request's drafts take up to `draft_rows` slots."""
        self.block_size = size = runner.block_size
        self.max_requests = runner.limits.seqs
        self._first_spare, self._spare = runner.num_blocks, -(-draft_rows // size)
        spare = self.max_requests * self._spare
        self.max_blocks = runner.limits.step_blocks(size) + spare  # of one pass
        self.attention = backend.make(shape, runner.num_blocks + spare, size, kernels)
        self.record = runner.recorder() if runner.recorder else None

    def tables(self, requests: Sequence[Request]) -> list[Sequence[int]]:
        """Drafts fill the last block, which is unshared if it has room, and then spare ones."""
        tables: list[Sequence[int]] = []
        for index, request in enumerate(requests):
            used = -(-request.table.computed // self.block_size)
            first = self._first_spare + index * self._spare
            tables.append(
                request.table.blocks[:used] + array("i", range(first, first + self._spare))
            )
        return tables


class HeadPass:
    """One pass over a batch in which every request has the same number of rows."""

    def __init__(
        self,
        forward: Forward,
        rows: int,
        cache: HeadCache,
        draws: Draws,
        arguments: Sequence[torch.Tensor] = (),
    ) -> None:
        """`draws` and `arguments` are examples, for one request."""
        self._forward = forward
        self._attention = cache.attention
        self._replays = None
        if not cache.record:
            return
        most = cache.max_requests
        buffers = [each.repeat_interleave(most, 0) for each in (*draws, *arguments)]
        results: dict[int, Sequence[torch.Tensor]] = {}  # by size; each replay overwrites its own

        def replayed(inputs: Inputs) -> None:
            size = len(inputs.tokens)
            own = [buffer[: size // rows] for buffer in buffers]
            results[size] = forward(inputs, Draws(*own[: len(draws)]), *own[len(draws) :])

        sizes = [rows * requests for requests in graph_sizes(most)]
        self._buffers, self._results = buffers, results
        self._replays = Replays(
            replayed, cache.attention, sizes, most, cache.max_blocks, cache.record
        )

    def __call__(
        self, batch: Batch, draws: Draws | None, *arguments: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        if self._replays and draws:
            requests = len(batch.spans)
            for buffer, given in zip(self._buffers, (*draws, *arguments), strict=True):
                buffer[:requests].copy_(given)
            if size := self._replays.run(batch):
                # The graphs share their memory, so any other may overwrite these.
                return [result[:requests].clone() for result in self._results[size]]
        return self._forward(self._attention.prepare(batch), draws, *arguments)
