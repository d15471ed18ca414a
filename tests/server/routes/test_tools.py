"""Tools, response formats and reasoning, through the `openai` client and a scripted model."""

import json
from pathlib import Path
from typing import Literal
from unittest import mock

import openai
import pydantic
import pytest

from tests.support import fuzz
from tests.support.scripted import FLAGS, SCRIPTS, TAGS, save_scripted
from tests.support.servers import Server

CHAT = "/v1/chat/completions"
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
TIME = {"type": "function", "function": {"name": "time", "description": "Now."}}
TOOLS = [WEATHER, TIME]


class Trip(pydantic.BaseModel):
    """Nothing that the model would say by itself, and short whatever it does say."""

    city: Literal["Oslo", "東京"]
    by_train: bool


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    sound, poisoned = (save_scripted(tmp_path_factory.mktemp("m"), each) for each in (False, True))
    with (
        Server("target", sound, *FLAGS["hermes"]) as qwen,
        Server("target", poisoned, *FLAGS["llama3_json"]) as llama,
    ):
        yield qwen, llama


@pytest.fixture(scope="module")
def special(tmp_path_factory):
    """Its tags are special tokens, and its template has no place for tools."""
    scripts = {
        "?": ["<think>", "Question: hm", "<turn>", "</think>", "\n\nYes.", "<s>", " Question: why"],
        "%": ["<tool_call>"],
        '"': ['limit": 20', ', "offset": 100', "}}\n", "</tool_call>"],  # after a forced `{"`
    }
    with mock.patch.dict(SCRIPTS, scripts, clear=True):
        folder = Path(save_scripted(tmp_path_factory.mktemp("special")))
    saved = json.loads((folder / "tokenizer.json").read_text())
    for token in saved["added_tokens"]:
        token["special"] |= token["content"] in TAGS
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    template = "{{ messages[-1].content }}{% if enable_thinking %}<think>{% endif %}"
    with Server("target", str(folder), *FLAGS["hermes"], "--chat-template", template) as server:
        yield server


@pytest.fixture
def server(servers):
    return servers[0]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    """The first choice of an answer. The client itself puts a stream's chunks together."""

    def ask(messages, server=server, **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        fields = {"model": "tiny", "messages": messages, "temperature": 0, **fields}
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
            completions = client.chat.completions
            if request.param == "streamed":
                with completions.stream(**fields) as stream:
                    return stream.until_done().current_completion_snapshot.choices[0]
            strict = any("strict" in tool["function"] for tool in fields.get("tools", ()))
            parse = strict or isinstance(fields.get("response_format"), type)
            return (completions.parse if parse else completions.create)(**fields).choices[0]

    return ask


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def prompt_of(server, **fields):
    tokens = server.post("/tokenize", **fields).json()["tokens"]
    return server.post("/detokenize", tokens=tokens).json()["prompt"]


def test_a_tool_loop(ask):
    messages = [{"role": "user", "content": "Weather and time?"}]
    first = ask(messages, tools=TOOLS)
    assert (first.message.reasoning, first.message.content) == ("I need both.\n", "One moment.")
    assert calls_of(first) == [("weather", {"city": "Zürich"}), ("time", {})]
    assert first.finish_reason == "tool_calls"
    assert len({call.id for call in first.message.tool_calls}) == 2
    messages.append(first.message)
    for call in first.message.tool_calls:
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "Fine!"})
    second = ask(messages, tools=TOOLS)
    assert (second.message.content, second.finish_reason) == ("It is sunny.", "stop")
    assert calls_of(second) == []


def test_the_template_gets_tools_effort_and_arguments_as_objects(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "4"}]},
    ]
    fields = {"messages": messages, "tools": TOOLS, "reasoning_effort": "low"}
    prompt = prompt_of(server, **fields)
    assert prompt == (
        f"<turn>tools: {json.dumps(TOOLS)}<turn>effort: low<turn>assistant: [f a=é]<turn>tool1: 4"
        "<turn>assistant4<think>"
    )
    answer = server.post(CHAT, **fields, max_tokens=1, return_token_ids=True).json()
    assert answer["prompt_token_ids"] == server.post("/tokenize", **fields).json()["tokens"]
    assert "<think>" not in prompt_of(server, **fields | {"reasoning_effort": "none"})


