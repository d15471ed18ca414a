"""Attention over the paged KV cache with PyTorch alone, one sequence at a time."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from minispec.engine.batch import Batch, Move, Span
from minispec.engine.device.transfer import upload
from minispec.engine.model.attention import CacheShape, Inputs
from minispec.engine.model.linear import Kernels
from minispec.engine.model.quantized import FP8, FP8_MAX
from minispec.engine.model.rotary import HeadNorm, rotate
from minispec.kvcache import storage

FEW_ROWS = 32
FEW_RUNS, ELEMENTS_PER_RUN = 3, 2**15  # more and shorter runs are quicker to copy together
# Not cuDNN's, which Hopper prefers: it builds a plan for each new length of context.
GPU_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Reader = Callable[[int, torch.Tensor], torch.Tensor]  # (layer, a span's queries) -> its output


class SdpaAttention:
    """The CPU's back end, and the fallback on any device."""

    def __init__(self, shape: CacheShape, num_blocks: int, block_size: int, kernels: Kernels):
        self.shape = shape
        self.block_size = block_size
        self.device, self.dtype = kernels.device, kernels.dtype
        self._hidden = torch.finfo(self.dtype).min / 2  # finite, so an unseen run yields no NaN
        size = (shape.num_layers, 2 * shape.num_kv_heads, num_blocks * block_size, shape.head_dim)
        self.cache = storage.allocate(size, kernels.kv_dtype, kernels.device)
        self.layers = self.cache.unbind()  # each [2 * kv_heads, slots, dim]: keys, then values
        self._scales = None  # of an FP8 cache, [layers, 2 * kv_heads, 1, 1]
        if shape.scales is not None:
            self._scales = shape.scales.repeat_interleave(shape.num_kv_heads, 1)[..., None, None]

    def move(self, moves: Sequence[Move]) -> None:
        storage.copy_slots(self.cache, *upload([np.array(moves)], self.device))

    def store(self, slots: torch.Tensor, kv: torch.Tensor) -> None:
        torch.unflatten(self.cache, 1, (2, -1)).index_copy_(3, slots, kv.permute(2, 1, 3, 0, 4))

    def prepare(self, batch: Batch) -> Inputs:
        rows = np.array([batch.tokens, batch.positions(), batch.slots(self.block_size)])
        tokens, positions, slots = upload([rows], self.device)[0]
        in_place = self.cache.is_cpu and self._scales is None
        make_reader = self._cpu_reader if in_place else self._gpu_reader
        # Each of these has an entry for the full layers, and then one for any sliding layers.
        masked = [[(span, self._mask(span)) for span in batch.spans]]
        if sliding := self.shape.sliding:
            masked.append([self._within_windows(*pair) for pair in masked[0]])
        readers = [[make_reader(*pair) for pair in pairs] for pairs in masked]
        sizes = [span.end - span.start for span in batch.spans]
        heads, kv_heads = self.shape.num_heads, self.shape.num_kv_heads
        # The CPU's readers only add the mask, which hides no NaN. Checking their output costs less
        # than preventing that.
        may_leak = in_place and any(mask is not None for _, mask in masked[-1])

        def read_spans(readers: list[Reader], layer: int, q: torch.Tensor) -> torch.Tensor:
            if len(readers) == 1:
                return readers[0](layer, q)
            parts = zip(readers, q.split(sizes), strict=True)
            return torch.cat([read(layer, part) for read, part in parts])

        def attend(
            layer: int, qkv: torch.Tensor, norm: HeadNorm | None, rotation: torch.Tensor
        ) -> torch.Tensor:
            rotate(qkv.narrow(1, 0, heads + kv_heads), norm, rotation)
            q, kv = qkv.split_with_sizes([heads, 2 * kv_heads], 1)
            self.layers[layer].index_copy_(1, slots, self._encode(layer, kv.transpose(0, 1)))
            kind = layer in sliding
            out = read_spans(readers[kind], layer, q)
            if may_leak and not out.equal(out):  # the quickest test for a NaN
                return read_spans([self._gpu_reader(*pair) for pair in masked[kind]], layer, q)
            return out

        return Inputs(tokens, positions, attend)

    def _encode(self, layer: int, kv: torch.Tensor) -> torch.Tensor:
        if self._scales is None:
            return kv
        scaled = (kv / self._scales[layer]).clamp_(-FP8_MAX, FP8_MAX)
        return scaled.masked_fill_(kv.isinf(), torch.nan).to(FP8).view(torch.uint8)

    def _decode(self, layer: int, kv: torch.Tensor) -> torch.Tensor:
        if self._scales is None:
            return kv
        return kv.view(FP8).float().mul_(self._scales[layer]).to(self.dtype)

    def _mask(self, span: Span) -> torch.Tensor | None:
        """To add to the scores, [the span's tokens, its slots]."""
        count = span.end - span.start
        if span.views:
            [visible] = upload([visible_slots(span)], self.device)
            return torch.where(visible, 0, self._hidden).to(self.dtype)
        if count > 1:
            mask = self.cache.new_full((count, span.end), self._hidden, dtype=self.dtype)
            return mask.triu_(span.start + 1)
        return None

    def _within_windows(
        self, span: Span, mask: torch.Tensor | None
    ) -> tuple[Span, torch.Tensor | None]:
        """The span without the blocks that lie before all its windows, and the mask for that."""
        if not span.windows:
            return span, mask
        floors, ceilings = np.array(span.windows).T[..., None]
        blocks = min(int(floors.min()), span.start) // self.block_size
        first = blocks * self.block_size
        slots = np.arange(first, span.end)
        [within] = upload([(floors <= slots) & (slots < ceilings)], self.device)
        mask = torch.where(within, 0 if mask is None else mask[:, first:], self._hidden)
        return Span(span.start - first, span.end - first, span.blocks[blocks:]), mask.to(self.dtype)

    def _gpu_reader(self, span: Span, mask: torch.Tensor | None) -> Reader:
        """Copies the sequence's blocks together, as a GPU's pool does not keep them in runs.

        KV that is not finite is zeroed in the copy, and only the tokens that see it yield NaN.
        """
        kv_heads = self.shape.num_kv_heads
        used = np.array(span.blocks[: -(-span.end // self.block_size)])
        [blocks] = upload([used], self.device)
        visible = True if mask is None else mask == 0

        def read(layer: int, q: torch.Tensor) -> torch.Tensor:
            by_block = torch.unflatten(self.layers[layer], 1, (-1, self.block_size))
            kv = self._decode(layer, by_block[:, blocks].flatten(1, 2))[:, None, : span.end]
            sees_damage = (~kv.isfinite().all((0, 1, 3))[None] & visible).any(1, keepdim=True)
            kv.nan_to_num_(0, 0, 0)
            # The fused kernel that takes a mask takes no grouped heads, so KV heads pass as its
            # batch: [kv_heads, group, tokens, dim].
            kv = kv.expand(-1, self.shape.group, -1, -1)
            # With heads of stride 0, that kernel gives a block's lone query the wrong mask row.
            k, v = (kv if mask is None else kv.contiguous()).chunk(2)
            q = torch.unflatten(q, 1, (kv_heads, -1)).permute(1, 2, 0, 3)
            with sdpa_kernel(GPU_KERNELS):
                out = F.scaled_dot_product_attention(q, k, v, mask)
            return out.permute(2, 0, 1, 3).flatten(1).masked_fill(sees_damage, torch.nan)

        return read

    def _cpu_reader(self, span: Span, mask: torch.Tensor | None) -> Reader:
        """Reads neighbouring blocks where they lie."""
        count, shape = span.end - span.start, self.shape
        runs = slot_runs(span.blocks, span.end, self.block_size)
        elements = span.end * shape.num_kv_heads * shape.head_dim
        few_runs = len(runs) <= FEW_RUNS + elements // ELEMENTS_PER_RUN
        if count <= FEW_ROWS and few_runs and self.cache.dtype == torch.float32:
            return self._run_by_run_reader(count, runs, mask)
        parts = [self.cache[:, None, :, start:end] for start, end in runs]

        def read(layer: int, q: torch.Tensor) -> torch.Tensor:
            kv = parts[0][layer] if len(parts) == 1 else torch.cat([p[layer] for p in parts], 2)
            k, v = kv.chunk(2, 1)
            q = q[None].transpose(1, 2)
            out = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
            return out.transpose(1, 2).reshape(count, -1)

        return read

    def _run_by_run_reader(
        self, count: int, runs: list[tuple[int, int]], mask: torch.Tensor | None
    ) -> Reader:
        """For a few tokens, plain products beat the fused kernel, and need no copy of the KV.

        The heads that share a KV head pass as its rows, and so read it once.
        """
        kv_heads, dim = self.shape.num_kv_heads, self.shape.head_dim
        sizes, scale = [end - start for start, end in runs], dim**-0.5
        mask = torch.zeros(sum(sizes)) if mask is None else mask.repeat(self.shape.group, 1)
        masks = mask.split(sizes, -1)
        keys = [self.cache[:, :kv_heads, start:end].mT.unbind() for start, end in runs]
        values = [self.cache[:, kv_heads:, start:end].unbind() for start, end in runs]

        def read(layer: int, q: torch.Tensor) -> torch.Tensor:
            q = (q if count == 1 else q.transpose(0, 1)).reshape(kv_heads, -1, dim)
            by_run = zip(masks, keys, strict=True)
            scores = [torch.baddbmm(mask, q, k[layer], alpha=scale) for mask, k in by_run]
            if len(runs) == 1:
                out = torch.bmm(scores[0].softmax(2), values[0][layer])
            else:
                weights = torch.cat(scores, 2).softmax(2).split_with_sizes(sizes, 2)
                out = torch.bmm(weights[0], values[0][layer])
                for share, v in zip(weights[1:], values[1:], strict=True):
                    out.baddbmm_(share, v[layer])
            return (out if count == 1 else out.view(-1, count, dim).transpose(0, 1)).reshape(
                count, -1
            )

        return read


def visible_slots(span: Span) -> np.ndarray:
    """For a span with views: [its tokens, its slots], true where the token attends."""
    assert span.views
    size = -(-span.end // 8)
    rows = [((view.extra + 1 << view.prefix) - 1).to_bytes(size, "little") for view in span.views]
    bits = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), size)
    return np.unpackbits(bits, 1, span.end, "little").view(bool)


def slot_runs(blocks: Sequence[int], length: int, block_size: int) -> list[tuple[int, int]]:
    """The first `length` positions as (start, end) ranges of consecutive slots."""
    used = -(-length // block_size)
    starts = [i for i in range(used) if i == 0 or blocks[i] != blocks[i - 1] + 1]
    ends = [i * block_size for i in starts[1:]] + [length]
    return [
        (blocks[i] * block_size, (blocks[i] - i) * block_size + end)
        for i, end in zip(starts, ends, strict=True)
    ]
