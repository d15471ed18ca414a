"""Tool loops on the three chat routes, through the real clients and a scripted model."""

import contextlib
import gc
import itertools
import json
from types import SimpleNamespace
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minispec.api.outputs import CompletionOutput, RequestOutput
from minispec.config import EngineConfig, ServerConfig
from minispec.engine.core import Engine
from minispec.server.routes import app
from minispec.server.routes.common.served import ServedModel
from tests.server.http.test_serving import MEMORY, SEQUENCES, LocalServer
from tests.server.routes.test_calls import FRAGMENTS
from tests.support import fuzz
from tests.support.scripted import save_scripted
from tests.support.servers import eventually

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
KEY = "sesame"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
SCHEMAS = {"weather": CITY, "time": {"type": "object"}}
FLAT = [{"type": "function", "name": name, "parameters": each} for name, each in SCHEMAS.items()]
NESTED = [{"function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()]
OWN = [{"name": name, "input_schema": each} for name, each in SCHEMAS.items()]
CALLS = [("weather", {"city": "Zürich"}), ("time", {})]
THOUGHT = "I need both.\n"


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "東京"]
    by_train: bool


def user(text):
    return [{"role": "user", "content": text}]


def asking(path, text, tools=False, limit=100, **fields):
    """The same request in a route's own format."""
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": limit, "tools": FLAT * tools, **fields}
    listed = NESTED if path == CHAT else OWN
    return {"messages": user(text), "max_tokens": limit, "tools": listed * tools, **fields}


@contextlib.contextmanager
def serving(model, **options):
    engine = Engine(EngineConfig(model, dtype="float32", threads=1, num_kv_blocks=256))
    options = {"served_model_name": "tiny", "enable_auto_tool_choice": True, **options}
    server = LocalServer(engine, **options).serve()
    server.http.headers["x-api-key"] = KEY
    yield server
    server.port.signals.first.set()
    server.serving.result()
    server.http.close()
    engine.close()
    gc.unfreeze()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = save_scripted(tmp_path_factory.mktemp("m"))
    with serving(model, tool_call_parser="hermes", reasoning_parser="qwen3", api_key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    model = save_scripted(tmp_path_factory.mktemp("m"), poisoned=True)
    with serving(model, tool_call_parser="qwen3_xml", max_queued_requests=1) as server:
        yield server


def openai_client(server):
    options = {"max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, **options)


def anthropic_client(server, key=KEY):
    options = {"max_retries": 0, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=server.url, api_key=key, **options)


@pytest.fixture(params=["whole", "streamed"])
def respond(request, server):
    def respond(server=server, **fields):
        fields = {"model": "tiny", "temperature": 0, **fields}
        with openai_client(server) as client:
            if request.param == "whole":
                return client.responses.parse(**fields)
            with client.responses.stream(**fields) as stream:
                return list(stream)[-1].response

    return respond


@pytest.fixture(params=["whole", "streamed"])
def message(request, server):
    def message(server=server, **fields):
        fields = {"model": "tiny", "max_tokens": 100, "extra_body": {"temperature": 0}, **fields}
        with anthropic_client(server) as client:
            if request.param == "whole":
                return client.messages.parse(**fields)
            with client.messages.stream(**fields) as stream:
                return stream.get_final_message()

    return message


@pytest.fixture
def prompts(server, monkeypatch):
    """The texts that the engine is given."""
    seen, check = [], server.worker.check
    monkeypatch.setattr(
        server.worker, "check", lambda p, s: seen.append(p["prompt"]) or check(p, s)
    )
    return seen


def history(ids):
    return (
        f"<turn>system: Be brief.<turn>user: Both?<turn>assistant: One moment.({THOUGHT})"
        f"[weather city=Zürich][time]<turn>tool{ids[0]}: Fine!<turn>tool{ids[1]}: Fine!"
        "<turn>assistant!"
    )


def test_a_tool_loop_on_responses(respond, prompts):
    first = respond(instructions="Be brief.", input="Both?", tools=FLAT)
    thought, said, *calls = first.output
    assert (thought.content[0].text, first.output_text) == (THOUGHT, "One moment.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert first.status == "completed" and first.usage.output_tokens_details.reasoning_tokens == 2
    ids = [call.call_id for call in calls]
    results = [{"type": "function_call_output", "call_id": i, "output": "Fine!"} for i in ids]
    items = [*user("Both?"), *first.output, *results]
    second = respond(instructions="Be brief.", input=items, tools=FLAT)
    assert second.output_text == "It is sunny." and second.usage.output_tokens == 3
    assert prompts[-1].endswith(history(ids)) and len(set(ids)) == 2


def test_a_tool_loop_on_messages(message, server, prompts):
    first = message(system="Be brief.", messages=user("Both?"), tools=OWN)
    thought, said, *calls = first.content
    assert (thought.thinking, said.text, first.stop_reason) == (THOUGHT, "One moment.", "tool_use")
    assert [(call.name, call.input) for call in calls] == CALLS and thought.signature
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Fine!"} for c in calls]
    turns = [*user("Both?"), {"role": "assistant", "content": first.content}, *user(results)]
    fields = {"system": [{"type": "text", "text": "Be brief."}], "messages": turns, "tools": OWN}
    second = message(**fields)
    assert ([block.text for block in second.content], second.stop_reason) == (
        ["It is sunny."],
        "end_turn",
    )
    assert prompts[-1].endswith(history([call.id for call in calls]))
    with anthropic_client(server) as client:
        count = client.messages.count_tokens(model="tiny", **fields).input_tokens
    assert count == len(server.worker.tokenizer.encode(prompts[-1], False))
    assert 0 < second.usage.cache_read_input_tokens == count - second.usage.input_tokens


def test_schemas_and_forced_calls_on_responses(respond):
    assert isinstance(respond(input="?", text_format=Trip).output_parsed, Trip)
    tools = [{"type": "function", "name": "trip", "parameters": Trip.model_json_schema()}, *FLAT]
    allowed = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "trip"}],
    }
    for choice in ({"type": "function", "name": "trip"}, allowed):
        call = respond(input="!", tools=tools, tool_choice=choice).output[-1]
        Trip.model_validate_json(call.arguments)
    assert respond(input="!", reasoning={"effort": "low"}).output[0].type == "reasoning"


def test_schemas_forced_calls_stops_and_a_begun_answer_on_messages(message):
    assert isinstance(message(messages=user("?"), output_format=Trip).parsed_output, Trip)
    tools = [{"name": "trip", "input_schema": Trip.model_json_schema()}]
    for choice in ({"type": "tool", "name": "trip"}, {"type": "any"}):
        Trip(**message(messages=user("!"), tools=tools, tool_choice=choice).content[-1].input)
    stopped = message(messages=user("!"), stop_sequences=["sun"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "It is ",
        "stop_sequence",
        "sun",
    )
    begun = [*user("Hi"), {"role": "assistant", "content": "Well!"}]
    assert message(messages=begun).content[0].text == "It is sunny."
    thinking = {"type": "enabled", "budget_tokens": 1024}
    assert message(messages=user("!"), thinking=thinking).content[0].thinking == THOUGHT


def test_a_call_that_is_cut_short_says_so_and_spoils_no_later_turn(
    server, respond, message, prompts
):
    cut = respond(input="?", tools=FLAT, max_output_tokens=8)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (cut.output[-1].arguments, cut.output[-1].status) == ('{"city": "Zür', "incomplete")
    assert respond(input=[*cut.output, *user("!")], tools=FLAT).output_text == "It is sunny."
    assert '[weather INVALID_JSON={"city": "Zür]' in prompts[-1]
    cut = message(messages=user("?"), tools=OWN, max_tokens=8)
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {})
    [choice] = server.post(CHAT, **asking(CHAT, "?", True, 8), temperature=0).json()["choices"]
    assert choice["finish_reason"] == "length" and choice["message"]["tool_calls"]
    assert server.post(CHAT, messages=[choice["message"], *user("!")], max_tokens=1).is_success


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"content": [{"type": "thinking", "thinking": "Hm", "signature": "x"}, "A"]}, "A(Hm)"),
        ({"content": [{"type": "reasoning", "text": "Hm"}, "A"]}, "A(Hm)"),
        ({"content": [{"type": "reasoning", "summary": []}, {"type": "redacted_thinking"}]}, ""),
        *(
            ({"tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}, shown)
            for arguments, shown in [
                ("null", "[f]"),
                (json.dumps('{"a": 1}'), "[f a=1]"),
                ("[1]", "[f INVALID_JSON=[1]]"),
                ("[" * 5000, f"[f INVALID_JSON={'[' * 5000}]"),
            ]
        ),
    ],
    ids=range(7),
)
def test_what_a_past_turn_may_hold(server, fields, shown):
    tokens = server.post("/tokenize", messages=[{"role": "assistant", **fields}, *user("!")]).json()
    assert f"assistant: {shown}<turn>" in server.worker.tokenizer.decode(tokens["tokens"])


