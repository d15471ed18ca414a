"""Reads a JSON body into a schema, at a bounded cost, and names the first thing that is wrong."""

import re
from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from minispec.api.errors import RequestError
from minispec.server.http.failures import FieldError
from minispec.server.http.limits import MAX_FIELD_BYTES

MAX_VALUES = 2**18  # strings, keys, arrays and objects; a number takes little room
MAX_NESTING = 32
MAX_SCHEMA_NESTING = 64  # a schema takes two levels or more for each that it describes
SCHEMA_FIELDS: tuple[bytes, ...] = (b'"tools"', b'"response_format"', b'"structured_outputs"')
SCHEMA_FIELDS += (b'"text"', b'"output_config"', b'"output_format"')

# These two read JSON whose escaped quotes and backslashes are masked.
STRING_OR_BRACKET = re.compile(rb'"[^"]*"?|[][{}]')
LONE_SURROGATE = re.compile(
    rb"\\ud[89ab]..(?!\\ud[c-f])|\\ud[c-f](?<!\\ud[89ab]..\\ud.)..", re.IGNORECASE
)

Json = dict[str, Any]
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # else pydantic builds an error for each item


def at_most(entries: int) -> BeforeValidator:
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


class Body(BaseModel):
    """A null is an absent field. A field that we do not know is refused, never ignored."""

    model_config = ConfigDict(strict=True, extra="forbid")

    # Fields that cannot change an answer.
    ignored: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id"}
        | {"priority", "prediction", "cache_control", "provider_specific_fields", "verbosity"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )
    # Fields that a schema may lack, with the values that ask for nothing.
    neutral: ClassVar[dict[str, list[Any]]] = {
        "tools": [[]],
        "functions": [[]],
        "tool_calls": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [True, False],
        "function_call": ["none", "auto"],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "suffix": [""],
        "use_beam_search": [False],
        "length_penalty": [1],
        "bad_words": [[]],
        "annotations": [[]],
        "spaces_between_special_tokens": [True],
        "routed_experts_prompt_start": [0],
        "mm_payload": ["tensors"],
        **dict.fromkeys(["echo", "return_tokens_as_token_ids", "return_token_offsets"], [False]),
        **dict.fromkeys(["return_weight_versions", "return_prompt_text"], [False]),
    }

    @classmethod
    def parse(cls, body: bytes) -> Self:
        data = _decode(body)
        if not isinstance(data, dict):
            raise RequestError("the body must be a JSON object")
        return cls.of(data)

    @classmethod
    def of(cls, data: Json) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _first_problem(error) from None

    @model_validator(mode="before")
    @classmethod
    def _keep_known_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {}
        for name, value in data.items():
            if value is None or name in cls.ignored:
                continue
            if name in known:
                kept[name] = value
            elif value not in cls.neutral.get(name, ()):
                raise PydanticCustomError("unknown", "this field is not supported", {"name": name})
        return kept


def _decode(body: bytes) -> Any:
    masked = body.replace(rb"\\", b"__").replace(rb"\"", b"__")
    _check_size(masked)
    try:
        return msgspec.json.decode(body)
    except ValueError as error:
        cause = str(error)
    if lone := LONE_SURROGATE.search(masked):  # as from a client that cut a string inside an emoji
        escape = lone[0].decode(errors="replace")
        cause = f"{escape} at byte {lone.start()} is a lone surrogate, only half of a character"
    raise RequestError(f"the body is not valid JSON: {cause}")


def _check_size(masked: bytes) -> None:
    """Decoding is one call that no other thread interrupts, and can take 25 bytes for each."""
    depth = values = 0
    field = b""  # the last string at the top level
    for match in STRING_OR_BRACKET.finditer(masked):
        mark = match[0]
        if mark in (b"]", b"}"):
            depth -= 1
            if depth <= 0:  # where the decoder stops too
                return
            continue
        values += 1
        if mark in (b"[", b"{"):
            depth += 1
        elif depth == 1:
            field = mark
        deepest = MAX_SCHEMA_NESTING if field in SCHEMA_FIELDS else MAX_NESTING
        if depth > deepest:
            problem = f"the body is nested more than {deepest} levels deep"
        elif values > MAX_VALUES:
            problem = f"the body holds more than {MAX_VALUES} strings, arrays and objects"
        else:
            continue
        name = field[1:-1][:80].decode(errors="replace")
        raise FieldError(name, problem) if name else RequestError(problem)


def _first_problem(error: ValidationError) -> FieldError:
    problem = error.errors(include_url=False, include_input=False)[0]
    steps = list(problem["loc"])
    if problem["type"] == "unknown":
        steps.append(problem["ctx"]["name"])
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in steps)
    text = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":  # whose message names one of our classes
        text = "Input should be an object"
    return FieldError(path.removeprefix("."), text)