def test_llamas_format(ask, servers):
    choice = ask("Weather%", server=servers[1], tools=TOOLS)
    assert (calls_of(choice), choice.message.content) == ([("weather", {"city": "Oslo"})], None)
    assert ask("Hi!", server=servers[1], tools=TOOLS).message.content == "It is sunny."


def test_a_call_that_does_not_parse_or_is_cut_before_its_arguments_is_content(ask):
    choice = ask("#", tools=TOOLS)
    assert choice.message.content == '<tool_call>\n{"name": "weather", oops}\n</tool_call>'
    assert (calls_of(choice), choice.finish_reason) == ([], "stop")
    choice = ask("?", tools=TOOLS, max_tokens=7)
    assert choice.message.content == 'One moment.\n<tool_call>\n{"name": "weather", '
    assert (calls_of(choice), choice.finish_reason) == ([], "length")


def test_tool_choice_none_returns_no_call(ask):
    choice = ask("?", tools=TOOLS, tool_choice="none")
    assert calls_of(choice) == [] and "<tool_call>" in choice.message.content


@pytest.mark.parametrize("which", [0, 1], ids=["hermes", "llama3_json"])
def test_a_call_is_forced_from_a_model_that_would_chat(ask, servers, which):
    tools = [
        TIME | {"function": {"name": "time", "strict": True}},
        openai.pydantic_function_tool(Trip),
    ]
    named = {"type": "function", "function": {"name": "Trip"}}
    choice = ask("Hi!", server=servers[which], tools=tools, tool_choice=named)
    [call] = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Trip) and not choice.message.content
    choice = ask("Hi!", server=servers[which], tools=[TIME], tool_choice="required")
    assert (calls_of(choice), choice.finish_reason) == ([("time", {})], "tool_calls")


def test_strict_binds_a_call_that_the_model_chooses_to_make(ask):
    tools = [openai.pydantic_function_tool(Trip, name="weather")]
    choice = ask("?", tools=tools, parallel_tool_calls=False)
    [call] = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Trip)
    assert (choice.message.reasoning, choice.message.content) == ("I need both.\n", "One moment.")
    assert ask("Hi!", tools=tools).message.content == "It is sunny."


@pytest.mark.parametrize(
    ("text", "fields", "reasoning"),
    [
        ("Hi!", {}, None),
        ("?", {}, "I need both.\n"),
        ("!", {"reasoning_effort": "high"}, "I need both.\n"),
    ],
    ids=["no thought", "the model opens it", "the prompt opens it"],
)
def test_parse_gives_the_object_after_the_thought(ask, text, fields, reasoning):
    message = ask(text, response_format=Trip, **fields).message
    assert isinstance(message.parsed, Trip) and message.reasoning == reasoning


def test_structured_outputs_and_json_object_on_both_routes(server, ask):
    form = {"structured_outputs": {"choice": ["yes", "no"]}}
    assert ask("Hi!", extra_body=form).message.content in ("yes", "no")
    assert server.post(prompt="Hi!", **form).json()["choices"][0]["text"] in ("yes", "no")
    bias = {server.post("/tokenize", prompt="}").json()["tokens"][0]: 20}
    choice = ask("Hi!", response_format={"type": "json_object"}, logit_bias=bias)
    assert json.loads(choice.message.content) == {}


@pytest.mark.parametrize(
    ("begun", "reasoning", "content"),
    [
        ("<think>\nMaybe!", "It is sunny.", ""),
        ("<think>\nok\n</think>\n\nI pick!", None, "It is sunny."),
    ],
)
def test_a_continued_message_goes_on_where_it_was(ask, begun, reasoning, content):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": begun}]
    message = ask(messages, extra_body={"continue_final_message": True}).message
    assert (message.reasoning, message.content) == (reasoning, content)


