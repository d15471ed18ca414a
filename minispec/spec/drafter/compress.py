"""Context compression: the drafter reads the two ends of a long context and skips its middle."""

from typing import NamedTuple

MIN_KEPT = 256  # a context this short is left alone, and none is cut below it to save time
AUTO_RATIO = 0.1


class Window(NamedTuple):
    """The first `head` tokens, then a gap of `skipped`. What follows the gap is renumbered."""

    head: int = 0
    skipped: int = 0

    def apply(self, tokens: list[int]) -> list[int]:
        return tokens[: self.head] + tokens[self.head + self.skipped :]


def choose_window(length: int, keep_ratio: float, limit: int) -> Window:
    """Keep `keep_ratio` of the context, but no more than `limit` tokens, half from each end."""
    kept = min(length, limit, max(MIN_KEPT, int(length * keep_ratio)))
    return Window(kept // 2, length - kept) if kept < length else Window()
