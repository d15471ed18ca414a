"""Random requests to every route that takes a body, and what any answer must look like.

A request is drawn from plausible values, so that many reach the engine. In some, one part is then
replaced by any JSON, or the text is damaged.
"""

import collections
import json

import pydantic
from anthropic import types as anthropic
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from openai.types import ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from minispec.server.routes.chat import ChatBody
from minispec.server.routes.completions import CompletionBody
from minispec.server.routes.messages import MessagesBody
from minispec.server.routes.responses import ResponsesBody
from minispec.server.routes.tokenize import DetokenizeBody, TokenizeBody

one = st.sampled_from
EXTREMES = [-(2**63) - 1, -1, 0, 2**31, 2**64, 10**400, -0.0, 1e-320, 1e308, float("nan")]
WORDS = [
    "?",
    "!",
    "#",
    "%",
    "&",
    "<think>",
    "</think>",
    "<tool_call>",
    "</s>",
    "{{ x }}",
    '"\\',
    "\0",
    "🦩",
]
TEXT = st.lists(one(WORDS) | st.text(max_size=4), max_size=4).map("".join)
ANY = st.recursive(
    st.none() | st.booleans() | one(EXTREMES) | st.integers(-3, 300) | TEXT | st.just("\ud83e"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
TOKEN = st.integers(0, 250)
TOKENS = st.lists(TOKEN, min_size=1, max_size=20)
NAME = one(["weather", "time"]) | TEXT
FLAG = st.booleans()


def record(optional=None, **required):
    fixed = {k: v if isinstance(v, st.SearchStrategy) else st.just(v) for k, v in required.items()}
    return st.fixed_dictionaries(fixed, optional=optional or {})


def some_of(fields, most):
    names = st.lists(one(sorted(fields)), max_size=most, unique=True)
    return names.flatmap(lambda chosen: st.fixed_dictionaries({n: fields[n] for n in chosen}))


REGEX = one(["[a-c]{1,3}", r"\d+", "é|ü", "(", "", "a{999}", "(?=a)", "[^\\s\\S]"]) | TEXT
SCHEMA = st.recursive(
    one([{}, {"$ref": "#"}, {"$ref": "#/$defs/a"}, {"not": {}}, {"type": "null"}])
    | record({"pattern": REGEX, "maxLength": TOKEN, "format": one(["date", "x"])}, type="string")
    | record({"minimum": st.integers(), "maximum": TOKEN}, type=one(["integer", "number"]))
    | record(enum=st.lists(ANY, max_size=3))
    | st.dictionaries(one(["const", "$ref", "type", "maximum", "pattern", "not"]), ANY, max_size=2),
    lambda inner: (
        record({"minItems": TOKEN, "uniqueItems": FLAG}, type="array", items=inner)
        | st.dictionaries(one(["anyOf", "oneOf", "allOf"]), st.lists(inner, max_size=2), max_size=1)
        | record(
            {"required": st.lists(NAME, max_size=2), "$defs": record(a=inner)}
            | {
                "propertyNames": inner,
                "patternProperties": st.dictionaries(REGEX, inner, max_size=1),
            },
            type="object",
            properties=st.dictionaries(NAME, inner, max_size=2),
        )
    ),
    max_leaves=4,
)
LARK = ['start: "a"+', "start: start", "start: <[7]> <[99999]>", 'root ::= "a" root?', "start:"]
FORM = st.one_of(
    record({"disable_any_whitespace": FLAG, "whitespace_pattern": REGEX}, json=SCHEMA),
    record({"thought": one(["open", "optional"])}, json_object=True),
    record(regex=REGEX),
    record(choice=st.lists(TEXT, max_size=3)),
    record(grammar=one(LARK) | TEXT),
)
FUNCTION = record({"description": TEXT, "parameters": SCHEMA, "strict": FLAG}, name=NAME)
TOOL = record(type="function", function=FUNCTION)
INPUT = st.dictionaries(TEXT, ANY, max_size=2)
ARGUMENTS = INPUT.map(json.dumps) | TEXT
CALL = record(id=TEXT, type="function", function=record(name=NAME, arguments=ARGUMENTS))
CONTENT = TEXT | st.lists(record(type="text", text=TEXT), max_size=2)
MESSAGE = st.one_of(
    record({"name": TEXT}, role=one(["user", "system", "developer"]), content=CONTENT),
    record(
        {"content": CONTENT, "reasoning": TEXT, "tool_calls": st.lists(CALL, max_size=2)},
        role="assistant",
    ),
    record(role="tool", content=CONTENT, tool_call_id=TEXT),
)
MESSAGES = st.lists(MESSAGE, min_size=1, max_size=3)
KEYWORDS = ["enable_thinking", "continue_final_message", "messages", "conversation", "self"]
KEYWORDS += ["return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs", "eos_token"]

MODEL = {"model": one(["tiny", ""])}
CONVERSATION = {
    "messages": MESSAGES,
    "tools": st.lists(TOOL, max_size=2),
    "reasoning_effort": one(["none", "low", "high"]),
    "chat_template_kwargs": st.dictionaries(one(KEYWORDS), FLAG | ANY, max_size=2),
    "add_generation_prompt": FLAG,
    "continue_final_message": FLAG,
}
GENERATION = MODEL | {
    **dict.fromkeys(["stream", "return_token_ids", "ignore_eos", "speculative"], FLAG),
    **dict.fromkeys(["skip_special_tokens", "include_stop_str_in_output"], FLAG),
    **dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], st.floats(0, 1)),
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], st.floats(-2, 2)),
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "min_tokens"], st.integers(0, 12)),
    **dict.fromkeys(["top_k", "truncate_prompt_tokens", "prompt_logprobs"], st.integers(-1, 9)),
    **dict.fromkeys(["n", "best_of"], st.integers(1, 3)),
    "seed": st.integers(),
    "stream_options": record({"include_usage": FLAG, "continuous_usage_stats": FLAG}),
    "stop": TEXT | st.lists(TEXT, max_size=3),
    "stop_token_ids": TOKENS,
    "logit_bias": st.dictionaries(TOKEN.map(str), st.floats(-100, 100), max_size=3),
    "cache_salt": TEXT,
    "structured_outputs": FORM,
    "response_format": record(type=one(["text", "json_object"]))
    | record(type="json_schema", json_schema=record({"strict": FLAG}, name=NAME, schema=SCHEMA)),
}
PROMPT = TEXT | TOKENS | st.lists(TEXT | TOKENS, min_size=1, max_size=3)
COMPLETION = GENERATION | {"prompt": PROMPT, "logprobs": st.integers(0, 5)}
COMPLETION |= {"echo": FLAG, "add_special_tokens": FLAG}
TOOL_CHOICE = st.one_of(
    one(["none", "auto", "required"]),
    record(type="function", function=record(name=NAME)),
    record(
        type="allowed_tools",
        allowed_tools=record(mode=one(["auto", "required"]), tools=st.lists(TOOL, max_size=1)),
    ),
)
CALLING = {"tool_choice": TOOL_CHOICE, "parallel_tool_calls": FLAG}
CHAT = GENERATION | CONVERSATION | CALLING | {"logprobs": FLAG, "top_logprobs": st.integers(0, 5)}
CHAT |= {"include_reasoning": FLAG, "add_special_tokens": FLAG}

