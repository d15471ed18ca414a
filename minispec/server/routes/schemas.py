"""The fields of each request, their limits, and their translation to `SamplingParams`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import BeforeValidator, Field, field_validator, model_validator

from minispec.api import messages as chat
from minispec.api.params import SamplingParams
from minispec.server.http.body import MAX_VALUES, Body, Items
from minispec.server.http.failures import FieldError, naming_fields

MAX_N = 128
MAX_PROMPTS = 2048
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LISTED_TOKENS = 4096  # in stop_token_ids or logit_bias
MAX_LOGPROBS = 100
MAX_TOOLS = 1024
MAX_TEMPLATE_KWARGS = 256
MAX_FIELD_BYTES = 2**20  # of a field that holds JSON of the client's own shape

Json = dict[str, Any]


def _at_most(entries: int) -> BeforeValidator:
    """Pydantic's own `max_length` for a dict counts only after it has checked every entry."""

    def check(value: Any) -> Any:
        if isinstance(value, dict | list) and len(value) > entries:
            raise ValueError(f"at most {entries} entries are allowed, not {len(value)}")
        return value

    return BeforeValidator(check)


def _check_bytes(value: Any) -> Any:
    if (size := len(msgspec.json.encode(value))) > MAX_FIELD_BYTES:
        raise ValueError(f"at most {MAX_FIELD_BYTES} bytes of JSON are allowed, not {size}")
    return value


SMALL = BeforeValidator(_check_bytes)
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Name = Annotated[str, Field(min_length=1, max_length=256)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding, which clients do not read


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: Annotated[Json | None, Field(alias="schema")] = None
    strict: bool = False  # the schema is enforced either way


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def schema_of_answer(self) -> Json | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return {"type": "object"}
        if self.json_schema is None or self.json_schema.definition is None:
            raise FieldError("response_format.json_schema.schema", "Field required")
        return self.json_schema.definition


class Generation(Body):
    """What completions and chats share. `SamplingParams` checks the ranges."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    best_of: int | None = None
    max_completion_tokens: int | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    response_format: Annotated[ResponseFormat, SMALL] = ResponseFormat(type="text")

    n: Annotated[int, Field(le=MAX_N)] = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: Annotated[Any, _at_most(MAX_STOP_STRINGS)] = None
    stop_token_ids: Annotated[Items[int], _at_most(MAX_LISTED_TOKENS)] = []
    ignore_eos: bool | None = None
    prompt_logprobs: NumLogprobs | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], _at_most(MAX_LISTED_TOKENS)] = {}
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    speculative: bool | None = None
    structured_outputs: Annotated[Json | None, SMALL] = None

    @property
    def form_field(self) -> str:
        return "response_format" if self.structured_outputs is None else "structured_outputs"

    def form(self) -> Json | None:
        """The `structured_outputs` that the client asks for, by either field."""
        schema = self.response_format.schema_of_answer()
        if schema is None:
            return self.structured_outputs
        if self.structured_outputs is not None:
            raise FieldError("structured_outputs", "give this or response_format, not both")
        return {"json": schema}

    def _params(self, defaults: Mapping[str, Any], **overrides: Any) -> SamplingParams:
        if self.best_of not in (None, 1, self.n):
            raise FieldError("best_of", "picking the best of several completions is not supported")
        if isinstance(self.stop, dict):
            raise FieldError("stop", "give a string or a list of strings")
        given = {field.name: getattr(self, field.name, None) for field in fields(SamplingParams)}
        given["structured_outputs"] = self.form()
        try:
            given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise FieldError("logit_bias", "its keys must be token ids") from None
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        given = {name: value for name, value in {**given, **overrides}.items() if value is not None}
        with naming_fields("prompt", self.form_field):
            params = SamplingParams(**{**defaults, **given})
        if any(len(stop) > MAX_STOP_CHARACTERS for stop in params.stop or ()):
            raise FieldError("stop", f"a string may have at most {MAX_STOP_CHARACTERS} characters")
        return params


class CompletionBody(Generation):
    prompt: Any
    echo: bool = False
    logprobs: NumLogprobs | None = None
    add_special_tokens: bool = True

    def prompts(self) -> list[str | list[Any]]:
        """A string, a list of token ids, or a list of either."""
        several = isinstance(self.prompt, list) and self.prompt and type(self.prompt[0]) is not int
        prompts = self.prompt if several else [self.prompt]
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise FieldError("prompt", "give a string, a list of token ids, or a list of those")
        if len(prompts) > MAX_PROMPTS:
            raise FieldError("prompt", f"at most {MAX_PROMPTS} prompts in one request")
        return list(prompts)

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        scored = self.prompt_logprobs
        if self.echo and scored is None:
            scored = self.logprobs
            if scored is None and self.max_tokens == 0:
                scored = 0  # the engine takes a request for no tokens only as one for scores
        # A model's own max_new_tokens is for chats. OpenAI's default here is 16.
        defaults = {name: value for name, value in defaults.items() if name != "max_tokens"}
        return self._params(defaults, prompt_logprobs=scored)


class Function(Body):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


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

    name: Name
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
    tools: Annotated[Items[Tool], SMALL, _at_most(MAX_TOOLS)] = []
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    chat_template_kwargs: Annotated[Json, SMALL, _at_most(MAX_TEMPLATE_KWARGS)] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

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
        messages = [chat.for_template(message.model_dump()) for message in self.messages]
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


class ChatBody(Generation, Conversation):
    messages: Annotated[Items[Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tool_choice: ToolChoice = ToolChoice(mode="auto")
    parallel_tool_calls: bool = True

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


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default for a prompt, and not for messages


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Items[int]