@pytest.mark.parametrize("effort", ["none", "high"], ids=["by the model", "by the prompt"])
def test_a_thought_between_special_tags_ends_at_its_tag_and_at_no_stop_string(ask, special, effort):
    message = ask("?", server=special, reasoning_effort=effort).message
    assert (message.reasoning, message.content) == ("Question: hm", "Yes. Question: why")
    message = ask("?", server=special, reasoning_effort=effort, stop=["Question:", "\n"]).message
    assert (message.reasoning, message.content) == ("Question: hm", "Yes. ")


def test_a_stop_string_ends_an_answer_without_a_thought(ask):
    assert ask("!", stop=["sun"]).message.content == "It is "


def test_a_forced_call_keeps_arguments_that_come_out_of_order(ask, special):
    listed = {"properties": {"offset": {"type": "integer"}, "limit": {"type": "integer"}}}
    tools = function(name="page", parameters=listed)
    choice = ask("%", server=special, tools=tools, tool_choice="required")
    assert calls_of(choice) == [("page", {"limit": 20, "offset": 100})]


def test_tools_that_the_model_would_never_see_are_refused(ask, special):
    with pytest.raises(openai.BadRequestError, match="does not show them") as caught:
        ask("?", server=special, tools=TOOLS)
    assert caught.value.param == "tools"
    assert ask("?", server=special, tools=TOOLS, tool_choice="none").message.content


def test_one_call_at_most_changes_no_text(ask, servers):
    free = ask("?", server=servers[1], tools=TOOLS).message.content
    bound = ask("?", server=servers[1], tools=TOOLS, parallel_tool_calls=False).message.content
    assert free == bound and free.startswith("<think>")


def test_a_request_that_the_engine_fails_gets_the_cause(ask, servers):
    with pytest.raises(openai.APIError, match="logits .* are not finite") as caught:
        ask("~", server=servers[1])
    assert (caught.value.type, caught.value.body["status"]) == ("server_error", 500)
    assert ask("!", server=servers[1]).message.content == "It is sunny."


def test_a_grammar_with_a_dead_end_is_the_clients_fault(ask):
    with pytest.raises(openai.APIError, match="the grammar cannot be followed") as caught:
        ask("!", extra_body={"structured_outputs": {"grammar": r"start: <[9]> <[9]> /[^\s\S]/"}})
    assert caught.value.body["status"] == 400


def test_every_served_name_answers(server, ask):
    assert [card["id"] for card in server.get("/v1/models").json()["data"]] == ["tiny", "alias"]
    assert server.get("/v1/models/alias").json()["id"] == "alias"
    assert ask("!", model="alias").message.content == "It is sunny."
    with pytest.raises(openai.NotFoundError) as caught:
        ask("!", model="other")
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


def function(**fields):
    return [{"type": "function", "function": {"name": "f", **fields}}]


BROKEN = {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": TOOLS + TOOLS}, "tools", "same name"),
        ({"tools": [{"type": "custom", "function": {"name": "f"}}]}, "tools[0].type", "function"),
        ({"tools": function(parameters=BROKEN, strict=True)}, "tools", "nowhere"),
        ({"tools": function(parameters={"type": "array"}, strict=True)}, "tools", "an object"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tool_choice": "any", "tools": TOOLS}, "tool_choice", "required"),
        ({"tool_choice": function()[0], "tools": TOOLS}, "tool_choice", "'f' is not among"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": BROKEN}}},
            "response_format",
            "nowhere",
        ),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "unclosed"),
        ({"structured_outputs": {"regex": "a"}, "tools": TOOLS}, "structured_outputs", "beside"),
        ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs", "tools"),
        ({"chat_template_kwargs": {"eos_token": "x"}}, "chat_template_kwargs", "eos_token"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages[0]", "tool_call_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_field_and_the_cause(server, fields, param, cause):
    response = server.post(CHAT, **{"messages": [{"role": "user", "content": "!"}], **fields})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and cause in error["message"]


def test_random_requests_get_no_500(server):
    for schema, fields in fuzz.FIELDS.items():
        assert fields.keys() == schema.model_fields.keys()
    statuses = fuzz.fuzz(server, 150)
    assert statuses[200] > 30 and statuses[400] > 30 and "Traceback" not in server.log
