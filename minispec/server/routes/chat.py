"""OpenAI's /v1/chat/completions. The other chat formats are translated into its `ChatBody`."""

import itertools
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import Field, field_validator, model_validator

from minispec.api.messages import ToolsNotShownError, for_template
from minispec.api.outputs import Logprob, Logprobs
from minispec.api.params import SamplingParams
from minispec.config import ServerConfig
from minispec.server.http import limits
from minispec.server.http.admission import GenerationRequest
from minispec.server.http.backend import TextCodec
from minispec.server.http.body import MAX_VALUES, SMALL, Body, Items, Json, at_most
from minispec.server.http.budget import Claim
from minispec.server.http.failures import FieldError, naming_fields
from minispec.server.http.responses import AnswerWriter
from minispec.server.routes.common import logprobs
from minispec.server.routes.common.logprobs import Scores, Spellings
from minispec.server.routes.common.render import Cursor, Renderer
from minispec.server.routes.common.sampling import NumLogprobs, SamplingBody
from minispec.server.routes.common.served import ServedModel
from minispec.server.routes.parsers.answer import TOKENS_AT_ONCE, AnswerReader
from minispec.server.routes.parsers.calls import Part
from minispec.server.routes.parsers.reasoning import ReasoningSplitter, thought_state
from minispec.server.routes.parsers.tool_grammar import Function, FunctionName, ToolUse

NewReader = Callable[[], AnswerReader]


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ToolChoice(Body):
    """OpenAI's three shapes in one. `tools` is None where every tool is allowed."""

    mode: Literal["none", "auto", "required"]
    tools: Items[Tool] | None = None
    single: bool = False


class CalledFunction(Body):
    ignored = Body.ignored | {"parsed_arguments"}  # added by the openai package

    name: FunctionName
    arguments: Any = None


class ToolCall(Body):
    ignored = Body.ignored | {"index"}  # left over from a stream

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    ignored = Body.ignored | {"parsed"}  # added by the openai package

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None

    @field_validator("content")
    @classmethod
    def _list_a_single_part(cls, content: Any) -> Any:
        if isinstance(content, dict):
            return [content]
        return content

    @model_validator(mode="after")
    def _answers_a_call(self) -> Self:
        if self.role == "tool" and self.tool_call_id is None:
            raise ValueError("a tool's result needs the tool_call_id of its call")
        return self


class Conversation(Body):
    messages: Items[Message] = []
    tools: Annotated[Items[Tool], SMALL, at_most(limits.MAX_TOOLS)] = []
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    chat_template_kwargs: Annotated[Json, SMALL, at_most(limits.MAX_TEMPLATE_KWARGS)] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def render(self, codec: TextCodec, must_show_tools: bool = False) -> tuple[str, str]:
        """The prompt, and the text of the message that the output is to continue.

        A grammar can force a call from a model that was never shown its tools.
        """
        with naming_fields("messages"):
            messages, options = self.for_template()
            try:
                text = codec.render_chat(messages, options)
            except ToolsNotShownError:
                if must_show_tools:
                    raise
                text = codec.render_chat(messages, options | {"tools": None})
        return text, messages[-1]["content"] if options["continue_final_message"] else ""

    def for_template(self) -> tuple[list[Json], Json]:
        for name in ("tools", "add_generation_prompt", "continue_final_message"):
            if name in self.chat_template_kwargs:
                raise FieldError("chat_template_kwargs", f"`{name}` is a field of the request")
        options: Json = {
            "add_generation_prompt": self.add_generation_prompt and not self.continue_final_message,
            "continue_final_message": self.continue_final_message,
        }
        if self.reasoning_effort:
            options["reasoning_effort"] = self.reasoning_effort
            options["enable_thinking"] = self.reasoning_effort != "none"
        if self.tools:
            hidden = {"function": {"strict"}}
            options["tools"] = [t.model_dump(exclude=hidden, exclude_none=True) for t in self.tools]
        self._check_arguments()
        messages = [for_template(message.model_dump()) for message in self.messages]
        return messages, options | self.chat_template_kwargs

    def _check_arguments(self) -> None:
        """They are JSON within a string, so the bound on the body's values has not seen them."""
        values = 0
        for message in self.messages:
            for call in message.tool_calls or ():
                text = msgspec.json.encode(call.function.arguments)
                values += sum(text.count(mark) for mark in b",[{")
        if values > MAX_VALUES:
            problem = f"the calls' arguments hold more than {MAX_VALUES} commas and brackets"
            raise FieldError("messages", problem)


