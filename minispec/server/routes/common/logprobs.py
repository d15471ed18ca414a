"""The parts from which each format writes its logprobs.

Each array is made only as it is sent. A request may ask for millions of entries.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from minispec.api.outputs import Logprob, Logprobs
from minispec.server.http import pieces
from minispec.server.http.backend import TextCodec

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


def array(items: Iterable[Any], top: int) -> Iterator[bytes]:
    return pieces.array(items, max(1, ENTRIES_PER_PIECE // (top + 1)))


def ranked(row: Logprobs) -> list[tuple[int, Logprob]]:
    return sorted(row.items(), key=lambda pair: -pair[1].logprob)


def value(entry: Logprob) -> float:
    return max(entry.logprob, LOWEST_LOGPROB)
