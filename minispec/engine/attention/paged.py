"""The GPU's attention back end: it launches the Triton kernels over the paged cache."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from minispec.engine.attention import layout, triton_kernels
from minispec.engine.attention.tiling import choose_tiling, make_planner, power_of_two
from minispec.engine.batch import Batch, Move
from minispec.engine.device.hardware import describe_gpu
from minispec.engine.device.transfer import upload
from minispec.engine.model.attention import CacheShape, Inputs
from minispec.engine.model.linear import Kernels
from minispec.engine.model.rotary import HeadNorm
from minispec.engine.model.triton_parts import fp8_dtype
from minispec.kvcache import storage

STORE_ROWS = 8  # heads that one program of `rotate_and_store` takes
MERGE_PROGRAMS = 32  # for each head


class TritonAttention:
    """An `Attention` that is `Replayable`."""

    def __init__(self, shape: CacheShape, num_blocks: int, block_size: int, kernels: Kernels):
        self.shape = shape
        self.device = kernels.device
        gpu = describe_gpu(self.device)
        self.tiling = choose_tiling(shape, kernels.dtype, gpu)
        self.planner = make_planner(shape, self.tiling, gpu, block_size)
        size = (shape.num_layers, 2, num_blocks * block_size, shape.num_kv_heads, shape.head_dim)
        self.cache = storage.allocate(size, kernels.kv_dtype, self.device)
        scales: list[torch.Tensor | None] = [None] * shape.num_layers
        if shape.scales is not None:  # rows that are aligned differently would each be compiled for
            scales = [own.clone() for own in shape.scales]
        cache = self.cache.view(fp8_dtype(gpu)) if kernels.fp8_cache else self.cache
        self.layers = [(*kv, own) for kv, own in zip(cache, scales, strict=True)]
        rows = (self.planner.max_split_pieces * self.planner.tile_tokens, shape.num_heads)
        self._partials = torch.empty((*rows, shape.head_dim), device=self.device)
        self._log_sums = torch.empty(rows, device=self.device)
        width = max(16, power_of_two(shape.head_dim))  # the least that `tl.dot` takes
        self._sizes = {"HEADS": shape.num_heads, "DIM": shape.head_dim, "WIDTH": width}

    def move(self, moves: Sequence[Move]) -> None:
        storage.copy_slots(self.cache, *upload([np.array(moves)], self.device))

    def store(self, slots: torch.Tensor, kv: torch.Tensor) -> None:
        self.cache.index_copy_(2, slots, kv.permute(2, 1, 0, 3, 4))

    def prepare(self, batch: Batch) -> Inputs:
        return self.bind(*upload(self.planner.lay_out(batch), self.device))

    def bind(
        self, tokens: torch.Tensor, masks: torch.Tensor, pieces: torch.Tensor, table: torch.Tensor
    ) -> Inputs:
        def attend(
            layer: int, qkv: torch.Tensor, norm: HeadNorm | None, rotation: torch.Tensor
        ) -> torch.Tensor:
            queries = self.rotate_and_store(layer, qkv, norm, rotation, tokens)
            if not queries.is_meta:  # which has shapes, and nothing to compute
                self._attend(layer, queries, tokens, masks, pieces, table)
            return queries.flatten(1)

        return Inputs(tokens[:, layout.TOKEN], tokens[:, layout.POSITION], attend)

    def rotate_and_store(
        self,
        layer: int,
        qkv: torch.Tensor,
        norm: HeadNorm | None,
        rotation: torch.Tensor,
        tokens: torch.Tensor,
    ) -> torch.Tensor:
        """Returns the rotated queries, [tokens, heads, dim]."""
        count, qkv_heads, dim = qkv.shape
        queries = qkv.new_empty(count, self.shape.num_heads, dim)
        if not queries.is_meta:
            triton_kernels.rotate_and_store[(-(-count * qkv_heads // STORE_ROWS),)](
                qkv,
                norm.weight if norm else None,
                torch.view_as_real(rotation),
                tokens,
                queries,
                *self.layers[layer],
                count,
                norm.eps if norm else 0.0,
                KV_HEADS=self.shape.num_kv_heads,
                ROWS=STORE_ROWS,
                **self._sizes,
            )
        return queries

    def _attend(
        self,
        layer: int,
        queries: torch.Tensor,
        tokens: torch.Tensor,
        masks: torch.Tensor,
        pieces: torch.Tensor,
        table: torch.Tensor,
    ) -> None:
        """Replaces the queries by the results. Padding keeps its queries, and so stays finite."""
        shape, tiling, count = self.shape, self.tiling, len(queries)
        triton_kernels.attend[(len(pieces) * shape.num_kv_heads,)](
            queries,
            *self.layers[layer],
            tokens,
            masks,
            pieces,
            table,
            self._partials,
            self._log_sums,
            math.log2(math.e) / math.sqrt(shape.head_dim),
            KV_HEADS=shape.num_kv_heads,
            BLOCK_SIZE=self.planner.block_size,
            ROWS=tiling.rows,
            SLOTS=tiling.slots,
            SLIDING=layer in shape.sliding,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **self._sizes,
        )
        triton_kernels.merge[(shape.num_heads, min(count, MERGE_PROGRAMS))](
            queries,
            tokens,
            self._partials,
            self._log_sums,
            count,
            TILE_TOKENS=self.planner.tile_tokens,
            **self._sizes,
        )
