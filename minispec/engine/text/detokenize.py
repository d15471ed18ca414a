"""Turns a growing output into text, and finds its stop strings, at a constant cost per token."""

import bisect
import codecs
from collections.abc import Sequence

from minispec.api.params import THOUGHT_TAGS, SamplingParams
from minispec.engine.text.tokenizer import Tokenizer

OPEN, CLOSE = THOUGHT_TAGS


class Characters:
    """Assembles bytes into characters, and replaces invalid ones just as `tokenizers` does.

    A byte-level tokenizer replaces only the invalid bytes. SentencePiece's byte fallback replaces
    every byte of a run if any is invalid, so a run's characters are provisional until it ends.
    """

    def __init__(self) -> None:
        self.unread: list[str] = []
        self.provisional = 0  # of `unread`, from its end
        self._partial = b""  # the start of a character
        self._run_bytes = 0
        self._run_is_invalid = False

    def add(self, data: bytes) -> None:
        if self._run_bytes:
            self.settle()
        self._decode(data, "replace")

    def add_to_run(self, byte: bytes) -> None:
        self._run_bytes += 1
        if self._run_is_invalid:
            self.unread.append("\ufffd")
            return
        try:
            self.provisional += self._decode(byte, "strict")
        except UnicodeDecodeError:
            self._replace_run()

    def settle(self) -> None:
        """End the run and the character that are under way."""
        if self._partial and self._run_bytes:
            self._replace_run()
        self.unread += self._partial.decode(errors="replace")
        self._partial, self._run_is_invalid = b"", False
        self._run_bytes = self.provisional = 0

    def _decode(self, data: bytes, errors: str) -> int:
        data = self._partial + data
        text, used = codecs.utf_8_decode(data, errors, False)
        self._partial = data[used:]
        self.unread += text
        return len(text)

    def _replace_run(self) -> None:
        self.unread[len(self.unread) - self.provisional :] = "\ufffd" * self._run_bytes
        self._partial, self._run_is_invalid, self.provisional = b"", True, 0


class Hidden(str):
    """A character of a skipped special token. Stop strings see it, and the text leaves it out."""


class Thought:
    """Follows an output up to its answer, which starts after `</think>` and any blank lines."""

    def __init__(self, state: str) -> None:
        self.state = state  # "optional", then "open", then "closed"
        self._tail = ""

    def expects(self, tag: str) -> bool:
        return (tag == OPEN and self.state != "closed") or (tag == CLOSE and self.state == "open")

    def find_answer(self, characters: list[str], first_new: int) -> int | None:
        """Where it starts. While the thought is optional, `characters` is the whole output."""
        for index in range(first_new, len(characters)):
            if self.state == "optional":
                self._tail = (self._tail + characters[index]).lstrip()
                if not OPEN.startswith(self._tail):
                    return 0
                if self._tail == OPEN:
                    self.state = "open"
            elif self.state == "open":
                self._tail = (self._tail + characters[index])[-len(CLOSE) :]
                if self._tail == CLOSE:
                    self.state = "closed"
            elif characters[index] != "\n":
                return index
        return None


class Detokenizer:
    """Its pieces add up to what decoding the prompt and the output together adds to the prompt."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams) -> None:
        self.stop_string: str | None = None  # set once one is found
        self._tokenizer = tokenizer
        self._params = params
        self._stops = sorted(params.stop or ())
        self._undecided = 0  # how many of the last characters could grow into a stop string
        self._characters = Characters()
        self._thought = Thought(params.thought) if params.thought else None  # until the answer
        # Each of n choices asks this, and a prompt may hold 100,000 special tokens and no other.
        self._opens_text = (
            tokenizer.hf is not None
            and all(map(self._is_skipped, prompt[-2:]))
            and all(map(self._is_skipped, set(prompt)))
        )

    def add(self, token: int, may_stop: bool = True) -> str:
        """The text that this token makes safe to show."""
        characters = self._characters
        searched = len(characters.unread)
        self._append(token)
        settled = len(characters.unread) - characters.provisional
        if self._thought:
            answer = self._thought.find_answer(characters.unread, searched)
            if answer is None:
                return "" if self._thought.state == "optional" else self._release(settled)
            self._thought, searched = None, answer
        if not self._stops:
            return self._release(settled)
        return self._release_up_to_stop(searched, settled, may_stop)

    def flush(self) -> str:
        """What was still held back when the output ended."""
        self._characters.settle()
        text, held = "", len(self._characters.unread)
        if self._thought and self._thought.state == "optional":  # it was the answer after all
            text = self._release_up_to_stop(0, held, may_stop=True)
        self._undecided = 0
        return text + self._release(len(self._characters.unread))

    def _release_up_to_stop(self, searched: int, settled: int, may_stop: bool) -> str:
        # A stop string that ends in the new characters, or is still to end, starts in this tail.
        offset = searched - self._undecided
        tail = "".join(self._characters.unread[offset:])
        found = _first_stop(tail, searched - offset, self._stops) if may_stop else None
        if found is None:
            start = _partial_match(tail, self._stops)
            self._undecided = len(tail) - start
            return self._release(min(settled, offset + start))
        start, self.stop_string = found
        text = self._release(offset + start)
        self._characters, self._undecided = Characters(), 0  # what follows it is never shown
        return text + self.stop_string if self._params.include_stop_str_in_output else text

    def _is_skipped(self, token: int) -> bool:
        spelling = self._tokenizer.spell(token)
        if not (spelling.special and self._params.skip_special_tokens):
            return not spelling.data
        name = self._tokenizer.token_text(token).strip()
        is_tag = self._thought and self._thought.expects(name)
        return not (is_tag or name in (self._params.kept_special_tokens or ()))

    def _append(self, token: int) -> None:
        spelling, characters = self._tokenizer.spell(token), self._characters
        if self._is_skipped(token):
            name = self._tokenizer.token_text(token)
            if name and any(name.strip() in stop for stop in self._stops):
                characters.settle()
                characters.unread += map(Hidden, name)
            return
        data = spelling.opening if self._opens_text else spelling.data
        self._opens_text = False
        if spelling.fallback:
            characters.add_to_run(data)
        else:
            characters.add(data)

    def _release(self, count: int) -> str:
        unread = self._characters.unread
        released = unread[:count]
        del unread[:count]
        if self._stops:
            released = [character for character in released if type(character) is not Hidden]
        return "".join(released)


def _first_stop(text: str, searched: int, stops: Sequence[str]) -> tuple[int, str] | None:
    """The start of the stop string that ends first after `searched` characters, and that string."""
    found = []
    for stop in stops:
        start = text.find(stop, max(0, searched - len(stop) + 1))
        if start >= 0:
            found.append((start + len(stop), start, stop))
    return min(found)[1:] if found else None


def _partial_match(text: str, sorted_stops: Sequence[str]) -> int:
    """Where the longest end of `text` that could grow into a stop string begins.

    What lies before that is never searched again, so a character is ruled out only once.
    """
    for start in range(len(text)):
        end = text[start:]
        index = bisect.bisect_right(sorted_stops, end)  # its continuations sort right after it
        if index < len(sorted_stops) and sorted_stops[index].startswith(end):
            return start
    return len(text)