TRANSLATED = {
    name: CHAT[name] for name in ResponsesBody.model_fields if name in MessagesBody.model_fields
}
ITEM = st.one_of(
    record(role=one(["user", "system", "developer", "assistant"]), content=CONTENT),
    record(type="message", role="user", content=st.lists(record(type="input_text", text=TEXT))),
    record(type="function_call", call_id=TEXT, name=NAME, arguments=ARGUMENTS),
    record(type="function_call_output", call_id=TEXT, output=CONTENT),
    record(type="reasoning", summary=st.lists(record(type="summary_text", text=TEXT), max_size=1)),
)
ITEMS = TEXT | st.lists(ITEM, min_size=1, max_size=4)
FLAT_TOOLS = st.lists(FUNCTION.map(lambda f: {"type": "function", **f}), min_size=1, max_size=2)
RESPONSES = TRANSLATED | {
    "input": ITEMS,
    "instructions": TEXT,
    "max_output_tokens": st.integers(0, 12),
    "tools": FLAT_TOOLS,
    "tool_choice": one(["none", "auto", "required"])
    | record(type="function", name=NAME)
    | record(type="allowed_tools", mode=one(["auto", "required"]), tools=FLAT_TOOLS),
    "parallel_tool_calls": FLAG,
    "text": record(
        format=record(type=one(["text", "json_object"]))
        | record({"strict": FLAG, "name": NAME}, type="json_schema", schema=SCHEMA)
    ),
    "reasoning": record({"effort": CHAT["reasoning_effort"], "summary": st.just("auto")}),
    "include": one([[], ["reasoning.encrypted_content"]]),
    **dict.fromkeys(["previous_response_id", "conversation", "prompt"], one([None] * 5 + ["a"])),
}
SAID = record(type="text", text=TEXT)
USER_BLOCK = SAID | record(
    {"content": CONTENT, "is_error": FLAG}, type="tool_result", tool_use_id=TEXT
)
OWN_BLOCK = SAID | record(type="tool_use", id=TEXT, name=NAME, input=INPUT)
OWN_BLOCK |= record(type="thinking", thinking=TEXT, signature=TEXT)
TURN = record(role="user", content=TEXT | st.lists(USER_BLOCK, max_size=2))
TURN |= record(role="assistant", content=TEXT | st.lists(OWN_BLOCK, max_size=2))
TURNS = st.lists(TURN, min_size=1, max_size=3)
OWN_TOOLS = st.lists(
    record({"strict": FLAG}, name=NAME, input_schema=SCHEMA), min_size=1, max_size=2
)
FORMAT = record(type="json_schema", schema=SCHEMA)
ANTHROPIC = TRANSLATED | {
    "messages": TURNS,
    "system": CONTENT,
    "tools": OWN_TOOLS,
    "tool_choice": record({"disable_parallel_tool_use": FLAG}, type=one(["auto", "any", "none"]))
    | record(type="tool", name=NAME),
    "thinking": record({"budget_tokens": TOKEN}, type=one(["enabled", "disabled", "adaptive"])),
    "output_config": record({"effort": one(["low", "max"]), "format": FORMAT}),
    "output_format": FORMAT,
    "max_tokens": st.integers(0, 12),
    "stop_sequences": st.lists(TEXT, max_size=2),
}
TOKENIZE = MODEL | CONVERSATION | {"prompt": TEXT, "add_special_tokens": FLAG}
DETOKENIZE = MODEL | {"tokens": TOKENS}

