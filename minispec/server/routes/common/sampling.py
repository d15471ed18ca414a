"""The fields that completions and chats share, and their translation to `SamplingParams`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import Field

from minispec.api.params import SamplingParams
from minispec.server.http import limits
from minispec.server.http.body import SMALL, Body, Items, Json, at_most
from minispec.server.http.failures import FieldError, naming_fields

NumLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]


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


class SamplingBody(Body):
    """`SamplingParams` checks the ranges."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    best_of: int | None = None
    max_completion_tokens: int | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    response_format: Annotated[ResponseFormat, SMALL] = ResponseFormat(type="text")

    n: Annotated[int, Field(le=limits.MAX_N)] = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: Annotated[Any, at_most(limits.MAX_STOP_STRINGS)] = None
    stop_token_ids: Annotated[Items[int], at_most(limits.MAX_LISTED_TOKENS)] = []
    ignore_eos: bool | None = None
    prompt_logprobs: NumLogprobs | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], at_most(limits.MAX_LISTED_TOKENS)] = {}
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

    def prompt_options(self) -> Json:
        return {name: getattr(self, name) for name in ("cache_salt", "truncate_prompt_tokens")}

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
        if any(len(stop) > limits.MAX_STOP_CHARACTERS for stop in params.stop or ()):
            problem = f"a string may have at most {limits.MAX_STOP_CHARACTERS} characters"
            raise FieldError("stop", problem)
        return params
