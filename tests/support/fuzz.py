"""Random requests to every route that takes a body, and what any answer must look like.

A request is drawn from plausible values, so that many reach the engine. In some, one part is then
replaced by any JSON, or the text is damaged.
"""

import collections
import json

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from openai.types import ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from minispec.server.routes.chat import ChatBody
from minispec.server.routes.completions import CompletionBody
from minispec.server.routes.tokenize import DetokenizeBody, TokenizeBody

one = st.sampled_from
EXTREMES = [-(2**63) - 1, -1, 0, 2**31, 2**64, 10**400, -0.0, 1e-320, 1e308, float("nan")]
WORDS = [
    "?",
    "!",
    "#",
    "%",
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
    | record(enum=st.lists(ANY, max_size=3)),
    lambda inner: (
        record({"minItems": TOKEN, "uniqueItems": FLAG}, type="array", items=inner)
        | st.dictionaries(one(["anyOf", "oneOf", "allOf"]), st.lists(inner, max_size=2), max_size=1)
        | record(
            {"required": st.lists(NAME, max_size=2), "$defs": record(a=inner)},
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
ARGUMENTS = st.dictionaries(TEXT, ANY, max_size=2).map(json.dumps)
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
TOKENIZE = MODEL | CONVERSATION | {"prompt": TEXT, "add_special_tokens": FLAG}
DETOKENIZE = MODEL | {"tokens": TOKENS}

FIELDS = {
    CompletionBody: COMPLETION,
    ChatBody: CHAT,
    TokenizeBody: TOKENIZE,
    DetokenizeBody: DETOKENIZE,
}
SHORT = {"max_tokens": st.integers(1, 12), "stream": FLAG}
TOOLS = st.lists(TOOL, min_size=1, max_size=2)
REQUESTS = [  # the path, what a request starts from, and what may be added
    ("/v1/completions", record(prompt=PROMPT, **SHORT), COMPLETION),
    ("/v1/completions", record(prompt=PROMPT, echo=True, logprobs=1, **SHORT), COMPLETION),
    ("/v1/completions", record(prompt=PROMPT, structured_outputs=FORM, **SHORT), COMPLETION),
    ("/v1/chat/completions", record(messages=MESSAGES, **SHORT), CHAT),
    ("/v1/chat/completions", record(CALLING, messages=MESSAGES, tools=TOOLS, **SHORT), CHAT),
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


def check_answer(path, response):
    if response.status_code != 200:
        assert response.status_code in (400, 404), response.text
        assert ErrorObject.model_validate(response.json()["error"], strict=True).message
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
