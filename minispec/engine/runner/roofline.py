"""What a model's passes should cost on a GPU, from its shape and the card's data sheet."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minispec.engine.model.schemes import choose_scheme

if TYPE_CHECKING:
    from minispec.engine.model.architecture import Architecture


class Card(NamedTuple):
    memory_bytes: float
    bytes_per_s: float
    flops_per_s: float  # dense, in 16 bits
    link_bytes_per_s: float  # NVLink, one way

    def reached(self, bandwidth_share: float, arithmetic_share: float) -> "Card":
        """With the rates that an engine gets of the data sheet's."""
        return self._replace(
            bytes_per_s=self.bytes_per_s * bandwidth_share,
            flops_per_s=self.flops_per_s * arithmetic_share,
            link_bytes_per_s=self.link_bytes_per_s * bandwidth_share,
        )


CARDS = {  # the SXM versions
    "a100": Card(80 * 2**30, 2.039e12, 312e12, 300e9),
    "h100": Card(80 * 2**30, 3.35e12, 989e12, 450e9),
    "h200": Card(141 * 2**30, 4.8e12, 989e12, 450e9),
}

# Round figures for a good engine. None is measured, or fitted to a speed-up.
BANDWIDTH_SHARE = 0.8
ARITHMETIC_SHARE = 0.6
MEMORY_SHARE = 0.9
LAYER_S = 50e-6  # about ten kernels that take 5 µs each, however small their work
ALL_REDUCE_S = 10e-6  # likewise
ITEM_BYTES = 2


@dataclass(frozen=True)
class Roofline:
    """One rank's time and memory. A product takes as long as its reading or its arithmetic."""

    arch: "Architecture"
    card: Card  # with the rates that are reached
    ranks: int = 1
    quantization: str | None = None
    kv_cache_dtype: str = "auto"

    def pass_s(self, tokens: int) -> float:
        """Of decoding or verifying, apart from reading the contexts."""
        return self._layers_s(tokens) + self._output_s(tokens)

    def batch_s(self, starts: np.ndarray, ends: np.ndarray, logit_rows: int) -> float:
        """Of a pass that computes these stretches of its sequences, be they prompts or drafts."""
        new = ends - starts
        reading_s = ends * self.context_s(1)
        attention_s = np.maximum(reading_s, self._attention_s(new, starts)).sum()
        output_s = self._output_s(logit_rows) if logit_rows else 0.0
        return self._layers_s(int(new.sum())) + output_s + float(attention_s)

    def context_s(self, tokens: float) -> float:
        """Attention reads a sequence's KV once, however many drafts it verifies."""
        return tokens * self.kv_bytes_per_token / self.card.bytes_per_s

    def prefill_s(self, tokens: int, cached: int = 0) -> float:
        """What a prompt adds to passes that run anyway, and so have read the weights."""
        arch, new = self.arch, tokens - cached
        flops = 2 * new * (self._dense + arch.active_experts * self._expert)
        attention_s = float(self._attention_s(new, cached))
        return flops / self.card.flops_per_s + attention_s + self._sums_s(new)

    @cached_property
    def weight_bytes(self) -> float:
        tables = (1 if self.arch.tied_head else 2) * self._head
        experts = self.arch.num_experts * self._expert
        return self._matrix_bytes * (self._dense + experts) + ITEM_BYTES * tables

    @cached_property
    def kv_bytes_per_token(self) -> int:
        item_bytes = 1 if self.kv_cache_dtype == "fp8" else ITEM_BYTES
        return item_bytes * 2 * self.arch.num_layers * self._kv_heads * self.arch.head_dim

    def _attention_s(self, new: Any, cached: Any) -> Any:
        """Its arithmetic alone. It takes arrays too."""
        arch = self.arch
        pairs = new * (cached + (new + 1) / 2)  # of a query and a key at or before it
        return pairs * (4 * arch.num_layers * self._heads * arch.head_dim / self.card.flops_per_s)

    def _layers_s(self, tokens: int) -> float:
        arch = self.arch
        seconds = arch.num_layers * LAYER_S + self._product_s(self._dense, self._dense, tokens)
        if arch.expert_layers:  # tokens choose their experts evenly and independently
            unused = (1 - arch.active_experts / arch.num_experts) ** tokens
            read = arch.num_experts * (1 - unused) * self._expert
            seconds += self._product_s(read, arch.active_experts * self._expert, tokens)
        if self.ranks > 1:
            seconds += 2 * arch.num_layers * ALL_REDUCE_S + self._sums_s(tokens)
        return seconds

    def _product_s(self, read: float, used: float, tokens: int) -> float:
        """`read` weights come from memory, and each token meets `used` of them."""
        reading_s = self._matrix_bytes * read / self.card.bytes_per_s
        return max(reading_s, 2 * used * tokens / self.card.flops_per_s)

    def _output_s(self, tokens: int) -> float:
        """The output layer is never quantized."""
        card = self.card
        return self._head * max(ITEM_BYTES / card.bytes_per_s, 2 * tokens / card.flops_per_s)

    def _sums_s(self, tokens: int) -> float:
        """The traffic of a layer's two all-reduces, around a ring, for all layers."""
        size = ITEM_BYTES * tokens * self.arch.hidden_size
        sent = 2 * (self.ranks - 1) / self.ranks * size
        return 2 * self.arch.num_layers * sent / self.card.link_bytes_per_s

    @cached_property
    def _matrix_bytes(self) -> float:
        """For each weight. Quantizing saves reading, and no arithmetic."""
        scheme = choose_scheme(self.arch.scheme, self.quantization)
        return scheme.bytes_per_weight if scheme else ITEM_BYTES

    @property
    def _heads(self) -> int:
        return self.arch.num_heads // self.ranks

    @property
    def _kv_heads(self) -> int:
        return max(1, self.arch.num_kv_heads // self.ranks)

    @cached_property
    def _dense(self) -> float:
        """The weights of all layers that every token uses."""
        arch, sparse = self.arch, len(self.arch.expert_layers)
        attention = arch.num_layers * 2 * (self._heads + self._kv_heads) * arch.head_dim
        mlps = (arch.num_layers - sparse) * 3 * arch.mlp_size / self.ranks
        return (attention + mlps + sparse * arch.num_experts) * arch.hidden_size

    @cached_property
    def _expert(self) -> float:
        """The weights of one expert of every layer."""
        arch = self.arch
        return len(arch.expert_layers) * 3 * arch.expert_size * arch.hidden_size / self.ranks

    @cached_property
    def _head(self) -> float:
        return self.arch.vocab_size * self.arch.hidden_size / self.ranks


def pool_tokens(models: Sequence[Roofline], share: float = MEMORY_SHARE) -> float:
    """The tokens whose KV, for each of these models, fits beside their weights on one card."""
    free = share * models[0].card.memory_bytes - sum(model.weight_bytes for model in models)
    return free / sum(model.kv_bytes_per_token for model in models)
