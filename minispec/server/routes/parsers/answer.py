"""Turns the text of one choice into the parts that every chat format is written from."""

from collections.abc import Iterator, Sequence

from minispec.server.routes.parsers.calls import CallSplitter, Part
from minispec.server.routes.parsers.reasoning import ReasoningSplitter

TOKENS_AT_ONCE = 1024


class AnswerReader:
    def __init__(
        self,
        thoughts: ReasoningSplitter | None = None,
        calls: CallSplitter | None = None,
        shows_reasoning: bool = True,
    ) -> None:
        self.thoughts = thoughts
        self.calls = calls
        self.reasoning_tokens = 0  # between the tags
        self._shows_reasoning = shows_reasoning

    def read(self, pieces: Sequence[str], new: range, last: bool) -> Iterator[list[Part]]:
        """The parts of these tokens' text, in batches that are each quick to make."""
        for start in range(new.start, max(new.stop, new.start + 1), TOKENS_AT_ONCE):
            stop = min(start + TOKENS_AT_ONCE, new.stop)
            yield self._sort(pieces[start:stop], last and stop == new.stop)

    def _sort(self, pieces: Sequence[str], last: bool) -> list[Part]:
        reasoning, text = "", "".join(pieces)
        if thoughts := self.thoughts:
            split = []
            for piece in pieces:
                was_thinking = thoughts.thinking
                split.append(thoughts.feed(piece, last=False))
                self.reasoning_tokens += was_thinking and thoughts.thinking
            reasoning, text = map("".join, zip(*split, thoughts.feed("", last), strict=True))
        parts = [Part("reasoning", reasoning)] if self._shows_reasoning else []
        parts += self.calls.feed(text, last) if self.calls else [Part("text", text)]
        return [part for part in parts if part.text]
