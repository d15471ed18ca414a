"""Attention over the paged KV cache, with PyTorch alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F

from minispec.engine.batch import Batch, Span
from minispec.engine.model.linear import Kernels
from minispec.kvcache import storage

MERGE_ABOVE_ELEMENTS = 2**15  # shorter runs are quicker to copy together than to attend to apart

# Stores a step's keys and values in one layer's cache, and attends:
# (layer, q [tokens, heads, dim], kv [tokens, 2 * kv_heads, dim]) -> [tokens, heads * dim]
Attend = Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class CacheShape:
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def elements_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim


class Attention(Protocol):
    """A back end. It owns the cache, and so chooses its layout."""

    def prepare(self, batch: Batch) -> Attend:
        """Work out, once a step, what all layers need."""


class InPlaceAttention:
    """Attends one sequence at a time, and reads neighbouring blocks where they lie."""

    def __init__(self, shape: CacheShape, num_blocks: int, block_size: int, kernels: Kernels):
        self.shape = shape
        self.block_size = block_size
        self.kernels = kernels
        size = (shape.num_layers, 2 * shape.num_kv_heads, num_blocks * block_size, shape.head_dim)
        self.cache = storage.allocate(size, kernels.dtype, kernels.device)
        self.layers = self.cache.unbind()  # each [2 * kv_heads, slots, dim]: keys, then values

    def prepare(self, batch: Batch) -> Attend:
        if batch.moves:
            sources, destinations = torch.tensor(batch.moves, device=self.kernels.device).T
            self.cache[:, :, destinations] = self.cache[:, :, sources]
        slots = torch.tensor(batch.slots(self.block_size), device=self.kernels.device)
        readers = [self._reader(span) for span in batch.spans]
        sizes = [span.end - span.start for span in batch.spans]

        def attend(layer: int, q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
            self.layers[layer].index_copy_(1, slots, kv.transpose(0, 1))
            if len(readers) == 1:
                return readers[0](layer, q)
            parts = zip(readers, q.split(sizes), strict=True)
            return torch.cat([read(layer, part) for read, part in parts])

        return attend

    def _reader(self, span: Span) -> Callable[[int, torch.Tensor], torch.Tensor]:
        count, kv_heads = span.end - span.start, self.shape.num_kv_heads
        runs = slot_runs(span.blocks, span.end, self.block_size)
        mask = None
        hidden = torch.finfo(self.cache.dtype).min / 2  # finite, so an unseen run yields no NaN
        if span.views:
            mask = torch.where(visible_slots(span), 0, hidden).to(self.cache)
        elif count > 1:
            mask = self.cache.new_full((count, span.end), hidden).triu_(span.start + 1)
        # By run, then by layer: [1, kv_heads, positions, dim].
        keys = [self.cache[:, None, :kv_heads, start:end].unbind() for start, end in runs]
        values = [self.cache[:, None, kv_heads:, start:end].unbind() for start, end in runs]
        elements_per_run = span.end * kv_heads * self.shape.head_dim / len(runs)
        merge = self.cache.is_cpu and count <= 32 and elements_per_run > MERGE_ABOVE_ELEMENTS

        def read(layer: int, q: torch.Tensor) -> torch.Tensor:
            # For one token, the heads that share a KV head pass as its rows, and read it once.
            q = q.view(1, kv_heads, -1, q.shape[-1]) if count == 1 else q[None].transpose(1, 2)
            k, v = [run[layer] for run in keys], [run[layer] for run in values]
            if len(runs) == 1:
                out = F.scaled_dot_product_attention(q, k[0], v[0], mask, enable_gqa=True)
            elif merge:
                out = _attend_by_run(q, k, v, mask)
            else:
                k_all, v_all = torch.cat(k, 2), torch.cat(v, 2)
                out = F.scaled_dot_product_attention(q, k_all, v_all, mask, enable_gqa=True)
            return (out if count == 1 else out.transpose(1, 2)).reshape(count, -1)

        return read


def _attend_by_run(
    q: torch.Tensor, keys: list[torch.Tensor], values: list[torch.Tensor], mask: torch.Tensor | None
) -> torch.Tensor:
    """Attend to each run alone, and weigh the results by their shares of the whole softmax."""
    sizes = [k.shape[2] for k in keys]
    masks = [None] * len(keys) if mask is None else mask.split(sizes, 1)
    flash = torch._scaled_dot_product_flash_attention_for_cpu  # the one that returns logsumexp
    parts = [flash(q, k, v, attn_mask=m) for k, v, m in zip(keys, values, masks, strict=True)]
    outputs, logsumexps = (torch.stack(each) for each in zip(*parts, strict=True))
    return (outputs * logsumexps.softmax(0)[..., None]).sum(0).to(q.dtype)


def visible_slots(span: Span) -> torch.Tensor:
    """For a span with views: [its tokens, its slots], true where the token attends."""
    assert span.views
    size = -(-span.end // 8)
    rows = [((view.extra + 1 << view.prefix) - 1).to_bytes(size, "little") for view in span.views]
    bits = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), size)
    return torch.from_numpy(np.unpackbits(bits, 1, span.end, "little").view(bool))


def slot_runs(blocks: Sequence[int], length: int, block_size: int) -> list[tuple[int, int]]:
    """The first `length` positions as (start, end) ranges of consecutive slots."""
    used = -(-length // block_size)
    starts = [i for i in range(used) if i == 0 or blocks[i] != blocks[i - 1] + 1]
    ends = [i * block_size for i in starts[1:]] + [length]
    return [
        (blocks[i] * block_size, (blocks[i] - i) * block_size + end)
        for i, end in zip(starts, ends, strict=True)
    ]