def test_a_chat_streams_a_calls_name_first_and_counts_its_thought(server):
    fields = asking(CHAT, "?", True, ignore_eos=False, stream_options={"include_usage": True})
    chunks = list(server.stream(CHAT, **fields))
    first, *rest = [c for k in chunks[:-1] for c in k["choices"][0]["delta"].get("tool_calls", ())]
    assert first["function"]["name"] == "weather" and first["id"]
    assert all("id" not in call for call in rest if call["index"] == 0)
    whole = server.post(CHAT, **fields, temperature=0, return_token_ids=True).json()
    for usage in (chunks[-1]["usage"], whole["usage"]):
        assert usage["completion_tokens_details"] == {"reasoning_tokens": 2}
    at_top = [chunk.get("prompt_token_ids") for chunk in chunks]
    assert at_top == [whole["prompt_token_ids"]] + [None] * (len(chunks) - 1)


def test_vllms_defaults_may_be_spelt_out(server):
    shared = {"spaces_between_special_tokens": True, "return_tokens_as_token_ids": False}
    shared |= {"add_special_tokens": False, "echo": False, "temperature": 0}
    assert server.post(prompt="!", **shared).is_success
    for included in (True, False):
        answer = server.post(
            CHAT, messages=user("?"), include_reasoning=included, verbosity="low", **shared
        )
        assert answer.json()["choices"][0]["message"]["reasoning"] == (
            THOUGHT if included else None
        )
    assert server.post(CHAT, messages=user("?"), echo=True).status_code == 400


