"""Writes an answer with `choices`. A whole response is a stream's chunks, taken all at once.

Both come as pieces of bytes, each of which takes a few milliseconds at most to make. If the
engine has failed a choice, asking for the first piece raises its error.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from minispec.api.errors import MinispecError, RequestError
from minispec.api.outputs import CompletionOutput, GenerationError, RequestOutput
from minispec.server.http import pieces
from minispec.server.http.backend import TextCodec
from minispec.server.http.body import Json
from minispec.server.http.failures import body_of
from minispec.server.routes.common import logprobs
from minispec.server.routes.common.sampling import SamplingBody


@dataclass
class Cursor:
    """How much of one choice has been written."""

    index: int
    result: RequestOutput
    output: CompletionOutput
    tokens: int = 0
    done: bool = False

    def unwritten(self) -> tuple[range, str | None] | None:
        """The positions of the new tokens and the finish reason, if there is something to write."""
        reason = self.output.finish_reason  # read first: once it is set, the lists are complete
        new = range(self.tokens, len(self.output.token_ids))
        if self.done or reason == "error" or not (new or reason):
            return None
        rows = self.result.prompt_logprobs
        if rows is not None and len(rows) < len(self.result.prompt_token_ids):
            return None  # another choice is still scoring the prompt
        return new, reason


class Renderer(ABC):
    """An `AnswerWriter` for the frame around the choices. A subclass writes their contents."""

    def __init__(
        self,
        body: SamplingBody,
        id_prefix: str,
        kind: str,
        model: str,
        codec: TextCodec,
        shows_cached_tokens: bool,
    ) -> None:
        self._shows_cached_tokens = shows_cached_tokens
        self._request = body
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._spellings = logprobs.Spellings(codec)
        self._results: Sequence[RequestOutput] = ()
        self._cursors: list[Cursor] = []
        self._choices_done = 0
        self._in_first_chunk: Json = {}
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    @property
    def done(self) -> bool:
        return 0 < len(self._cursors) == self._choices_done

    def whole_pieces(self, results: Sequence[RequestOutput]) -> Iterator[bytes]:
        self._follow(results)
        totals = {"usage": self._usage_at_last(), "speculation": self._speculation()}
        yield from pieces.encode(
            {**self._head, "choices": self._all_choices(), **totals, **self._beside_choices()}
        )

    def stream_pieces(self, results: Sequence[RequestOutput]) -> Iterator[bytes]:
        self._follow(results)
        options = self._request.stream_options
        for cursor in self._cursors:
            unwritten = cursor.unwritten()
            if unwritten is None:
                continue
            choice = yield from self._choice(cursor, *unwritten)
            chunk = {**self._head, "choices": [choice], **self._in_first_chunk}
            self._in_first_chunk = {}
            if options.include_usage:
                counting = options.continuous_usage_stats
                chunk["usage"] = self._usage() if counting else None
            if self.done:
                chunk["speculation"] = self._speculation()
            if choice["logprobs"] is None and "prompt_logprobs" not in choice:
                yield b"data: %s\n\n" % msgspec.json.encode(chunk)  # most steps, and cheaper
            else:
                yield from _event(chunk)
            if self.done and options.include_usage:
                totals = {"usage": self._usage(), "speculation": chunk["speculation"]}
                yield from _event({**self._head, "choices": [], **totals})

    def end_stream(self, error: MinispecError | None) -> bytes:
        failure = b"".join(_event(body_of(error))) if error else b""
        return failure + b"data: [DONE]\n\n"

    def _follow(self, results: Sequence[RequestOutput]) -> None:
        if not self._cursors:
            self._results = results
            pairs = [(result, output) for result in results for output in result.outputs]
            self._cursors = [Cursor(index, *pair) for index, pair in enumerate(pairs)]
            self._prompt_tokens = sum(len(result.prompt_token_ids) for result in results)
            if ids := self._beside_choices().get("prompt_token_ids"):
                self._in_first_chunk = {"prompt_token_ids": ids}
        self._cached_tokens = sum(result.num_cached_tokens for result in results)
        for cursor in self._cursors:
            raise_if_failed(cursor.output, f"choice {cursor.index}")

    def _all_choices(self) -> Iterator[bytes]:
        for cursor in self._cursors:
            yield b"," if cursor.index else b"["
            everything = range(len(cursor.output.token_ids))
            choice = yield from self._choice(cursor, everything, cursor.output.finish_reason)
            yield from pieces.encode(choice)
        yield b"]"

    def _choice(
        self, cursor: Cursor, new: range, reason: str | None
    ) -> Generator[bytes, None, Json]:
        """Moves the cursor on. Empty pieces let the caller pause in a long text."""
        output = cursor.output
        cursor.tokens, cursor.done = new.stop, bool(reason)
        self._completion_tokens += len(new)
        self._choices_done += cursor.done
        choice: Json = {"index": cursor.index, "finish_reason": reason}
        choice["stop_reason"] = output.stop_reason if reason else None
        choice |= yield from self._write(cursor, new)
        if self._request.return_token_ids:
            choice["token_ids"] = output.token_ids[new.start : new.stop]
        if new.start == 0:
            choice |= self._about_prompt(cursor.result)
        return choice

    @abstractmethod
    def _write(self, cursor: Cursor, new: range) -> Generator[bytes, None, Json]:
        """The fields of a choice that hold the tokens at these positions."""

    def _beside_choices(self) -> Json:
        return {}

    def _about_prompt(self, result: RequestOutput) -> Json:
        fields: Json = {}
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = result.prompt_token_ids
        if (top := self._request.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = logprobs.array(result.prompt_logprobs or (), top)
        return fields

    def _usage_at_last(self) -> Iterator[bytes]:
        """Once the choices before it are written, which counts their tokens."""
        yield msgspec.json.encode(self._usage())

    def _usage(self) -> Json:
        details = {"cached_tokens": self._cached_tokens} if self._shows_cached_tokens else None
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": details,
        }

    def _speculation(self) -> Json:
        return {
            name: sum(getattr(result.speculation, name) for result in self._results)
            for name in ("rounds", "drafted", "accepted")
        }


def raise_if_failed(output: CompletionOutput, name: str) -> None:
    if output.finish_reason == "error":
        # A grammar is the client's own, so the same request would only fail again.
        kind = RequestError if output.grammar_failed else GenerationError
        raise kind(f"{name} failed: {output.error}")


def _event(chunk: Json) -> Iterator[bytes]:
    yield b"data: "
    yield from pieces.encode(chunk)
    yield b"\n\n"