FIELDS = {
    CompletionBody: COMPLETION,
    ChatBody: CHAT,
    ResponsesBody: RESPONSES,
    MessagesBody: ANTHROPIC,
    TokenizeBody: TOKENIZE,
    DetokenizeBody: DETOKENIZE,
}
SHORT = {"max_tokens": st.integers(1, 12), "stream": FLAG}
SHORT_RESPONSE = {"max_output_tokens": st.integers(1, 24), "stream": FLAG}
TOOLS = st.lists(TOOL, min_size=1, max_size=2)
REQUESTS = [  # the path, what a request starts from, and what may be added
    ("/v1/completions", record(prompt=PROMPT, **SHORT), COMPLETION),
    ("/v1/completions", record(prompt=PROMPT, echo=True, logprobs=1, **SHORT), COMPLETION),
    ("/v1/completions", record(prompt=PROMPT, structured_outputs=FORM, **SHORT), COMPLETION),
    ("/v1/chat/completions", record(messages=MESSAGES, **SHORT), CHAT),
    ("/v1/chat/completions", record(CALLING, messages=MESSAGES, tools=TOOLS, **SHORT), CHAT),
    ("/v1/responses", record({"tools": FLAT_TOOLS}, input=ITEMS, **SHORT_RESPONSE), RESPONSES),
    ("/v1/messages", record({"tools": OWN_TOOLS}, messages=TURNS, **SHORT), ANTHROPIC),
    ("/v1/messages/count_tokens", record(messages=TURNS), ANTHROPIC),
    ("/tokenize", record(messages=MESSAGES) | record(prompt=TEXT), TOKENIZE),
    ("/detokenize", record(tokens=TOKENS), DETOKENIZE),
]


