"""Request bodies, their limits, and their translation to `SamplingParams`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Self

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from minispec.errors import RequestError
from minispec.params import SamplingParams

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 32
MAX_N = 128
MAX_PROMPTS = 2048
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LISTED_TOKENS = 4096  # in stop_token_ids or logit_bias
MAX_LOGPROBS = 100
MAX_TOTAL_TOKENS = 2**25  # that the sequences of one request can reach together
MAX_TOTAL_LOGPROBS = 2**22

# Fields that cannot change an answer.
IGNORED = {"user", "metadata", "store", "service_tier", "parallel_tool_calls", "safety_identifier"}
IGNORED |= {"prompt_cache_key", "request_id", "priority"}
# Fields that we lack, with the values that ask for nothing.
NEUTRAL: dict[str, list[Any]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "suffix": [""],
    "use_beam_search": [False],
    "length_penalty": [1],
    "bad_words": [[]],
    "annotations": [[]],
}

NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class Body(BaseModel):
    """A null is an absent field. A field that we do not know is refused, never ignored."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: value
            for name, value in data.items()
            if value is not None and name not in IGNORED and value not in NEUTRAL.get(name, ())
        }

    @classmethod
    def parse(cls, body: bytes) -> Self:
        too_deep = RequestError(f"the body is nested more than {MAX_NESTING} levels deep")
        try:
            data = msgspec.json.decode(body)
        except RecursionError:
            raise too_deep from None
        except (msgspec.MsgspecError, UnicodeDecodeError) as error:
            raise RequestError(f"the body is not valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise RequestError("the body must be a JSON object")
        level: list[Any] = [data]
        for _ in range(MAX_NESTING):
            groups = (item.values() if isinstance(item, dict) else item for item in level)
            level = [item for group in groups for item in group if type(item) in (dict, list)]
        if level:
            raise too_deep
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problem = max(error.errors()[:8], key=lambda problem: len(problem["loc"]))
            path = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
            extra = problem["type"] == "extra_forbidden"
            text = "this field is not supported" if extra else problem["msg"]
            raise RequestError(f"{path}: {text.removeprefix('Value error, ')}") from None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding, which clients do not read


class Generation(Body):
    """What completions and chats share. `SamplingParams` checks the ranges."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    best_of: int | None = None
    max_completion_tokens: int | None = None

    n: Annotated[int, Field(le=MAX_N)] = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: Any = None
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_LISTED_TOKENS)] = []
    ignore_eos: bool | None = None
    prompt_logprobs: NumLogprobs | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=MAX_LISTED_TOKENS)] = {}
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    speculative: bool | None = None

    def _params(self, defaults: Mapping[str, Any], **overrides: Any) -> SamplingParams:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of: picking the best of several completions is not supported")
        if isinstance(self.stop, dict):
            raise RequestError("stop must be a string or a list of strings")
        given = {field.name: getattr(self, field.name, None) for field in fields(SamplingParams)}
        try:
            given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise RequestError("logit_bias: its keys must be token ids") from None
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        given = {name: value for name, value in {**given, **overrides}.items() if value is not None}
        params = SamplingParams(**{**defaults, **given})
        stops = params.stop or ()
        if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
            raise RequestError(
                f"stop: at most {MAX_STOP_STRINGS} strings of {MAX_STOP_CHARACTERS} characters"
            )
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
            raise RequestError("prompt must be a string, a list of token ids, or a list of those")
        if len(prompts) > MAX_PROMPTS:
            raise RequestError(f"prompt: at most {MAX_PROMPTS} prompts in one request")
        return list(prompts)

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        scored = self.prompt_logprobs
        if self.echo and scored is None:
            scored = self.logprobs
            if scored is None and self.max_tokens == 0:
                scored = 0  # the engine takes a request for no tokens only as one for scores
        return self._params(defaults, prompt_logprobs=scored)


class Message(Body):
    role: str
    content: Any = ""
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> dict[str, Any]:
        if self.role not in ("system", "developer", "user", "assistant"):
            raise RequestError(f"messages: the role {self.role!r:.40} is not supported")
        parts = self.content if isinstance(self.content, list) else [self.content]
        texts: list[Any] = []
        for part in parts:
            if isinstance(part, dict) and part.get("type") != "text":
                raise RequestError(f"messages: {part.get('type')!r:.40} content is not supported")
            texts.append(part.get("text") if isinstance(part, dict) else part)
        if not all(isinstance(text, str) for text in texts):
            raise RequestError("messages: content must be a string or a list of text parts")
        role = "system" if self.role == "developer" else self.role
        return {**self.model_dump(exclude_none=True), "role": role, "content": "\n".join(texts)}


class Conversation(Body):
    messages: list[Message] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def for_template(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        options = {
            "add_generation_prompt": self.add_generation_prompt and not self.continue_final_message,
            "continue_final_message": self.continue_final_message,
            **self.chat_template_kwargs,
        }
        return [message.for_template() for message in self.messages], options


class ChatBody(Generation, Conversation):
    messages: Annotated[list[Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        logprobs = self.top_logprobs if self.logprobs else None
        return self._params({"max_tokens": None, **defaults}, logprobs=logprobs)


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default for a prompt, and not for messages


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[int]
