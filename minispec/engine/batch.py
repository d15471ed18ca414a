"""What one forward pass computes, as plain data."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Path(NamedTuple):
    """What a token in a tree attends to: a prefix, and then these slots, the last its own."""

    prefix: int
    slots: list[int]


@dataclass(slots=True)
class Span:
    """Consecutive slots of one sequence. Without `paths`, each attends to all before it."""

    start: int
    end: int
    blocks: list[int]
    paths: list[Path] | None = None

    def positions(self) -> Iterable[int]:
        if self.paths:
            return (prefix + len(slots) - 1 for prefix, slots in self.paths)
        return range(self.start, self.end)


@dataclass
class Batch:
    """A flat, ragged batch: the spans' tokens follow one another, with no padding."""

    tokens: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    logit_rows: list[int] = field(default_factory=list)  # the rows that are sampled or scored

    def add(
        self,
        tokens: list[int],
        start: int,
        blocks: list[int],
        num_logits: int,
        paths: list[Path] | None = None,
    ) -> None:
        self.tokens += tokens
        self.spans.append(Span(start, start + len(tokens), blocks, paths))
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
