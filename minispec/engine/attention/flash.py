"""The Triton back end, with flash-attn 2 for the steps that mostly read prompts."""

from collections.abc import Callable

import numpy as np
import torch

from minispec.engine.attention import layout
from minispec.engine.attention.paged import TritonAttention
from minispec.engine.batch import Batch
from minispec.engine.device.transfer import upload
from minispec.engine.model.attention import CacheShape, Inputs
from minispec.engine.model.linear import Kernels
from minispec.engine.model.rotary import HeadNorm

LEAST_MEAN_SPAN = 128  # tokens: it computes about this many rows for a span, however short


class FlashAttention(TritonAttention):
    """flash-attn takes no masks, and neither packs heads nor splits contexts when it verifies."""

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

    def prepare(self, batch: Batch) -> Inputs:
        spans, block_size = batch.spans, self.planner.block_size
        masked = any(span.views or span.windows for span in spans)
        if masked or len(batch.tokens) < LEAST_MEAN_SPAN * len(spans):
            return super().prepare(batch)
        sizes, ends = [span.end - span.start for span in spans], [span.end for span in spans]
        blocks = np.zeros((len(spans), max(len(span.blocks) for span in spans)), np.int32)
        for row, span in zip(blocks, spans, strict=True):
            row[: len(span.blocks)] = span.blocks
        sums = np.cumsum([[0, *sizes], [0, *ends]], 1, np.int32)
        arrays = [self.planner.lay_out(batch).tokens, sums, blocks]
        tokens, bounds, table = upload(arrays, self.device)

        def attend(
            layer: int, qkv: torch.Tensor, norm: HeadNorm | None, rotation: torch.Tensor
        ) -> torch.Tensor:
            return self._varlen(
                self.rotate_and_store(layer, qkv, norm, rotation, tokens),
                *torch.unflatten(self.cache[layer], 1, (-1, block_size)),
                cu_seqlens_q=bounds[0],
                cu_seqlens_k=bounds[1],
                max_seqlen_q=max(sizes),
                max_seqlen_k=max(ends),
                causal=True,  # aligned bottom-right, as a span is the end of its sequence
                block_table=table,
            ).flatten(1)

        return Inputs(tokens[:, layout.TOKEN], tokens[:, layout.POSITION], attend)