def spoil(draw, value, top=False):
    """A copy with one part replaced by any JSON."""
    keys = list(value) if isinstance(value, dict) else []
    keys = range(len(value)) if isinstance(value, list) else keys
    if not keys or not (top or draw(FLAG)):
        return draw(ANY)
    key, copy = draw(one(keys)), value.copy()
    copy[key] = spoil(draw, value[key])
    return copy


@st.composite
def requests(draw):
    path, start, fields = draw(one(REQUESTS))
    body = draw(start) | draw(some_of(fields, 5))
    damage = draw(one(["none"] * 6 + ["value"] * 3 + ["text"]))
    text = json.dumps(spoil(draw, body, top=True) if damage == "value" else body).encode()
    if damage == "text":
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(st.binary(max_size=2)) + text[at + 1 :]
    return path, text


TYPES = {  # of the clients: a whole answer, and an event
    "/v1/responses": (Response, pydantic.TypeAdapter(ResponseStreamEvent)),
    "/v1/messages": (
        anthropic.Message,
        pydantic.TypeAdapter(anthropic.RawMessageStreamEvent | anthropic.ErrorResponse),
    ),
    "/v1/messages/count_tokens": (anthropic.MessageTokensCount, None),
}
LAST_EVENTS = ("response.completed", "response.incomplete", "message_stop")


def typed_events(path, text):
    """A stream's events, each of which is named, and valid for its client."""
    events = []
    for event in text.split("\n\n")[:-1]:
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {TYPES[path][1].validate_python(events[-1], strict=True).type}"
    return events


def check_answer(path, response):
    if response.status_code != 200:
        assert response.status_code in (400, 404), response.text
        if path.startswith("/v1/messages"):
            assert anthropic.ErrorResponse.model_validate(response.json()).error.message
        else:
            assert ErrorObject.model_validate(response.json()["error"], strict=True).message
    elif path in TYPES and response.text.startswith("event: "):
        events = typed_events(path, response.text)
        errors = [event["error"]["type"] for event in events if event["type"] == "error"]
        assert errors == ([] if events[-1]["type"] in LAST_EVENTS else ["invalid_request_error"])
    elif path in TYPES:
        TYPES[path][0].model_validate(response.json(), strict=True)
    elif response.headers["content-type"].startswith("text/event-stream"):
        *events, end, rest = response.text.split("\n\n")
        assert (end, rest) == ("data: [DONE]", "")
        for event in events:
            chunk = json.loads(event.removeprefix("data: "))
            if "error" in chunk:  # a grammar can fail only once the stream has begun
                assert chunk["error"]["status"] == 400 and event is events[-1], chunk
            elif "chat" in path:
                ChatCompletionChunk.model_validate(chunk)
    elif "chat" in path:
        ChatCompletion.model_validate(response.json())
    else:
        assert isinstance(response.json(), dict)


def fuzz(server, count, first_seed=0, report=lambda statuses: None):
    """Returns how many answers had each status. An answer that never ends times out."""
    statuses, url = collections.Counter(), server.url

    @seed(first_seed)
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(requests())
    def send(request):
        path, body = request
        response = server.http.post(url + path, content=body)
        statuses[response.status_code] += 1
        check_answer(path, response)
        report(statuses)

    send()
    return statuses