class ChatBody(SamplingBody, Conversation):
    messages: Annotated[Items[Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tool_choice: ToolChoice = ToolChoice(mode="auto")
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    add_special_tokens: bool = False

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _read_tool_choice(cls, choice: Any) -> Any:
        match choice:
            case "none" | "auto" | "required":
                return {"mode": choice}
            case {"type": "function", "function": {"name": str(name)}}:
                return {"mode": "required", "tools": [{"function": {"name": name}}], "single": True}
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": mode, "tools": [_, *_] as tools},
            }:
                return {"mode": mode, "tools": tools}
        raise ValueError(
            'give "none", "auto", "required", {"type": "function", "function": {"name": ...}} or '
            '{"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}'
        )

    def params(self, defaults: Mapping[str, Any], **overrides: Any) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "logprobs must be true")
        logprobs = self.top_logprobs if self.logprobs else None
        return self._params({"max_tokens": None, **defaults}, logprobs=logprobs, **overrides)


def complete(served: ServedModel, data: bytes, claim: Claim) -> GenerationRequest:
    claim.queue(1)  # so that a full queue refuses it unparsed
    body, codec = ChatBody.parse(data), served.backend.tokenizer
    details = served.config.enable_prompt_tokens_details
    return generate(served, body, lambda new: ChatRenderer(body, served.name, codec, new, details))


def generate(
    served: ServedModel, body: ChatBody, new_writer: Callable[[NewReader], AnswerWriter]
) -> GenerationRequest:
    served.check_name(body.model)
    served.check_logprobs(top_logprobs=body.top_logprobs, prompt_logprobs=body.prompt_logprobs)
    codec, parser = served.backend.tokenizer, served.config.reasoning_parser
    use = tool_use(body, served.config)
    text, begun = body.render(codec, must_show_tools=bool(use and not use.required))
    thought = thought_state(parser, text, begun) if parser else None

    form, form_field = body.form(), body.form_field
    if use and use.has_grammar:
        form, form_field = {"grammar": use.grammar(codec, thought == "optional")}, "tools"
    if form is not None and parser:
        form = {"thought": thought, **form}
    overrides: Json = {"structured_outputs": form, "thought": thought}
    if use:
        overrides["kept_special_tokens"] = use.tags
    params = body.params(served.backend.sampling_defaults, **overrides)

    new_splitter = use.splitters() if use else lambda: None

    def new_reader() -> AnswerReader:
        thoughts = ReasoningSplitter(parser, text, begun) if parser else None
        return AnswerReader(thoughts, new_splitter(), body.include_reasoning)

    prompt = {"prompt": text, "add_special_tokens": body.add_special_tokens}
    prompts, writer = [prompt | body.prompt_options()], new_writer(new_reader)
    return GenerationRequest(prompts, params, writer, body.stream, "messages", form_field)


def tool_use(body: ChatBody, config: ServerConfig) -> ToolUse | None:
    """None if the answer can hold no call."""
    choice = body.tool_choice
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise FieldError("tools", "two tools have the same name")
    required = choice.mode == "required"
    if not functions and (required or choice.tools):
        raise FieldError("tool_choice", "the request has no tools to choose from")
    if not functions or choice.mode == "none":
        return None
    if not required and not (config.enable_auto_tool_choice and config.tool_call_parser):
        raise FieldError(
            "tool_choice",
            'for "auto", the default with tools, start the server with --enable-auto-tool-choice '
            'and --tool-call-parser; "required" and a named tool work without',
        )
    if body.structured_outputs is not None:
        raise FieldError("structured_outputs", "beside tools, only response_format is supported")
    names = dict.fromkeys(tool.function.name for tool in choice.tools or body.tools)
    if unknown := names.keys() - functions.keys():
        raise FieldError("tool_choice", f"{min(unknown)!r} is not among the tools")
    parallel = body.parallel_tool_calls and not choice.single
    allowed = [functions[name] for name in names]
    narrowed, answer = len(allowed) < len(functions), body.response_format.schema_of_answer()
    return ToolUse(allowed, narrowed, required, parallel, config.tool_call_parser, answer)


