"""CUDA graphs for decode, draft and verify steps, whose time would else go to launching kernels.

A graph replays fixed shapes from fixed buffers. So a batch is padded to the next of a few shapes,
and each shape is recorded the first time that it occurs.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from minispec.engine.batch import Batch
from minispec.engine.device.gpu_attention import BatchedAttention
from minispec.engine.model.decoder import Decoder

MAX_SPAN = 8
MAX_TOKENS = 1024
MIN_CONTEXT = 512

Pass = Callable[[], torch.Tensor]


class Shape(NamedTuple):
    spans: int
    span_size: int
    blocks: int


class Graphs:
    def __init__(self, model: Decoder, attention: BatchedAttention, record: Callable[[Pass], Pass]):
        self._model = model
        self._attention = attention
        self._record = record
        self._graphs: dict[Shape, tuple[list[torch.Tensor], Pass]] = {}

    def run(self, batch: Batch) -> torch.Tensor | None:
        """The hidden states of the batch's logit rows, or None if no graph fits it."""
        attention = self._attention
        if batch.spans[0].views or not (shape := choose_shape(batch, attention.block_size)):
            return None
        padded = pad(batch, shape, attention.spare_block)
        inputs = [torch.tensor([padded.tokens, padded.positions()]), *attention.describe(padded)]
        if shape not in self._graphs:
            static = [tensor.to(attention.device, copy=True) for tensor in inputs]

            def forward() -> torch.Tensor:
                return self._model(
                    static[0][0], static[0][1], attention.bind(static[1:], shape.span_size)
                )

            self._graphs[shape] = static, self._record(forward)
        buffers, replay = self._graphs[shape]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor)
        return replay()[torch.tensor(padded.logit_rows, dtype=torch.long).to(attention.device)]


def choose_shape(batch: Batch, block_size: int) -> Shape | None:
    count = len(batch.spans)
    spans = _power_of_two(count) if count <= 16 else -(-count // 16) * 16
    size = _power_of_two(max(span.end - span.start for span in batch.spans))
    context = max(MIN_CONTEXT, *(span.start + size for span in batch.spans))
    blocks = _power_of_two(-(-context // block_size))
    return Shape(spans, size, blocks) if size <= MAX_SPAN and spans * size <= MAX_TOKENS else None


def pad(batch: Batch, shape: Shape, spare_block: int) -> Batch:
    """Padding follows a span's real tokens, so that none of them attends to it.

    Its KV goes to the spare block, or to the span's own slots that are not computed yet.
    """
    padded, rows = Batch(), list[int]()
    for span in batch.spans:
        tokens = batch.tokens[len(rows) : len(rows) + span.end - span.start]
        rows += range(len(padded.tokens), len(padded.tokens) + len(tokens))
        blocks = (list(span.blocks) + [spare_block] * shape.blocks)[: shape.blocks]
        padded.add(tokens + [0] * (shape.span_size - len(tokens)), span.start, blocks, 0)
    for _ in range(shape.spans - len(batch.spans)):
        padded.add([0] * shape.span_size, 0, [spare_block] * shape.blocks, 0)
    padded.logit_rows = [rows[row] for row in batch.logit_rows]
    return padded


def cuda_recorder() -> Callable[[Pass], Pass]:
    """All its graphs share one memory pool, as each output is read before the next replay."""
    pool = torch.cuda.graph_pool_handle()

    def record(forward: Pass) -> Pass:
        forward()  # libraries set themselves up in their first call, which a recording forbids
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, torch.cuda.Stream(), capture_error_mode="thread_local"):
            output = forward()

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay

    return record


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
