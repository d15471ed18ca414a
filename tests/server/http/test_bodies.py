"""Reading a request costs a bounded amount, whatever it holds, and names the first thing wrong."""

import json
import tracemalloc

import pytest

from minispec.api.errors import RequestError
from minispec.config import ServerConfig
from minispec.server.http import body, limits
from minispec.server.http.failures import FieldError
from minispec.server.routes.chat import ChatBody, tool_use
from minispec.server.routes.completions import CompletionBody
from minispec.server.routes.tokenize import DetokenizeBody

HELLO = [{"role": "user", "content": "Hello"}]
MANY = 20_000


def chat(**fields):
    return ChatBody.parse(json.dumps({"messages": HELLO, **fields}).encode())


def nested(levels):
    return {"a": nested(levels - 1)} if levels else 1


def tools(count=1, **function):
    return [{"function": {"name": f"f{index}", **function}} for index in range(count)]


@pytest.mark.parametrize(
    ("schema", "fields", "param"),
    [
        (DetokenizeBody, {"tokens": ["5"] * MANY}, "tokens[0]"),
        (DetokenizeBody, {"tokens": [1, 2] + [0.5] * MANY}, "tokens[2]"),
        (ChatBody, {"messages": [{"from": "a", "value": "b"}] * MANY}, "messages[0].from"),
        (
            ChatBody,
            {"messages": [{"role": "user", "tool_calls": [1] * MANY}]},
            "messages[0].tool_calls[0]",
        ),
        (ChatBody, {"messages": HELLO} | dict.fromkeys(map(str, range(MANY)), 1), "0"),
        (CompletionBody, {"prompt": "", "stop_token_ids": ["x"] * MANY}, "stop_token_ids"),
        (
            CompletionBody,
            {"prompt": "", "logit_bias": dict.fromkeys(range(MANY), "x")},
            "logit_bias",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_validation_stops_at_the_first_error(schema, fields, param):
    with pytest.raises(FieldError) as caught:
        schema.parse(json.dumps(fields).encode())
    assert caught.value.param == param and caught.value.__context__.error_count() == 1


@pytest.mark.parametrize("item", [b"[]", b'"ab"', b'{"from":"a","value":"b"}'])
def test_a_body_of_too_many_values_is_refused_before_it_is_decoded(item, monkeypatch):
    monkeypatch.setattr(body, "MAX_VALUES", 1000)  # tracing every allocation is slow
    text = b'{"model": "m", "tokens": [' + (item + b",") * 500_000 + b"0]}"
    tracemalloc.start()
    with pytest.raises(FieldError, match="^tokens: the body holds more than"):
        DetokenizeBody.parse(text)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(text)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"chat_template_kwargs": dict.fromkeys(range(body.MAX_VALUES), 1)}, "holds more than"),
        ({"chat_template_kwargs": dict.fromkeys(range(257), 1)}, "at most 256 entries"),
        ({"chat_template_kwargs": {"a": [1] * 2**19}}, "bytes of JSON"),
        ({"chat_template_kwargs": nested(32)}, "more than 32 levels"),
        ({"tools": tools(limits.MAX_TOOLS + 1)}, "at most 1024 entries"),
        ({"tools": tools(description="x" * 2**20)}, "bytes of JSON"),
        ({"tools": tools(parameters=nested(61))}, "more than 64 levels"),
        ({"structured_outputs": {"regex": "x" * 2**20}}, "bytes of JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits(fields, cause):
    with pytest.raises(FieldError, match=cause) as caught:
        chat(**fields)
    assert caught.value.param in fields


def test_arguments_in_the_history_are_bounded_too():
    call = {"function": {"name": "f", "arguments": '{"a": [' + "[]," * 2**16 + "0]}"}}
    with pytest.raises(FieldError, match="arguments hold more"):
        chat(messages=[{"role": "assistant", "tool_calls": [call]}] * 3).for_template()


def test_what_people_really_send_is_within_the_limits():
    code = 'if (a["b"]) { return "\\\\"; } [[[[' * 100_000  # no bracket in a string counts
    turn = {"role": "user", "content": [{"type": "text", "text": "Go on"}]}
    messages = [{"role": "user", "content": code}] + [turn] * 10_000
    request = chat(
        messages=messages, tools=tools(512, description="x" * 1000, parameters=nested(9))
    )
    assert request.for_template()[0][0]["content"] == code
    assert chat(tools=tools(parameters=nested(60))).tools
    batch = json.dumps({"prompt": [list(range(4096))] * 128}).encode()
    assert len(CompletionBody.parse(batch).prompts()) == 128


@pytest.mark.parametrize("text", [r"\ud83e", r"a\ud83e b", r"\uDD29", r"\ud83e\udda9\ud83e\n"])
def test_a_lone_surrogate_is_named(text):
    with pytest.raises(RequestError, match=r"\\u(d83e|DD29) at byte \d+ is a lone surrogate"):
        CompletionBody.parse(b'{"prompt": "%s"}' % text.encode())


def test_other_errors_are_not_blamed_on_a_surrogate():
    with pytest.raises(RequestError, match="truncated"):
        CompletionBody.parse(rb'{"prompt": "\ud83e\udda9 \\ud83e')


def test_what_clients_send_back_or_send_along_is_taken():
    function = {"name": "f", "arguments": "", "parsed_arguments": {}}
    answer = {"role": "assistant", "content": None, "annotations": [], "parsed": {"a": 1}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": t} for t in "ab"]},
        answer | {"tool_calls": [{"index": 0, "id": "1", "function": function}]},
        answer | {"refusal": "No.", "tool_calls": [], "reasoning": "Hm."},
    ]
    request = chat(messages=messages, prompt_cache_retention="24h", stop="", top_p=0)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {}}}
    assert request.for_template()[0] == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "assistant", "content": "No.", "refusal": "No."}
        | {"reasoning": "Hm.", "reasoning_content": "Hm."},
    ]
    params = request.params({})
    assert params.greedy and not params.stop


def test_a_models_max_new_tokens_is_the_default_of_chats_only():
    assert chat().params({"max_tokens": 99}).max_tokens == 99
    assert CompletionBody.parse(b'{"prompt": "a"}').params({"max_tokens": 99}).max_tokens == 16


def test_without_a_parser_only_a_forced_call_works():
    with pytest.raises(FieldError, match="--enable-auto-tool-choice and --tool-call-parser"):
        tool_use(chat(tools=tools()), ServerConfig())
    splitter = tool_use(chat(tools=tools(), tool_choice="required"), ServerConfig()).splitters()()
    assert splitter.feed('{"name": "f0", "parameters": {}}', True)[0] == ("call", "f0")
