"""What one forward pass computes, as plain data."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Span:
    """Consecutive positions of one sequence. They attend to everything before them."""

    start: int
    end: int
    blocks: list[int]


@dataclass
class Batch:
    """A flat, ragged batch: the spans' tokens follow one another, with no padding."""

    tokens: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    logit_rows: list[int] = field(default_factory=list)  # the rows that are sampled or scored

    def add(self, tokens: list[int], start: int, blocks: list[int], num_logits: int) -> None:
        self.tokens += tokens
        self.spans.append(Span(start, start + len(tokens), blocks))
        self.logit_rows += range(len(self.tokens) - num_logits, len(self.tokens))

    def positions(self) -> list[int]:
        return [position for span in self.spans for position in range(span.start, span.end)]

    def slots(self, block_size: int) -> list[int]:
        """Where in the pool each token's KV goes."""
        return [
            span.blocks[position // block_size] * block_size + position % block_size
            for span in self.spans
            for position in range(span.start, span.end)
        ]
