"""What the Responses and Messages routes share: each is a chat, whose answer comes in blocks.

A whole answer is the state in which a stream's events would leave a client.
"""

import contextlib
import dataclasses
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import msgspec

from minispec.api.errors import MinispecError
from minispec.api.outputs import CompletionOutput, RequestOutput
from minispec.server.http.admission import GenerationRequest
from minispec.server.http.body import SMALL, Body, Items, Json
from minispec.server.http.failures import FieldError
from minispec.server.routes import chat
from minispec.server.routes.common.render import raise_if_failed
from minispec.server.routes.common.served import ServedModel
from minispec.server.routes.parsers.answer import AnswerReader
from minispec.server.routes.parsers.calls import Kind


class Translated(Body, ABC):
    """Its own fields have a chat's names and meanings, and `ChatBody` checks them."""

    renamed: ClassVar[dict[str, str]]  # from a chat's other fields, to their names in errors

    model: Any = None
    stream: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    seed: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = None
    ignore_eos: Any = None
    speculative: Any = None
    cache_salt: Any = None
    chat_template_kwargs: Annotated[Json, SMALL] = {}

    @abstractmethod
    def chat_fields(self) -> Json:
        """The others, in a chat's terms."""

    def as_chat(self) -> chat.ChatBody:
        shared = {name: getattr(self, name) for name in Translated.model_fields}
        return chat.ChatBody.of(shared | self.chat_fields())

    def generate(
        self, served: ServedModel, writer: Callable[[ServedModel, Any, AnswerReader], "BlockWriter"]
    ) -> GenerationRequest:
        with self.naming_fields():
            body = self.as_chat()
            request = chat.generate(served, body, lambda new: writer(served, body, new()))
        prompt, form = (self.renamed.get(f, f) for f in (request.prompt_field, request.form_field))
        return dataclasses.replace(request, prompt_field=prompt, form_field=form)

    @contextlib.contextmanager
    def naming_fields(self) -> Iterator[None]:
        """A position among a chat's messages would mean nothing to this format's client."""
        try:
            yield
        except FieldError as error:
            param = error.param or ""
            own = self.renamed.get(re.split(r"[.\[]", param)[0], param.replace("].function", "]"))
            problem = str(error).removeprefix(param).lstrip(": ")
            raise FieldError(own, problem, error.code, error.status) from None


Tools = Annotated[Items[Json], SMALL]


def unsupported(place: str, thing: Any, what: str) -> FieldError:
    kind = thing.get("type") if isinstance(thing, dict) else thing
    return FieldError(place, f"this {what} of type {kind!r:.60} is not supported, or lacks a field")


def past_call(call_id: Any, name: Any, arguments: Any) -> Json:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


@dataclass
class Block:
    kind: Kind
    name: str = ""  # of a call, whose text is its arguments
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """An `AnswerWriter` for one choice. A subclass gives the events, about the last block."""

    def __init__(self, served: ServedModel, body: chat.ChatBody, reader: AnswerReader) -> None:
        self.done = False
        self._served = served
        self._body = body
        self._reader = reader
        self._id = secrets.token_hex(12)
        self._blocks: list[Block] = []
        self._result = RequestOutput("", None, [], [CompletionOutput(0)])
        self._tokens = 0  # that have been read
        self._started = False

    def whole_pieces(self, results: Sequence[RequestOutput]) -> Iterator[bytes]:
        for _ in self._events(results):
            yield b""
        yield msgspec.json.encode(self._whole())

    def stream_pieces(self, results: Sequence[RequestOutput]) -> Iterator[bytes]:
        return (self._encode(event) if event else b"" for event in self._events(results))

    def end_stream(self, error: MinispecError | None) -> bytes:
        return b"".join(map(self._encode, self._failure(error))) if error else b""

    @property
    def _output(self) -> CompletionOutput:
        return self._result.outputs[0]

    @property
    def _cached_tokens(self) -> int:
        return self._result.num_cached_tokens * self._served.config.enable_prompt_tokens_details

    def _encode(self, event: Json) -> bytes:
        return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), msgspec.json.encode(event))

    def _events(self, results: Sequence[RequestOutput]) -> Iterator[Json | None]:
        """None lets the caller pause in a long text."""
        [self._result] = results
        reason = self._output.finish_reason  # read first: once it is set, the lists are complete
        raise_if_failed(self._output, "the answer")
        new = range(self._tokens, len(self._output.token_ids))
        self._tokens = new.stop
        if not self._started:
            self._started = True
            yield from self._start()
        for parts in self._reader.read(self._output.pieces, new, last=bool(reason)):
            yield None
            for kind, text in parts:
                if kind == "call":
                    yield from self._next_block(Block(kind, text))
                    continue
                if kind != "arguments" and not (self._blocks and self._blocks[-1].kind == kind):
                    yield from self._next_block(Block(kind))
                self._blocks[-1].pieces.append(text)
                yield self._delta(self._blocks[-1], text)
        if reason:
            if not self._blocks:
                yield from self._next_block(Block("text"))
            self.done = True
            yield from self._close(self._blocks[-1])
            yield from self._end()

    def _next_block(self, block: Block) -> Iterator[Json]:
        if self._blocks:
            yield from self._close(self._blocks[-1])
        self._blocks.append(block)
        yield from self._open(block)

    @abstractmethod
    def _whole(self) -> Json: ...

    @abstractmethod
    def _start(self) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _delta(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self) -> Iterator[Json]: ...

    @abstractmethod
    def _failure(self, error: MinispecError) -> Iterator[Json]: ...