def test_qwen3_coders_calls(coder, respond, message):
    [call] = respond(coder, input="&", tools=FLAT).output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "San José"})
    assert message(coder, messages=user("&"), tools=OWN).content[0].input == {"city": "San José"}
    tools = [{"name": "trip", "input_schema": Trip.model_json_schema(), "strict": True}]
    Trip(
        **message(coder, messages=user("!"), tools=tools, tool_choice={"type": "any"})
        .content[0]
        .input
    )


@pytest.mark.parametrize(
    ("template", "parser", "advice"),
    [
        ("<tool_call>\n<function=", "hermes", "qwen3_coder"),
        ("<tool_call>\n<function=", "qwen3_xml", None),
        ('<tool_call>\n{"name"', "llama3_json", "hermes"),
        ("Environment: ipython", "hermes", "llama3_json"),
        ("no tools", "hermes", None),
    ],
)
def test_a_warning_when_the_template_and_the_parser_disagree(
    server, monkeypatch, caplog, template, parser, advice
):
    monkeypatch.setattr(server.worker.tokenizer.hf, "chat_template", template)
    app.create_app(server.worker, ServerConfig(tool_call_parser=parser))
    assert [each.split()[-1] for each in caplog.messages] == [advice] * bool(advice)


IMAGE = {"type": "image", "source": {"type": "base64", "data": ""}}
UNIQUE = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}


