"""OpenAI's /v1/responses, without stored state."""

import functools
import itertools
import time
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, field_validator

from minispec.api.errors import MinispecError
from minispec.server.http.admission import GenerationRequest
from minispec.server.http.body import SMALL, Body, Items, Json
from minispec.server.http.budget import Claim
from minispec.server.http.failures import FieldError, body_of
from minispec.server.routes.chat import ChatBody
from minispec.server.routes.common.served import ServedModel
from minispec.server.routes.parsers.answer import AnswerReader
from minispec.server.routes.translation import (
    Block,
    BlockWriter,
    Tools,
    Translated,
    past_call,
    unsupported,
)

STATELESS = "this server stores no responses; send the whole conversation as input"
TOOL_NOTES = ("type", "output_schema", "allowed_callers", "defer_loading")
EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class Reasoning(Body):
    ignored = Body.ignored | {"summary", "generate_summary", "context"}  # the thought comes whole
    neutral = {"mode": ["standard"]}

    effort: str | None = None


class Text(Body):
    format: Json = {"type": "text"}

    @field_validator("format")
    @classmethod
    def _name_a_schema(cls, form: Json) -> Json:
        """The answer repeats it, and clients expect a name there."""
        given = {key: value for key, value in form.items() if value is not None}
        return {"name": "answer", **given} if "schema" in given else given


