"""What one forward pass computes, as plain data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

if TYPE_CHECKING:
    import torch

WeightShapes = tuple[str, dict[str, tuple[int, ...]]]  # a part of the model, and tensors by name


class View(NamedTuple):
    """Where a token of a tree stands, and which of its sequence's slots it attends to.

    It sees the first `prefix` slots, and slot `prefix + j` for each bit j of `extra`. Its own slot
    is always among these.
    """

    position: int
    prefix: int
    extra: int = 0  # below 2**MAX_TREE_NODES


class Span(Struct, gc=False):
    """Consecutive slots of one sequence. Without `views`, each attends to all before it."""

    start: int
    end: int
    blocks: Sequence[int]
    views: list[View] | None = None  # one for each token; none sees past `end`
    # For each token, the first slot and the end of those that it may see in a sliding layer.
    windows: list[tuple[int, int]] | None = None

    def positions(self) -> Iterable[int]:
        if self.views:
            return (view.position for view in self.views)
        return range(self.start, self.end)


class Move(NamedTuple):
    """Copy one token's KV, in every layer. Both numbers are slots of the pool."""

    source: int
    destination: int


@dataclass
class Batch:
    """A flat, ragged batch: the spans' tokens follow one another, with no padding."""

    tokens: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    logit_rows: list[int] = field(default_factory=list)  # the rows that are sampled or scored
    moves: list[Move] = field(default_factory=list)  # before the pass: all are read, then written
    record_anew: bool = False  # no pass: the ranks record their graphs again, which takes them all
    update: WeightShapes | None = None  # no pass either: the ranks take these new weights
    num_fed: int = 0  # the first tokens are placeholders for `fed`
    fed: "torch.Tensor | None" = None  # on the device of rank 0, which alone has sampled them

    def add(
        self,
        tokens: list[int],
        start: int,
        blocks: Sequence[int],
        num_logits: int,
        views: list[View] | None = None,
    ) -> None:
        self.tokens += tokens
        self.spans.append(Span(start, start + len(tokens), blocks, views))
        self.logit_rows += range(len(self.tokens) - num_logits, len(self.tokens))

    def positions(self) -> list[int]:
        return [position for span in self.spans for position in span.positions()]

    def slots(self, block_size: int) -> list[int]:
        """Where in the pool each token's KV goes."""
        return [
            span.blocks[position // block_size] * block_size + position % block_size
            for span in self.spans
            for position in range(span.start, span.end)
        ]