@pytest.mark.parametrize(
    ("path", "fields", "start"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id: this server stores"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0]: an item_ref"),
        (RESPONSES, {"input": [{"type": "web_search_call"}]}, "input[0]: this item of type 'web_"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0]: this tool of type 'web_search"),
        (RESPONSES, {"tools": [{"type": "function"}]}, "tools[0].name: Field required"),
        (RESPONSES, {"input": user([{"type": "input_image"}])}, "input: 'input_image' content"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens: must be at least 1"),
        (RESPONSES, {"text": {"format": UNIQUE}}, "text.format: cannot enforce"),
        (RESPONSES, {"background": True}, "background: this field is not supported"),
        (RESPONSES, {"input": "x" * 5000}, "input: this model's maximum context length"),
        (RESPONSES, {"tools": FLAT * 513}, "tools: at most 1024"),
        (MESSAGES, {"max_tokens": None}, "max_tokens: Field required"),
        (MESSAGES, {"messages": user([IMAGE])}, "messages[0].content: this block of type 'image'"),
        (MESSAGES, {"tools": [{"type": "bash_20250124"}]}, "tools[0]: this tool of type 'bash_"),
        (MESSAGES, {"stop_sequences": ["a"] * 65}, "stop_sequences: at most 64"),
        (MESSAGES, {"output_config": {"format": UNIQUE}}, "output_config.format: cannot enforce"),
        (MESSAGES, {"messages": user("x" * 5000)}, "prompt is too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_routes_own_field(server, path, fields, start):
    answer = server.post(path, **asking(path, "!") | fields)
    assert answer.status_code == 400 and answer.json()["error"]["message"].startswith(start)
    fuzz.check_answer(path, answer)


def test_anthropics_errors_and_key(server, coder, message):
    with (
        anthropic_client(server, "wrong") as client,
        pytest.raises(anthropic.AuthenticationError) as caught,
    ):
        client.messages.create(model="tiny", **asking(MESSAGES, "!"))
    assert caught.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        message(model="other", messages=user("!"))
    with pytest.raises(anthropic.APIStatusError, match="not finite") as caught:
        message(coder, messages=user("~"))
    assert caught.value.body["error"]["type"] == "api_error"
    server.port.gate.state = "draining"
    refused = server.post(MESSAGES, **asking(MESSAGES, "!"))
    server.port.gate.state = "ok"
    assert anthropic.types.ErrorResponse(**refused.json()).error.type == "overloaded_error"


def test_a_response_that_fails(coder, respond):
    with pytest.raises(openai.APIError, match="not finite"):
        respond(coder, input="~")
    text = coder.post(RESPONSES, input="~", stream=True, temperature=0).text
    *_, error, failed = fuzz.typed_events(RESPONSES, text)
    assert error["type"] == "error" and failed["response"]["error"]["code"] == "server_error"


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_the_budget_and_cancelling_apply(coder, path, monkeypatch):
    coder.wait_until_empty()
    monkeypatch.setattr(coder.engine, "has_unfinished_requests", lambda: False)  # so it is slow
    aborts = coder.engine.stats.finished["abort"]
    endless = asking(path, "!", limit=1000, stream=True, ignore_eos=True)
    with coder.http.stream("POST", coder.url + path, json=endless) as stream:
        lines = stream.iter_lines()
        next(lines)
        refused = coder.post(path, **asking(path, "!"))
        assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
    eventually(lambda: coder.metric(MEMORY) == coder.metric(SEQUENCES) == 0)
    assert coder.engine.stats.finished["abort"] == aborts + 1


def chat_blocks(deltas):
    texts = ["".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning", "content")]
    calls = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if "id" in call:
            calls.append([call["function"]["name"], ""])
        calls[call.get("index", -1)][1] += call["function"]["arguments"]
    return texts, calls


def joined(events):
    """The whole answer's blocks, from the deltas alone."""
    blocks = []
    for event in events:
        if opened := event.get("content_block") or (
            "item.added" in event["type"] and event["item"]
        ):
            blocks.append([opened["type"], opened.get("name"), ""])
        elif isinstance(delta := event.get("delta"), str):
            blocks[event["output_index"]][2] += delta
        elif event["type"] == "content_block_delta":
            keys = ("text", "thinking", "partial_json")
            blocks[event["index"]][2] += "".join(delta.get(key, "") for key in keys)
    return blocks


def same_block(streamed, whole):
    kind, name, text = streamed
    assert (kind, name) == (whole["type"], whole.get("name"))
    if kind != "tool_use":
        own = whole["content"][0] if "content" in whole else whole
        assert [text] == [own[key] for key in ("text", "thinking", "arguments") if key in own]
    with contextlib.suppress(ValueError):
        assert kind != "tool_use" or whole["input"] == json.loads(text)


@pytest.mark.parametrize("parser", ["hermes", "llama3_json", "qwen3_coder"])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@settings(max_examples=40)
@given(text=st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join), data=st.data())
def test_streamed_pieces_add_up_to_the_whole_answer(server, path, parser, text, data):
    options = {"tool_call_parser": parser, "reasoning_parser": "qwen3"}
    served = ServedModel(server.worker, ServerConfig(enable_auto_tool_choice=True, **options))
    fields = json.loads(json.dumps(asking(path, "!", True)).replace("weather", "f"))
    reason = data.draw(st.sampled_from(["stop", "length"]))

    def writer(stream):
        body, claim = json.dumps(fields | {"stream": stream}), SimpleNamespace(queue=id)
        return app.POST[path](served, body.encode(), claim).writer

    finished = RequestOutput("", "", [1], [CompletionOutput(0, [1], [text], None, reason)])
    whole = json.loads(b"".join(writer(False).whole_pieces([finished])))

    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    streamer, output, sent = writer(True), CompletionOutput(0), b""
    for start, end in itertools.pairwise([0, *cuts, None]):
        output.pieces.append(text[start:end]), output.token_ids.append(1)
        output.finish_reason = reason if end is None else None
        sent += b"".join(streamer.stream_pieces([RequestOutput("", "", [1], [output])]))
    assert streamer.done
    if path == CHAT:
        choices = [json.loads(each)["choices"][0] for each in sent.split(b"data: ")[1:]]
        [choice] = whole["choices"]
        assert chat_blocks([each["delta"] for each in choices]) == chat_blocks([choice["message"]])
        assert choices[-1]["finish_reason"] == choice["finish_reason"]
        return
    fuzz.TYPES[path][0].model_validate(whole, strict=True)
    events = fuzz.typed_events(path, sent.decode())
    for pair in zip(joined(events), whole.get("output") or whole["content"], strict=True):
        same_block(*pair)
    if path == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert events[-1]["response"]["status"] == whole["status"]
    else:
        assert events[-2]["delta"]["stop_reason"] == whole["stop_reason"]
