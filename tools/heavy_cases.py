"""The requests that `tools.heavy_requests` sends: known offenders, and others at each limit."""

import itertools
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minispec.engine.text.grammar_source import MAX_SOURCE_BYTES
from minispec.server.http.body import MAX_VALUES
from minispec.server.http.limits import (
    MAX_BODY_BYTES,
    MAX_COMMAS,
    MAX_DETOKENIZED,
    MAX_FIELD_BYTES,
    MAX_LISTED_TOKENS,
    MAX_LOGPROBS,
    MAX_N,
    MAX_PROMPTS,
    MAX_STOP_CHARACTERS,
    MAX_STOP_STRINGS,
    MAX_TEXT_BYTES,
    MAX_TOOLS,
    MAX_TOTAL_LOGPROBS,
    USUAL_CONTEXT,
)

VOCAB = 4200  # room for the most entries of `logit_bias`
CONTEXT = USUAL_CONTEXT
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
LENGTHS = {**dict.fromkeys([TEXT, CHAT, MESSAGES], "max_tokens"), RESPONSES: "max_output_tokens"}
ROOM = MAX_BODY_BYTES - 1000  # for one field
HELLO = [{"role": "user", "content": "Hello"}]
BIAS = {str(token): 0.5 for token in range(MAX_LISTED_TOKENS)}
PAST_CALL = {"type": "function_call", "call_id": "a", "name": "tool0", "arguments": "{"}
USE, RESULT = (
    {"type": "tool_use", "id": "a", "name": "f"},
    {"type": "tool_result", "tool_use_id": "a"},
)
SAID = "("  # all that the simulated device says
NEAR_STOPS = [SAID * (MAX_STOP_CHARACTERS - 1) + "x"]
NEAR_STOPS += [SAID + "x" * (MAX_STOP_CHARACTERS - 1)] * (MAX_STOP_STRINGS - 1)
NGRAM = ("--spec-method=ngram",)
CODER = ("--tool-call-parser=qwen3_coder",)
NUMBERS = itertools.count(1001)  # so that no grammar's trial is remembered from before
MOST_SCORED = MAX_TOTAL_LOGPROBS // (MAX_LOGPROBS + 1)


@dataclass(frozen=True)
class Case:
    name: str
    status: int | None  # when it is sent alone; None if its client reads no answer
    path: str
    fields: Callable[[], dict[str, Any]]
    copies: int = 1  # that count as one request
    leaves_after_s: float | None = None
    chunk_bytes: int | None = None  # of a chunked body
    beside_grammars: bool = False  # whether others' known and new grammars are timed meanwhile
    flags: tuple[str, ...] = ()  # of the server

    def message(self) -> bytes:
        generates = {LENGTHS[self.path]: 4, "temperature": 0} if self.path in LENGTHS else {}
        fields = generates | self.fields()
        body = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
        framing = f"Content-Length: {len(body)}"
        if size := self.chunk_bytes:
            parts = (body[at : at + size] for at in range(0, len(body), size))
            body = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (*parts, b""))
            framing = "Transfer-Encoding: chunked"
        return f"POST {self.path} HTTP/1.1\r\nHost: localhost\r\n{framing}\r\n\r\n".encode() + body


def ids(count: int, first: int = 0) -> list[int]:
    return [3 + (first + index * 11) % (VOCAB - 3) for index in range(count)]


def unrepeated(count: int) -> list[int]:
    """Hardly a pair of these tokens occurs twice."""
    return random.Random(0).choices(range(3, VOCAB), k=count)


def chat(**fields: Any) -> dict[str, Any]:
    return {"messages": HELLO, **fields}


def form(n: int = 1, **structured_outputs: Any) -> dict[str, Any]:
    return {"prompt": "Hi", "n": n, "max_tokens": 32, "structured_outputs": structured_outputs}


