"""Attention back ends that take a whole batch in a few kernels, as a GPU needs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F

from minispec.engine.batch import Batch, Span
from minispec.engine.device.attention import Attend, CacheShape, visible_slots
from minispec.engine.model.linear import Kernels
from minispec.kvcache import storage

FLASH_BLOCK = 256  # flash-attn's paged cache takes multiples of this
GATHER_ELEMENTS = 2**28  # the most that one call of `GatherAttention` copies, or masks


class BatchedAttention(ABC):
    """`describe` does all the host's work, and `bind` none, so that a graph can replay `bind`."""

    def __init__(self, shape: CacheShape, num_blocks: int, block_size: int, kernels: Kernels):
        self.shape = shape
        self.block_size = block_size
        self.device = kernels.device
        self.spare_block = num_blocks  # outside the pool: padding reads and writes here
        size = (shape.num_layers, 2, num_blocks + 1, block_size, shape.num_kv_heads, shape.head_dim)
        self.cache = storage.allocate(size, kernels.dtype, kernels.device)

    def prepare(self, batch: Batch) -> Attend:
        if batch.spans[0].views:
            return self._prepare_trees(batch)
        tensors = [tensor.to(self.device) for tensor in self.describe(batch)]
        return self.bind(tensors, max(span.end - span.start for span in batch.spans))

    @abstractmethod
    def describe(self, batch: Batch) -> list[torch.Tensor]:
        """Host tensors, whose shapes depend only on the spans' sizes and numbers of blocks."""

    @abstractmethod
    def bind(self, tensors: Sequence[torch.Tensor], longest_span: int) -> Attend:
        """Attention that reads the described batch from these device tensors."""

    def _prepare_trees(self, batch: Batch) -> Attend:
        """Trees need masks, which the paged kernels do not take. So each tree is gathered."""
        slots = torch.tensor(batch.slots(self.block_size)).to(self.device)
        table = self._table(batch.spans).to(self.device)
        masks = [visible_slots(span).to(self.device) for span in batch.spans]

        def attend(layer: int, q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
            self._store(layer, slots, kv)
            found = []
            for own, blocks, mask in zip(
                q.split([len(m) for m in masks]), table, masks, strict=True
            ):
                k, v = (
                    self.cache[layer][:, blocks].flatten(1, 2)[:, : mask.shape[1]].transpose(1, 2)
                )
                found.append(
                    F.scaled_dot_product_attention(own.transpose(0, 1), k, v, mask, enable_gqa=True)
                )
            return torch.cat(found, 1).transpose(0, 1).flatten(1)

        return attend

    def _store(self, layer: int, slots: torch.Tensor, kv: torch.Tensor) -> None:
        by_slot = self.cache[layer].flatten(1, 2)  # [2, slots, kv_heads, dim]
        by_slot.index_copy_(1, slots, torch.unflatten(kv, 1, (2, -1)).transpose(0, 1))

    def _table(self, spans: Sequence[Span]) -> torch.Tensor:
        width = max(len(span.blocks) for span in spans)
        rows = [
            list(span.blocks) + [self.spare_block] * (width - len(span.blocks)) for span in spans
        ]
        return torch.tensor(rows, dtype=torch.int32)


class FlashAttention(BatchedAttention):
    """flash-attn 2 reads the paged cache in place. Its causal mask is aligned bottom-right."""

    def __init__(
        self,
        shape: CacheShape,
        num_blocks: int,
        block_size: int,
        kernels: Kernels,
        varlen: Callable[..., torch.Tensor],  # flash_attn_varlen_func
    ) -> None:
        super().__init__(shape, num_blocks, block_size, kernels)
        self._varlen = varlen

    def describe(self, batch: Batch) -> list[torch.Tensor]:
        queries = [0, *accumulate(span.end - span.start for span in batch.spans)]
        keys = [0, *accumulate(span.end for span in batch.spans)]
        bounds = torch.tensor([queries, keys], dtype=torch.int32)
        return [torch.tensor(batch.slots(self.block_size)), bounds, self._table(batch.spans)]

    def bind(self, tensors: Sequence[torch.Tensor], longest_span: int) -> Attend:
        slots, bounds, table = tensors

        def attend(layer: int, q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
            self._store(layer, slots, kv)
            return self._varlen(
                q,
                *self.cache[layer],
                cu_seqlens_q=bounds[0],
                cu_seqlens_k=bounds[1],
                max_seqlen_q=longest_span,
                max_seqlen_k=table.shape[1] * self.block_size,
                causal=True,
                block_table=table,
            ).flatten(1)

        return attend


class GatherAttention(BatchedAttention):
    """PyTorch alone: spans of one size are stacked, and their blocks copied side by side."""

    def describe(self, batch: Batch) -> list[torch.Tensor]:
        shape, row = self.shape, 0
        by_size: dict[int, list[tuple[int, Span]]] = defaultdict(list)
        for span in batch.spans:
            by_size[span.end - span.start].append((row, span))
            row += span.end - span.start
        tensors = [torch.tensor(batch.slots(self.block_size))]
        for size, members in by_size.items():
            context = max(len(span.blocks) for _, span in members) * self.block_size
            rows_per_call = max(
                1, GATHER_ELEMENTS // (context * shape.num_heads // shape.num_kv_heads)
            )
            copies = GATHER_ELEMENTS // (context * 2 * shape.num_kv_heads * shape.head_dim)
            spans_per_call = max(1, min(copies, rows_per_call // size))
            for first in range(0, len(members), spans_per_call):
                group = members[first : first + spans_per_call]
                table = self._table([span for _, span in group])
                starts = torch.tensor(
                    [[row for row, _ in group], [span.start for _, span in group]]
                )
                for offsets in torch.arange(size).split(rows_per_call):
                    tensors += [starts[..., None] + offsets, table]  # rows and positions; blocks
        return tensors

    def bind(self, tensors: Sequence[torch.Tensor], longest_span: int) -> Attend:
        slots, kv_heads = tensors[0], self.shape.num_kv_heads
        group = self.shape.num_heads // kv_heads

        def attend(layer: int, q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
            self._store(layer, slots, kv)
            out = q.new_empty(q.shape)
            for (rows, positions), table in zip(tensors[1::2], tensors[2::2], strict=True):
                # Heads that share a KV head pass as its rows: the fused kernel that takes a mask
                # takes no grouped heads.
                k, v = self.cache[layer][:, table].flatten(2, 3).transpose(2, 3)
                stacked = (
                    torch.unflatten(q[rows], 2, (kv_heads, group)).transpose(1, 2).flatten(2, 3)
                )
                last = positions[:, None, :, None].expand(-1, 1, -1, group).flatten(2)[..., None]
                visible = torch.arange(k.shape[2], device=q.device) <= last
                found = F.scaled_dot_product_attention(stacked, k, v, visible)
                out[rows] = torch.unflatten(found, 2, (-1, group)).transpose(1, 2).flatten(2, 3)
            return out.flatten(1)

        return attend