class ResponsesBody(Translated):
    ignored = Body.ignored | {"stream_options", "client_metadata", "max_tool_calls"}
    neutral = {"background": [False], "truncation": ["disabled"], "top_logprobs": [0]}
    renamed = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    input: Annotated[Items[Json], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Tools = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Annotated[Text, SMALL] = Text()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = []
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None

    @field_validator("input", mode="before")
    @classmethod
    def _list_a_text(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def chat_fields(self) -> Json:
        for name in ("previous_response_id", "conversation", "prompt"):
            if getattr(self, name) is not None:
                raise FieldError(name, STATELESS)
        if "message.output_text.logprobs" in self.include:
            raise FieldError("include", "logprobs are only on /v1/chat/completions")
        form = self.text.format
        if form.get("type") == "json_schema":
            schema = {key: value for key, value in form.items() if key != "type"}
            form = {"type": "json_schema", "json_schema": schema}
        return {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [_tool(f"tools[{index}]", tool) for index, tool in enumerate(self.tools)],
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": form,
            "reasoning_effort": self.reasoning.effort,
        }

    def _messages(self) -> list[Json]:
        """An assistant's thought, text and calls are items of their own, and one message."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        turns = (_message(f"input[{index}]", item) for index, item in enumerate(self.input))
        for role, run in itertools.groupby(turns, key=lambda message: message["role"]):
            if role != "assistant":
                messages += run
                continue
            pieces = list(run)
            content, calls = (
                [each for piece in pieces for each in piece.get(key, ())]
                for key in ("content", "tool_calls")
            )
            messages.append({"role": role, "content": content, "tool_calls": calls})
        return messages


def _message(place: str, item: Json) -> Json:
    match {"type": "message"} | item:
        case {"type": "message", "role": str(role), "content": str(text)}:
            return {"role": role, "content": [text]}
        case {"type": "message", "role": str(role), "content": list(parts)}:
            return {"role": role, "content": parts}
        case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
            return {"role": "assistant", "tool_calls": [past_call(call_id, name, arguments)]}
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            return {"role": "tool", "tool_call_id": call_id, "content": output}
        case {"type": "reasoning"} if isinstance(
            parts := item.get("content") or item.get("summary") or [], list
        ):
            thoughts = [part | {"type": "reasoning"} for part in parts if isinstance(part, dict)]
            return {"role": "assistant", "content": thoughts}
        case {"type": "item_reference"}:
            raise FieldError(place, f"an item_reference refers to nothing, as {STATELESS}")
    raise unsupported(place, {"type": "message"} | item, "item")


def _tool(place: str, tool: Any) -> Json:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        raise unsupported(place, tool, "tool")
    return {"function": {key: value for key, value in tool.items() if key not in TOOL_NOTES}}


def _tool_choice(choice: Any) -> Any:
    match choice:
        case "none" | "auto" | "required":
            return choice
        case {"type": "function", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
        case {
            "type": "allowed_tools",
            "mode": "auto" | "required" as mode,
            "tools": [_, *_] as tools,
        }:
            allowed = {"mode": mode, "tools": [_tool("tool_choice", tool) for tool in tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    raise unsupported("tool_choice", choice, "choice")


def create(served: ServedModel, data: bytes, claim: Claim) -> GenerationRequest:
    claim.queue(1)  # so that a full queue refuses it unparsed
    body = ResponsesBody.parse(data)
    return body.generate(served, functools.partial(ResponseWriter, body))


class ResponseWriter(BlockWriter):
    def __init__(
        self, given: ResponsesBody, served: ServedModel, body: ChatBody, reader: AnswerReader
    ) -> None:
        super().__init__(served, body, reader)
        self._numbers = itertools.count()
        self._items: list[Json] = []  # of the blocks that are closed
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "tools": [{"type": "function", **tool.function.model_dump()} for tool in body.tools],
            "store": False,
            "temperature": body.temperature,
            "top_p": body.top_p,
            **given.model_dump(include={"instructions", "max_output_tokens", "text", "reasoning"}),
            **given.model_dump(include={"tool_choice", "parallel_tool_calls"}),
        }

    @property
    def _status(self) -> str:
        """Of the response, and of its last item."""
        return "incomplete" if self.done and self._output.finish_reason != "stop" else "completed"

    def _response(self, status: str, **fields: Any) -> Json:
        absent = dict.fromkeys(["error", "incomplete_details", "usage"])
        return {**self._head, **absent, "status": status, "output": self._items, **fields}

    def _whole(self) -> Json:
        prompt_tokens = len(self._result.prompt_token_ids)
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._tokens,
            "output_tokens_details": {"reasoning_tokens": self._reader.reasoning_tokens},
            "total_tokens": prompt_tokens + self._tokens,
        }
        details = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        return self._response(self._status, usage=usage, incomplete_details=details)

    def _encode(self, event: Json) -> bytes:
        return super()._encode(event | {"sequence_number": next(self._numbers)})

    def _start(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": self._response("in_progress")}

    def _open(self, block: Block) -> Iterator[Json]:
        item = _item(block, "in_progress", None)
        yield {"type": "response.output_item.added", "output_index": len(self._items), "item": item}
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=_part(block, ""))

    def _delta(self, block: Block, text: str) -> Json:
        return self._about(block, f"{EVENTS[block.kind]}.delta", delta=text)

    def _close(self, block: Block) -> Iterator[Json]:
        text, index = block.text, len(self._items)
        if block.kind == "call":
            yield self._about(block, f"{EVENTS['call']}.done", arguments=text, name=block.name)
        else:
            yield self._about(block, f"{EVENTS[block.kind]}.done", text=text)
            yield self._about(block, "content_part.done", part=_part(block, text))
        self._items.append(item := _item(block, self._status, text))
        yield {"type": "response.output_item.done", "output_index": index, "item": item}

    def _end(self) -> Iterator[Json]:
        yield {"type": f"response.{self._status}", "response": self._whole()}

    def _failure(self, error: MinispecError) -> Iterator[Json]:
        if not self._started:
            yield from self._start()
        cause = body_of(error)["error"]
        yield {**cause, "type": "error", "error": cause}  # the client raises only for the last
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(cause["status"])
        failure = {"code": code or "server_error", "message": cause["message"]}
        yield {"type": "response.failed", "response": self._response("failed", error=failure)}

    def _about(self, block: Block, event: str, **fields: Any) -> Json:
        place = {"item_id": f"{PREFIXES[block.kind]}_{block.id}", "output_index": len(self._items)}
        if block.kind != "call":
            place["content_index"] = 0
        if event.startswith("output_text"):
            place["logprobs"] = []
        return {"type": f"response.{event}", **place, **fields}


def _item(block: Block, status: str, text: str | None) -> Json:
    item = {"id": f"{PREFIXES[block.kind]}_{block.id}", "status": status}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": text or ""}
        return {"type": "function_call", **item, **call}
    content = [] if text is None else [_part(block, text)]
    if block.kind == "reasoning":
        return {"type": "reasoning", **item, "summary": [], "content": content}
    return {"type": "message", **item, "role": "assistant", "content": content}


def _part(block: Block, text: str) -> Json:
    part = {"type": EVENTS[block.kind], "text": text}
    return {**part, "annotations": [], "logprobs": []} if block.kind == "text" else part
