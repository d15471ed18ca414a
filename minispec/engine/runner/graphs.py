"""CUDA graphs for every step without a long prefill, whose time would else go to launching kernels.

A graph replays fixed shapes from fixed buffers. The kernels read a batch's structure from arrays,
so the only shape is the number of tokens, and a batch is padded to the next that has a graph.
"""

import bisect
import contextlib
import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from minispec.engine.attention.layout import SLOT, Layout, Planner
from minispec.engine.batch import Batch
from minispec.engine.device import transfer
from minispec.engine.model.attention import Attention, Inputs
from minispec.engine.model.decoder import Decoder, Taps
from minispec.engine.runner.limits import Limits

LOGIT_ROWS = 128  # a larger pass is long enough to hide the launches that follow it

Pass = Callable[[], None]
Record = Callable[[Pass], Pass]


@runtime_checkable
class Replayable(Protocol):
    """A back end whose `planner` does all the host's work, so that a graph can replay the rest."""

    planner: Planner
    device: torch.device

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


class Replays:
    """A function of a batch, recorded here and now at each size, so that no step pays for that."""

    def __init__(
        self,
        forward: Callable[[Inputs], None],
        attention: Attention,
        sizes: Sequence[int],
        max_spans: int,
        max_blocks: int,
        record: Record,
    ) -> None:
        assert isinstance(attention, Replayable)
        self._attention = attention
        self._sizes = sizes
        self._max_spans = max_spans
        self._max_blocks = max_blocks
        self._inputs = transfer.pack(self._blank(sizes[-1]), attention.device).to(attention.device)
        # The largest goes first, and the others fit into the memory that it leaves in the pool.
        self._replays = {size: self._record(forward, size, record) for size in reversed(sizes)}
        torch.cuda.empty_cache()  # of the recording stream, which no step can reuse

    def run(self, batch: Batch) -> int | None:
        """Returns the size that was replayed, or None if no graph fits."""
        count = len(batch.tokens)
        if count > self._sizes[-1] or len(batch.spans) > self._max_spans:
            return None
        size = self._sizes[bisect.bisect_left(self._sizes, count)]
        layout = self._lay_out(batch, size)
        if len(layout.table) > self._max_blocks:
            return None
        self._write(layout)
        inputs, replay = self._replays[size]
        inputs.with_fed(batch)
        replay()
        return size

    def _record(
        self, forward: Callable[[Inputs], None], size: int, record: Record
    ) -> tuple[Inputs, Pass]:
        blank = self._blank(size)
        self._write(blank)
        inputs = self._attention.bind(*transfer.unpack(self._inputs, blank))
        return inputs, record(functools.partial(forward, inputs))

    def _lay_out(self, batch: Batch, size: int) -> Layout:
        """Only the table varies in length. It comes last, so the rest keeps its place."""
        planner = self._attention.planner
        return planner.lay_out(batch, size, planner.max_pieces(size, self._max_spans))

    def _blank(self, size: int) -> Layout:
        """One token, which is stored nowhere as the pool may be in use, and the longest table."""
        batch = Batch()
        batch.add([0], 0, [0], 0)
        layout = self._lay_out(batch, size)
        layout.tokens[:, SLOT] = -1
        return layout._replace(table=np.zeros(self._max_blocks, np.int32))

    def _write(self, layout: Layout) -> None:
        host = transfer.pack(layout, self._inputs.device)
        self._inputs[: len(host)].copy_(host, non_blocking=True)


class Graphs:
    """The decoder's replays. They share their buffers, which each replay overwrites."""

    def __init__(
        self,
        model: Decoder,
        attention: Attention,
        limits: Limits,
        record: Record,
        sizes: Sequence[int] = (),
        hidden_layers: Sequence[int] = (),
    ) -> None:
        assert isinstance(attention, Replayable)
        self.sizes = list(sizes) or graph_sizes(limits.graph_tokens)
        largest, kernels = self.sizes[-1], model.kernels
        self._padded = np.array(self.sizes)[np.searchsorted(self.sizes, range(largest + 1))]
        shape = (largest, model.arch.hidden_size)
        self._hidden = hidden = torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
        shape = (min(largest, LOGIT_ROWS), model.arch.vocab_size)
        self._logits = logits = torch.empty(shape, device=kernels.device)
        self._model = model
        self._taps = taps = model.empty_taps(hidden_layers, largest)

        def forward(inputs: Inputs) -> None:
            size = len(inputs.tokens)
            own = Taps(hidden_layers, taps.states[:size]) if taps else None
            if size <= LOGIT_ROWS:
                logits[:size].copy_(model.logits(model(*inputs, own)))
            else:
                hidden[:size].copy_(model(*inputs, own))

        max_blocks = limits.step_blocks(attention.planner.block_size)
        self._replays = Replays(forward, attention, self.sizes, limits.seqs, max_blocks, record)

    def padded(self, tokens: np.ndarray) -> np.ndarray:
        sizes: np.ndarray = np.maximum(tokens, self._padded.take(tokens, mode="clip"))
        return sizes

    def run(self, batch: Batch, rows: torch.Tensor, taps: Taps | None) -> torch.Tensor | None:
        """The logits of these rows of the batch. None if no graph fits."""
        if (size := self._replays.run(batch)) is None:
            return None
        if taps and self._taps:
            taps.states.copy_(self._taps.states[: len(batch.tokens)])
        if size <= LOGIT_ROWS:
            return self._logits.index_select(0, rows)
        return self._model.logits(self._hidden.index_select(0, rows))


class CudaRecorder:
    """Its graphs use one stream and one pool: PyTorch reuses memory only within a stream."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.empty_cache()  # of earlier graphs' pools
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # another GPU's would record nothing, and go on

    def __call__(self, forward: Pass) -> Pass:
        usual = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            forward()  # libraries set themselves up in their first call, which a recording forbids
            self._free_cublas_workspace()
            torch.cuda.empty_cache()  # the allocator cannot free its cache during a recording
            graph = _capture(forward, self._pool)
        usual.wait_stream(self._stream)
        return graph.replay

    def _free_cublas_workspace(self) -> None:
        """So that the recording makes another in our pool, which lasts as long as our graphs.

        PyTorch frees a stream's workspace when any graph of that stream is deleted, as this one is
        at once. It hands out its 32 streams in turn, so another recorder's graph could do so too.
        """
        _capture(lambda: torch.zeros(1, device=self._stream.device), pool=None)


def _capture(forward: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with contextlib.ExitStack() as afterwards:
        if gc.isenabled():
            gc.disable()  # a recording forbids destroying some other engine's graph
            afterwards.callback(gc.enable)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        afterwards.callback(graph.capture_end)
        forward()
    return graph
