"""CUDA graphs for every step without a long prefill, whose time would else go to launching kernels.

A graph replays fixed shapes from fixed buffers. The kernels read a batch's structure from arrays,
so the only shape is the number of tokens, and a batch is padded to the next that has a graph.
"""

import bisect
import gc
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
import torch

from minispec.engine.batch import Batch
from minispec.engine.device import transfer
from minispec.engine.device.attention import Attention, Inputs
from minispec.engine.device.layout import Layout, Planner
from minispec.engine.device.limits import Limits
from minispec.engine.model.decoder import Decoder

Pass = Callable[[], None]
Record = Callable[[Pass], Pass]


@runtime_checkable
class Replayable(Protocol):
    """A back end whose `planner` does all the host's work, so that a graph can replay the rest."""

    planner: Planner

    def bind(
        self, tokens: torch.Tensor, masks: torch.Tensor, pieces: torch.Tensor, table: torch.Tensor
    ) -> Inputs:
        """Takes a `Layout` on the device. The kernels' grids depend on its shapes alone."""


def graph_sizes(largest: int) -> list[int]:
    """1, 2, 4, then every 4 up to 32, every 8 up to 128, and then eight to each doubling."""
    sizes = [1]
    while (size := sizes[-1]) < largest:
        step = min(size, 4) if size < 32 else max(8, 1 << (size.bit_length() - 4))
        sizes.append(min(size + step, largest))
    return sizes


class Graphs:
    """All are recorded here and now, so that no step pays for it. They share their buffers."""

    def __init__(
        self,
        model: Decoder,
        attention: Attention,
        limits: Limits,
        record: Record,
        sizes: Sequence[int] = (),
    ) -> None:
        assert isinstance(attention, Replayable)
        self.sizes = list(sizes) or graph_sizes(limits.graph_tokens)
        self._model = model
        self._attention = attention
        self._max_spans = limits.seqs
        self._max_blocks = limits.step_blocks(attention.planner.block_size)
        self._padded = np.array(self.sizes)[np.searchsorted(self.sizes, range(self.sizes[-1] + 1))]
        device, largest = model.kernels.device, self.sizes[-1]
        self._inputs = transfer.pack(self._blank(largest), device).to(device)
        self._hidden = self._inputs.new_empty(
            largest, model.arch.hidden_size, dtype=model.kernels.dtype
        )
        # The largest goes first, and the others fit into the memory that it leaves in the pool.
        self._replays = {size: self._record(size, record) for size in reversed(self.sizes)}

    def padded(self, tokens: np.ndarray) -> np.ndarray:
        sizes: np.ndarray = np.maximum(tokens, self._padded.take(tokens, mode="clip"))
        return sizes

    def run(self, batch: Batch) -> torch.Tensor | None:
        """The batch's hidden states, which the next replay overwrites. None if no graph fits."""
        count = len(batch.tokens)
        if count > self.sizes[-1] or len(batch.spans) > self._max_spans:
            return None
        size = self.sizes[bisect.bisect_left(self.sizes, count)]
        layout = self._lay_out(batch, size)
        if len(layout.table) > self._max_blocks:
            return None
        self._write(layout)
        self._replays[size]()
        return self._hidden[:count]

    def _record(self, size: int, record: Record) -> Pass:
        blank, model, hidden = self._blank(size), self._model, self._hidden[:size]
        self._write(blank)
        inputs = self._attention.bind(*transfer.unpack(self._inputs, blank))

        def forward() -> None:
            hidden.copy_(model(*inputs))

        return record(forward)

    def _lay_out(self, batch: Batch, size: int) -> Layout:
        """Only the table varies in length. It comes last, so the rest keeps its place."""
        planner = self._attention.planner
        return planner.lay_out(batch, size, planner.max_pieces(size, self._max_spans))

    def _blank(self, size: int) -> Layout:
        """One token, which lands in the still empty pool, and the longest table."""
        batch = Batch()
        batch.add([0], 0, [0], 0)
        return self._lay_out(batch, size)._replace(table=np.zeros(self._max_blocks, np.int32))

    def _write(self, layout: Layout) -> None:
        host = transfer.pack(layout, self._inputs.device)
        self._inputs[: len(host)].copy_(host, non_blocking=True)


class CudaRecorder:
    """Its graphs use one stream and one pool: PyTorch reuses memory only within a stream."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, forward: Pass) -> Pass:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            forward()  # libraries set themselves up in their first call, which a recording forbids
            collecting = gc.isenabled()
            gc.disable()  # as it forbids destroying some other engine's graph
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                forward()
            finally:
                if collecting:
                    gc.enable()
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph.replay