class ChatRenderer(Renderer):
    def __init__(
        self,
        body: ChatBody,
        model: str,
        codec: TextCodec,
        new_reader: NewReader,
        shows_cached_tokens: bool = True,
    ) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, "chatcmpl", kind, model, codec, shows_cached_tokens)
        self._body = body
        self._readers: dict[int, AnswerReader] = defaultdict(new_reader)
        self._num_calls: Counter[int] = Counter()  # of each choice, so far

    def _write(self, cursor: Cursor, new: range) -> Generator[bytes, None, Json]:
        body, output, reader = self._body, cursor.output, self._readers[cursor.index]
        parts: list[Part] = []
        for batch in reader.read(output.pieces, new, cursor.done):
            if len(new) > TOKENS_AT_ONCE:
                yield b""
            parts += batch
        message = self._message(cursor.index, reader, parts)
        if new.start == 0:
            message = {"role": "assistant", **message, "refusal": None}
        fields: Json = {"delta" if body.stream else "message": message, "logprobs": None}
        if output.logprobs is not None:
            scored = Scores(output.token_ids, output.logprobs, new)
            fields["logprobs"] = _logprobs(scored, body.top_logprobs, self._spellings)
        if cursor.done and output.finish_reason == "stop" and self._num_calls[cursor.index]:
            fields["finish_reason"] = "tool_calls"
        return fields

    def _message(self, index: int, reader: AnswerReader, parts: list[Part]) -> Json:
        """The fields of a message, or of a delta."""
        streaming, calls = self._body.stream, self._calls(index, parts)
        content, reasoning = (
            "".join([part.text for part in parts if part.kind == kind])
            for kind in ("text", "reasoning")
        )
        # A message of nothing but calls has no content, and a stream may yet turn out to be one.
        calling = reader.calls if streaming else calls
        fields: Json = {"content": content or (None if calling else "")}
        if reader.thoughts:
            fields["reasoning"] = fields["reasoning_content"] = reasoning or None
        return fields | {"tool_calls": calls} if calls else fields

    def _calls(self, index: int, parts: list[Part]) -> list[Json]:
        calls: dict[int, Json] = {}
        for kind, text in parts:
            if kind == "call":
                function = {"name": text, "arguments": ""}
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                calls[self._num_calls[index]] = {**call, "function": function}
                self._num_calls[index] += 1
            elif kind == "arguments":
                last = calls.setdefault(self._num_calls[index] - 1, {"function": {"arguments": ""}})
                last["function"]["arguments"] += text
        if self._body.stream:
            return [{"index": number, **call} for number, call in calls.items()]
        return list(calls.values())

    def _usage(self) -> Json:
        counts = [reader.reasoning_tokens for reader in self._readers.values() if reader.thoughts]
        details = {"completion_tokens_details": {"reasoning_tokens": sum(counts)}} if counts else {}
        return super()._usage() | details

    def _beside_choices(self) -> Json:
        return self._about_prompt(self._results[0])  # where vLLM puts a chat's


def _logprobs(scores: Scores, top: int, spellings: Spellings) -> Json:
    def describe(token: int, entry: Logprob) -> Json:
        raw = list(spellings.raw(token))
        return {"token": spellings.name(token), "logprob": logprobs.value(entry), "bytes": raw}

    def position(token: int, row: Logprobs | None) -> Json:
        assert row is not None
        others = [describe(*pair) for pair in logprobs.ranked(row)[:top]]
        return {**describe(token, row[token]), "top_logprobs": others}

    return {"content": logprobs.array(itertools.starmap(position, scores), top), "refusal": None}
