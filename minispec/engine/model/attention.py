"""Attention over the paged KV cache, with PyTorch alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F

from minispec.engine.batch import Batch, Span
from minispec.engine.model.linear import Kernels
from minispec.kvcache import storage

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
        if count > 1:
            mask = self.cache.new_full((count, span.end), -torch.inf).triu_(span.start + 1)

        def read(layer: int, q: torch.Tensor) -> torch.Tensor:
            parts = [self.layers[layer][None, :, start:end] for start, end in runs]
            context = parts[0] if len(parts) == 1 else torch.cat(parts, 2)
            out = F.scaled_dot_product_attention(
                q.transpose(0, 1)[None],
                context[:, :kv_heads],
                context[:, kv_heads:],
                mask,
                enable_gqa=True,
            )
            return out[0].transpose(0, 1).reshape(count, -1)

        return read


def slot_runs(blocks: list[int], length: int, block_size: int) -> list[tuple[int, int]]:
    """The first `length` positions as (start, end) ranges of consecutive slots."""
    used = -(-length // block_size)
    starts = [i for i in range(used) if i == 0 or blocks[i] != blocks[i - 1] + 1]
    ends = [i * block_size for i in starts[1:]] + [length]
    return [
        (blocks[i] * block_size, (blocks[i] - i) * block_size + end)
        for i, end in zip(starts, ends, strict=True)
    ]
