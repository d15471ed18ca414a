"""Writes logprobs in the formats of OpenAI's completions and chats, and in vLLM's for a prompt.

Each array is made only as it is sent. A request may ask for millions of entries.
"""

import codecs
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from minispec.api.outputs import Logprob, Logprobs
from minispec.server.http import pieces
from minispec.server.http.backend import TextCodec

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0  # JSON has no infinity
ENTRIES_PER_PIECE = 256


class Spellings:
    """How tokens read."""

    def __init__(self, codec: TextCodec) -> None:
        self._codec = codec

    def raw(self, token: int) -> bytes:
        return self._codec.token_bytes(token)

    def name(self, token: int) -> str:
        """A token's text or, as OpenAI writes a part of a character, its bytes."""
        raw = self.raw(token)
        try:
            return raw.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def is_special(self, token: int) -> bool:
        return self._codec.decode([token], True) != self._codec.decode([token], False)


class Offsets:
    """Where each token of one choice starts in its text, in characters."""

    def __init__(self, spellings: Spellings, skip_special_tokens: bool) -> None:
        self._spellings = spellings
        self._skip_special_tokens = skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0

    def of_prompt(self, tokens: Iterable[int], text: str) -> Iterator[int]:
        """A tokenizer may have added a token or a space that the text lacks."""
        encoded, position = text.encode(), 0
        for token in tokens:
            raw = self._spellings.raw(token)
            if not encoded.startswith(raw, position):
                raw = b"" if self._spellings.is_special(token) else raw.removeprefix(b" ")
            position += len(raw)
            yield min(self._advance(raw), len(text))
        self._decoder.reset()
        self._characters = len(text)

    def of_output(self, tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            skipped = self._skip_special_tokens and self._spellings.is_special(token)
            yield self._advance(b"" if skipped else self._spellings.raw(token))

    def _advance(self, raw: bytes) -> int:
        if raw and raw[0] & 0xC0 != 0x80:  # a character starts, so an unfinished one is broken
            self._characters += len(self._decoder.decode(b"", final=True))
        start = self._characters
        self._characters += len(self._decoder.decode(raw))
        return start


class Scores:
    """The logprobs of consecutive tokens, which may be read several times and are never copied."""

    def __init__(self, tokens: Sequence[int], rows: Sequence[Logprobs | None], span: range) -> None:
        self._tokens = tokens
        self._rows = rows
        self._span = span

    def tokens(self) -> Iterator[int]:
        return (self._tokens[position] for position in self._span)

    def __iter__(self) -> Iterator[tuple[int, Logprobs | None]]:
        return ((self._tokens[position], self._rows[position]) for position in self._span)


def for_completion(
    parts: Sequence[Scores], offsets: Iterable[int], top: int, spellings: Spellings
) -> Json:
    def alternatives(row: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, entry in _ranked(row):  # of two that read the same, the likelier
            named.setdefault(spellings.name(token), _value(entry))
        return named

    names = (spellings.name(token) for part in parts for token in part.tokens())
    values = (row and _value(row[token]) for token, row in itertools.chain(*parts))
    others = (row and alternatives(row) for _, row in itertools.chain(*parts))
    return {
        "tokens": _array(names, 0),
        "token_logprobs": _array(values, top),
        "top_logprobs": _array(others, top),
        "text_offset": _array(offsets, 0),
    }


def for_chat(scores: Scores, top: int, spellings: Spellings) -> Json:
    def describe(token: int, entry: Logprob) -> Json:
        raw = list(spellings.raw(token))
        return {"token": spellings.name(token), "logprob": _value(entry), "bytes": raw}

    def position(token: int, row: Logprobs | None) -> Json:
        assert row is not None
        others = [describe(*pair) for pair in _ranked(row)[:top]]
        return {**describe(token, row[token]), "top_logprobs": others}

    return {"content": _array(itertools.starmap(position, scores), top), "refusal": None}


def for_prompt(rows: Iterable[Logprobs | None], top: int) -> Iterator[bytes]:
    return _array(rows, top)


def _array(items: Iterable[Any], top: int) -> Iterator[bytes]:
    return pieces.array(items, max(1, ENTRIES_PER_PIECE // (top + 1)))


def _ranked(row: Logprobs) -> list[tuple[int, Logprob]]:
    return sorted(row.items(), key=lambda pair: -pair[1].logprob)


def _value(entry: Logprob) -> float:
    return max(entry.logprob, LOWEST_LOGPROB)