def record(fields: int) -> dict[str, Any]:
    properties = {f"field{index}": {"type": "string"} for index in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def tools(count: int, **function: Any) -> list[dict[str, Any]]:
    return [{"function": {"name": f"tool{index}", **function}} for index in range(count)]


def calls(count: int, arguments: Any) -> list[dict[str, Any]]:
    call = {"id": "a", "function": {"name": "tool0", "arguments": json.dumps(arguments)}}
    return [*HELLO, {"role": "assistant", "tool_calls": [call] * count}]


def flat_tools(count: int, **function: Any) -> list[dict[str, Any]]:
    return [{"type": "function", **tool["function"]} for tool in tools(count, **function)]


def referring(count: int, keyword: str, definition: Any) -> dict[str, Any]:
    """Its properties all use one large definition."""
    reference = {"$ref": "#/$defs/a"}
    each = {keyword: [reference] * 2 if keyword.endswith("Of") else reference}
    return {"properties": {f"p{n}": each for n in range(count)}, "$defs": {"a": definition}}


def rule_chain(length: int) -> str:
    rules = [f'r{index}: "a" r{index + 1}' for index in range(length)]
    return "\n".join(["start: r0", *rules, f'r{length}: "a"'])


def nested(levels: int, value: Any) -> Any:
    return nested(levels - 1, [value]) if levels else value


def after_each_message(**kwargs: Any) -> dict[str, Any]:
    return {"messages": HELLO * 1000, "chat_template_kwargs": kwargs}


def widest(**fields: Any) -> dict[str, Any]:
    return {"n": MAX_N, "max_tokens": 320, "ignore_eos": True, **fields}


CASES = [
    # Bodies
    Case("a million strings as tokens", 400, "/detokenize", lambda: {"tokens": ["5"] * 10**6}),
    Case(
        "16 MiB of from/value messages",
        400,
        CHAT,
        lambda: {"messages": [{"from": "human", "value": "Hi"}] * (ROOM // 30)},
    ),
    Case(
        "a million chat_template_kwargs",
        400,
        CHAT,
        lambda: chat(chat_template_kwargs={f"k{index}": 1 for index in range(10**6)}),
    ),
    Case("16 MiB of empty lists", 400, TEXT, lambda: {"prompt": [[]] * (ROOM // 3)}),
    Case("16 MiB of zeros", 400, TEXT, lambda: {"prompt": [0] * (ROOM // 2)}),
    Case("the most numbers", 400, TEXT, lambda: {"prompt": [0.5] * (MAX_COMMAS - 1000)}),
    Case(
        "16 MiB of text with an emoji",
        400,
        CHAT,
        lambda: {"messages": [{"role": "user", "content": "🦩" + "x" * ROOM}]},
    ),
    Case(
        "16 MiB in an ignored field",
        200,
        TEXT,
        lambda: {"prompt": "Hi", "user": "\n" * (ROOM // 2)},
    ),
    Case("the most messages", 400, CHAT, lambda: {"messages": HELLO * (MAX_VALUES // 5 - 10)}),
    Case(
        "a body in chunks of one byte",
        200,
        TEXT,
        lambda: {"prompt": "Hi", "user": "x" * 50_000},
        chunk_bytes=1,
    ),
    # Chat templates
    Case(
        "a 1 MB eos_token after 1,000 messages",
        400,
        CHAT,
        lambda: after_each_message(ends_turns=True, eos_token="x" * 10**6),
    ),
    Case(
        "a 1 MB argument after 1,000 messages",
        400,
        CHAT,
        lambda: after_each_message(separator="x" * 10**6),
    ),
    Case(
        "nested tools under tojson(indent=4)",
        400,
        CHAT,
        lambda: chat(
            tools=tools(1, parameters={"default": nested(55, [0] * (MAX_FIELD_BYTES // 2 - 1000))}),
            chat_template_kwargs={"tool_indent": 4},
        ),
    ),
    # Tokenizing
    Case("15 MiB to tokenize", 400, "/tokenize", lambda: {"prompt": "a\n" * (5 * 2**20)}),
    Case(
        "the longest text to tokenize",
        200,
        "/tokenize",
        lambda: {"prompt": "a\n" * (MAX_TEXT_BYTES // 2)},
    ),
    Case(
        "the most tokens to detokenize",
        200,
        "/detokenize",
        lambda: {"tokens": [2] * MAX_DETOKENIZED},
    ),
    Case(
        "the longest text, truncated",
        200,
        TEXT,
        lambda: {"prompt": "a\n" * (MAX_TEXT_BYTES // 2), "truncate_prompt_tokens": -1},
    ),
    # Prompts and sequences
    Case(
        "a full context",
        200,
        CHAT,
        lambda: {"messages": [{"role": "user", "content": "word " * (CONTEXT // 5 - 10)}]},
    ),
    Case(
        "a full context of special tokens, n 128",
        200,
        TEXT,
        lambda: {"prompt": [2] * (CONTEXT - 4), "n": MAX_N},
    ),
    Case(
        "a full context, n 128, echoed and penalised",
        200,
        TEXT,
        lambda: {
            "prompt": ids(CONTEXT - 4),
            "n": MAX_N,
            "echo": True,
            "return_token_ids": True,
            "repetition_penalty": 1.1,
        },
    ),
    Case(
        "the most token ids, in 2,048 prompts",
        200,
        TEXT,
        lambda: {"prompt": [ids(1020, first) for first in range(MAX_PROMPTS)]},
    ),
    Case(
        "4,094 streamed sequences",
        200,
        TEXT,
        lambda: {"prompt": ["Hi"] * (MAX_PROMPTS - 1), "n": 2, "stream": True, "max_tokens": 16},
    ),
    Case(
        "40 of 2,048 prompts with the most logit_bias, then gone",
        None,
        TEXT,
        lambda: {"prompt": ["Hi"] * MAX_PROMPTS, "logit_bias": BIAS},
        copies=40,
        leaves_after_s=0.5,
    ),
    Case(
        "768 sequences with the most logit_bias",
        200,
        TEXT,
        lambda: {"prompt": ["Hi"] * 6, "n": MAX_N, "logit_bias": BIAS},
    ),
    Case(
        "the most stop tokens",
        200,
        TEXT,
        lambda: {
            "prompt": ["Hi"] * 3,
            "n": MAX_N,
            "min_tokens": 4,
            "stop_token_ids": list(range(MAX_LISTED_TOKENS)),
        },
    ),
    Case(
        "the most stop strings, on a run of their first letter",
        None,
        TEXT,
        lambda: widest(prompt="Hi", max_tokens=2 * MAX_STOP_CHARACTERS, stop=NEAR_STOPS),
        leaves_after_s=10,
    ),
    # Logprobs
    Case(
        "streamed echo, n 128, logprobs 100",
        200,
        TEXT,
        lambda: widest(prompt=ids(320), max_tokens=1, echo=True, logprobs=100, stream=True),
    ),
    Case(
        "a chat with n 128, top_logprobs 100",
        200,
        CHAT,
        lambda: chat(**widest(logprobs=True, top_logprobs=100)),
    ),
    Case(
        "the same, streamed and never read",
        None,
        CHAT,
        lambda: chat(**widest(logprobs=True, top_logprobs=100, stream=True)),
        leaves_after_s=4,
    ),
    Case(
        "the most prompt_logprobs",
        200,
        TEXT,
        lambda: {"prompt": ids(MOST_SCORED), "prompt_logprobs": MAX_LOGPROBS},
    ),
    Case(
        "lm-eval: 16 prompts of 2,048 scored",
        200,
        TEXT,
        lambda: {"prompt": [ids(2048, first) for first in range(16)], "echo": True, "logprobs": 1},
    ),
    # Tools
    Case(
        "the most tools, forced",
        200,
        CHAT,
        lambda: chat(tools=tools(MAX_TOOLS), tool_choice="required"),
    ),
    Case(
        "128 strict tools, n 128",
        200,
        CHAT,
        lambda: chat(
            tools=tools(128, strict=True, parameters=record(8)),
            tool_choice="required",
            n=MAX_N,
            max_tokens=32,
        ),
    ),
    Case(
        "1 MiB of tools",
        400,
        CHAT,
        lambda: chat(tools=tools(MAX_TOOLS, parameters=record(MAX_FIELD_BYTES // MAX_TOOLS // 42))),
    ),
    Case(
        "the most calls in the history",
        400,
        CHAT,
        lambda: {"messages": calls(MAX_VALUES // 10, {"a": 1})},
    ),
    Case(
        "the most values in a call's arguments",
        400,
        CHAT,
        lambda: {"messages": calls(1, {"a": [[]] * (MAX_VALUES // 2 - 10)})},
    ),
    # Responses and Messages
    Case(
        "responses: the most items",
        400,
        RESPONSES,
        lambda: {"input": HELLO * (MAX_VALUES // 5 - 10)},
    ),
    Case(
        "responses: the most calls in one turn",
        400,
        RESPONSES,
        lambda: {"input": [PAST_CALL] * (MAX_VALUES // 9 - 10)},
    ),
    Case(
        "responses: 16 MiB of instructions",
        400,
        RESPONSES,
        lambda: {"input": "Hi", "instructions": "🦩" + "x" * ROOM},
    ),
    Case(
        "responses: the most tools, echoed in a stream",
        200,
        RESPONSES,
        lambda: {"input": "Hi", "tools": flat_tools(MAX_TOOLS), "stream": True},
    ),
    Case(
        "responses: a full context, streamed",
        200,
        RESPONSES,
        lambda: {"input": "word " * (CONTEXT // 5 - 10), "stream": True},
    ),
    Case(
        "messages: the most results in one turn",
        400,
        MESSAGES,
        lambda: {"messages": [{"role": "user", "content": [RESULT] * (MAX_VALUES // 5 - 10)}]},
    ),
    Case(
        "messages: the most numbers in a call's input",
        400,
        MESSAGES,
        lambda: {
            "messages": [
                {
                    "role": "assistant",
                    "content": [USE | {"input": {"a": [0.5] * (MAX_COMMAS - 1000)}}],
                }
            ]
        },
    ),
    Case(
        "messages: the longest text to count",
        200,
        f"{MESSAGES}/count_tokens",
        lambda: {"messages": [{"role": "user", "content": "a\n" * (MAX_TEXT_BYTES // 2 - 100)}]},
    ),
    Case(
        "messages: the most tools, forced",
        200,
        MESSAGES,
        lambda: chat(
            tools=[{"name": f"tool{n}", "input_schema": {}} for n in range(MAX_TOOLS)],
            tool_choice={"type": "any"},
        ),
    ),
    Case(
        "qwen3_coder: 128 strict tools, n 128",
        200,
        CHAT,
        lambda: chat(
            tools=tools(128, strict=True, parameters=record(8)),
            tool_choice="required",
            n=MAX_N,
            max_tokens=32,
        ),
        flags=CODER,
    ),
    Case(
        "qwen3_coder: arguments that share many options",
        200,
        CHAT,
        lambda: chat(
            tools=tools(
                1, parameters=referring(1500, "anyOf", {"anyOf": [{"$ref": "#/$defs/a"}] * 40})
            )
        ),
        flags=CODER,
    ),
    # Grammars
    Case(
        "a schema whose names multiply",
        400,
        TEXT,
        lambda: form(
            json=referring(4000, "propertyNames", {"enum": list(map(str, range(20_000)))})
        ),
    ),
    Case(
        "a pattern of open brackets", 400, TEXT, lambda: form(json={"pattern": "[[:\\p{" * 50_000})
    ),
    Case("a regex that explodes", 400, TEXT, lambda: form(regex="((a{1000}){1000}){1000}")),
    Case(
        "ten regexes that explode, beside others' grammars",
        400,
        TEXT,
        lambda: form(regex=f"((a{{1000}}){{1000}}){{{next(NUMBERS)}}}"),
        copies=10,
        beside_grammars=True,
    ),
    Case("a regex whose masks are slow", 400, TEXT, lambda: form(regex="[xy]a{1000000}")),
    Case(
        "a long forced run, n 128",
        None,
        TEXT,
        lambda: form(MAX_N, regex="[xy]a{20000}"),
        leaves_after_s=3,
    ),
    Case("a chain of 10,000 rules", 400, TEXT, lambda: form(grammar=rule_chain(10_000))),
    Case(
        "20,000 choices, n 128",
        200,
        TEXT,
        lambda: form(MAX_N, choice=[f"choice {index}" for index in range(20_000)]),
    ),
    Case("the largest schema", 400, TEXT, lambda: form(json=record(MAX_SOURCE_BYTES // 52))),
    Case("a schema of 1,000 fields, n 128", 200, TEXT, lambda: form(MAX_N, json=record(1000))),
    Case(
        "a schema for 2,048 prompts",
        200,
        TEXT,
        lambda: form(json=record(8)) | {"prompt": ["Hi"] * MAX_PROMPTS, "max_tokens": 8},
    ),
    # Speculation
    Case(
        "ngram: 32,768 tokens, n 64",
        200,
        TEXT,
        lambda: {"prompt": unrepeated(2**15), "n": 64, "max_tokens": 32},
        flags=NGRAM,
    ),
    Case(
        "ngram: a full context, n 128",
        200,
        TEXT,
        lambda: {"prompt": unrepeated(CONTEXT - 32), "n": MAX_N, "max_tokens": 32},
        flags=NGRAM,
    ),
]
