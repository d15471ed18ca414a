"""What the model and the runner ask of an attention back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

import torch

from minispec.engine.batch import Batch, Move
from minispec.engine.model.architecture import Architecture
from minispec.engine.model.rotary import HeadNorm

# Norms and rotates a step's queries and keys, stores the KV in one layer's cache, and attends:
# (layer, qkv [tokens, heads + 2 * kv_heads, dim], norm, rotation) -> [tokens, heads * dim]
Attend = Callable[[int, torch.Tensor, HeadNorm | None, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class CacheShape:
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    # For an FP8 cache, [layers, 2]: it holds each layer's keys and values divided by these.
    scales: torch.Tensor | None = field(default=None, compare=False)
    sliding: tuple[int, ...] = ()  # the layers that obey `Span.windows`

    @classmethod
    def of(cls, arch: Architecture, ranks: int = 1) -> Self:
        """One rank's part."""
        kv_heads = max(1, arch.num_kv_heads // ranks)
        return cls(arch.num_layers, arch.num_heads // ranks, kv_heads, arch.head_dim)

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def elements_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim


class Inputs(NamedTuple):
    """A batch on the device, as the model takes it."""

    tokens: torch.Tensor
    positions: torch.Tensor
    attend: Attend

    def with_fed(self, batch: Batch) -> Self:
        """Fill in the batch's placeholders."""
        if batch.fed is not None:
            self.tokens[: batch.num_fed].copy_(batch.fed)
        return self


class Attention(Protocol):
    """A back end. It owns the cache, and so chooses its layout.

    KV that is not finite spoils the tokens that attend to it, and no others: a draft must not fail
    the tokens before it.
    """

    def move(self, moves: Sequence[Move]) -> None:
        """Copy KV within the cache, in every layer. All are read before any is written."""

    def store(self, slots: torch.Tensor, kv: torch.Tensor) -> None:
        """Write KV that was made without a pass, [tokens, 2, layers, kv_heads, dim]."""

    def prepare(self, batch: Batch) -> Inputs:
        """Work out, once a step, what all layers need."""
