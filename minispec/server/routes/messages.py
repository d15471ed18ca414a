"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
import pydantic_core
from pydantic import Field

from minispec.api.errors import MinispecError
from minispec.api.messages import arguments_object
from minispec.server.http.admission import GenerationRequest
from minispec.server.http.body import SMALL, Body, Items, Json
from minispec.server.http.budget import Claim
from minispec.server.http.failures import (
    ANTHROPIC_PATH,
    body_of,
    for_path,
    naming_fields,
)
from minispec.server.routes import tokenize
from minispec.server.routes.common.served import ServedModel
from minispec.server.routes.translation import (
    Block,
    BlockWriter,
    Tools,
    Translated,
    past_call,
    unsupported,
)

DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Any


class Thinking(Body):
    ignored = Body.ignored | {"budget_tokens"}  # only max_tokens ends a thought

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Format(Body):
    type: Literal["json_schema"]
    definition: Annotated[Json, Field(alias="schema")]


class OutputConfig(Body):
    effort: str | None = None
    format: Format | None = None


class CountBody(Translated):
    ignored = Body.ignored | {"context_management", "inference_geo", "speed"}
    neutral = {"mcp_servers": [[]]}
    renamed = {
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
    }

    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: Any = None
    tools: Tools = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: Annotated[OutputConfig, SMALL] = OutputConfig()
    output_format: Annotated[Format | None, SMALL] = None  # its older place
    max_tokens: int | None = None
    stop_sequences: Items[str] = []

    def chat_fields(self) -> Json:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for index, turn in enumerate(self.messages):
            messages += _messages(f"messages[{index}]", turn)
        last, choice = messages[-1], self.tool_choice
        named = {"type": "function", "function": {"name": choice.name}}
        fields: Json = {
            "messages": messages,
            "continue_final_message": last["role"] == "assistant" and not last.get("tool_calls"),
            "tools": [_tool(f"tools[{index}]", tool) for index, tool in enumerate(self.tools)],
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "reasoning_effort": self.output_config.effort,
        }
        if form := self.output_config.format or self.output_format:
            schema = {"schema": form.definition}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        if self.thinking:
            switch = {"enable_thinking": self.thinking.type != "disabled"}
            fields["chat_template_kwargs"] = switch | self.chat_template_kwargs
            fields["include_reasoning"] = self.thinking.display != "omitted"
        return fields


class MessagesBody(CountBody):
    max_tokens: int


def _messages(place: str, turn: Turn) -> list[Json]:
    """Tools' results come first in a user's turn, and each is a message of its own in a chat."""
    results, calls, content = [], [], []
    for block in turn.content if isinstance(turn.content, list) else [turn.content]:
        match turn.role, block:
            case "assistant", {"type": "tool_use", "id": call_id, "name": name, "input": given}:
                calls.append(past_call(call_id, name, given))
            case "user", {"type": "tool_result", "tool_use_id": call_id}:
                output = block.get("content") or []
                output = output if isinstance(output, list) else [output]
                output = ["Error:", *output] if block.get("is_error") else output
                results.append({"role": "tool", "tool_call_id": call_id, "content": output})
            case _, str() | {"type": "text" | "thinking" | "redacted_thinking"}:
                content.append(block)
            case _:
                raise unsupported(f"{place}.content", block, "block")
    if results and not content:
        return results
    return [*results, {"role": turn.role, "content": content, "tool_calls": calls}]


def _tool(place: str, tool: Json) -> Json:
    if tool.get("type") not in (None, "custom") or not isinstance(tool.get("input_schema"), dict):
        raise unsupported(place, {"type": "custom"} | tool, "tool")
    function = {key: tool.get(key) for key in ("name", "description", "strict")}
    return {"function": {**function, "parameters": tool["input_schema"]}}


def create(served: ServedModel, data: bytes, claim: Claim) -> GenerationRequest:
    claim.queue(1)  # so that a full queue refuses it unparsed
    return MessagesBody.parse(data).generate(served, MessageWriter)


def count_tokens(served: ServedModel, data: bytes, claim: Claim) -> bytes:
    body = CountBody.parse(data)
    with body.naming_fields(), naming_fields("messages"):
        chat = body.as_chat()
        served.check_name(chat.model)
        text, _ = chat.render(served.backend.tokenizer)
        return msgspec.json.encode(
            {"input_tokens": len(tokenize.encode(served, text, False, claim))}
        )


class MessageWriter(BlockWriter):
    def _message(self, **fields: Any) -> Json:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant"}
        return {**head, "model": self._served.name, "usage": self._usage(), **fields}

    def _usage(self) -> Json:
        """Here the input is only what no cache had."""
        return {
            "input_tokens": len(self._result.prompt_token_ids) - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._tokens,
            "output_tokens_details": {"thinking_tokens": self._reader.reasoning_tokens},
        }

    def _stop(self) -> Json:
        output = self._output
        if output.finish_reason != "stop":
            full = self._tokens < (self._body.max_tokens or 0)
            reason = "model_context_window_exceeded" if full else "max_tokens"
        elif isinstance(output.stop_reason, str):
            reason = "stop_sequence"
        else:
            reason = "tool_use" if any(b.kind == "call" for b in self._blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": output.stop_reason}

    def _whole(self) -> Json:
        return self._message(content=[_block(b, b.text) for b in self._blocks], **self._stop())

    def _start(self) -> Iterator[Json]:
        message = self._message(content=[], stop_reason=None, stop_sequence=None)
        yield {"type": "message_start", "message": message}

    def _open(self, block: Block) -> Iterator[Json]:
        yield self._about("start", content_block=_block(block, ""))

    def _delta(self, block: Block, text: str) -> Json:
        kind, key = DELTAS[block.kind]
        return self._about("delta", delta={"type": kind, key: text})

    def _close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._about("delta", delta={"type": "signature_delta", "signature": block.id})
        yield self._about("stop")

    def _end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _failure(self, error: MinispecError) -> Iterator[Json]:
        yield for_path(ANTHROPIC_PATH, body_of(error))

    def _about(self, event: str, **fields: Any) -> Json:
        return {"type": f"content_block_{event}", "index": len(self._blocks) - 1, **fields}


def _block(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":  # clients send back only a thought that has a signature
        return {"type": "thinking", "thinking": text, "signature": block.id if text else ""}
    arguments: Any = text
    with contextlib.suppress(ValueError):  # a cut call is read as the client would read it
        arguments = pydantic_core.from_json(text, allow_partial=True, allow_inf_nan=False)
    call = {"id": f"toolu_{block.id}", "name": block.name, "input": arguments_object(arguments)}
    return {"type": "tool_use", **call}
