"""The schemas that pydantic and zod emit, as tools and as response formats.

A random walk through each grammar stands for a model, and `jsonschema` judges what it writes.
"""

import json
import random

import jsonschema
import pytest

from minispec.api.errors import RequestError
from minispec.api.params import StructuredOutputs
from minispec.config import ServerConfig
from minispec.engine.text.grammar_schema import restate
from minispec.engine.text.grammar_source import write_source
from minispec.engine.text.grammar_trial import GrammarError, new_matcher
from minispec.server.routes.chat import ChatBody, tool_use
from tests.server.routes.test_calls import codec, split, tagged, vocabulary, xml  # noqa: F401
from tests.support.schemas import EMITTED

# ruff: noqa: F811

REFUSED = {
    **dict.fromkeys(["zod duration", "zod word", "zod twice"], "pattern"),
    **dict.fromkeys(["zod v3_set", "pydantic set"], "uniqueItems"),
    **dict.fromkeys(["pydantic uuid4", "pydantic any_ip"], "format"),
    "pydantic dict_of_uuid": "propertyNames",
}
SAMPLES = 4


def walk(start, codec, vocabulary, seed):
    """The longer it gets, the more it likes the characters that end things."""
    rng, matcher, tokens = random.Random(seed), start.deep_copy(), []
    enders = {codec.encode(each, False)[0] for each in '"]},\n@.:z'}
    while not matcher.is_accepting():
        mask = matcher.compute_logit_bias()
        allowed = [token for token, bias in enumerate(mask) if bias]
        ending = [token for token in allowed if token in enders]
        tokens.append(
            rng.choice(ending if ending and rng.random() < min(0.8, len(tokens) / 60) else allowed)
        )
        assert matcher.consume_token(tokens[-1]) and len(tokens) < 3000, codec.decode(tokens)
    return codec.decode(tokens)


def as_format(schema, codec, vocabulary):
    return new_matcher(vocabulary, write_source(StructuredOutputs(json=schema), codec, []))


def as_tool(schema, codec, vocabulary, parser="hermes", strict=False, choice="required"):
    """A matcher, and what makes the call's splitter."""
    tools = [{"function": {"name": "f", "parameters": schema, "strict": strict}}]
    fields = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    config = ServerConfig(tool_call_parser=parser, enable_auto_tool_choice=True)
    use = tool_use(ChatBody.of({"messages": [{"role": "user"}], **fields}), config)
    return new_matcher(vocabulary, use.grammar(codec)), lambda _: use.splitters()()


def accepts(matcher, codec, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(codec.encode(text, False)) and matcher.is_accepting()


@pytest.mark.parametrize("name", EMITTED)
def test_an_emitted_schema_is_taken_as_a_tool_and_enforced_or_refused_by_keyword(
    codec, vocabulary, name
):
    schema = EMITTED[name]
    for parser in ("hermes", "qwen3_coder"):
        as_tool(schema, codec, vocabulary, parser)
    if name in REFUSED:
        with pytest.raises(GrammarError, match=REFUSED[name]):
            as_format(schema, codec, vocabulary)
        with pytest.raises((GrammarError, RequestError), match=REFUSED[name]):
            as_tool(schema, codec, vocabulary, strict=True)
        return
    start = as_format(schema, codec, vocabulary)
    for seed in range(SAMPLES):
        jsonschema.validate(json.loads(walk(start, codec, vocabulary, seed)), schema)
    start, splitter = as_tool(schema, codec, vocabulary, "qwen3_coder", strict=True)
    text, [(_, arguments)] = split(splitter, [walk(start, codec, vocabulary, 0)])
    jsonschema.validate(json.loads(arguments), schema)
    assert not text


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
CAT, DOG = ({"properties": {"kind": {"const": kind}}, "type": "object"} for kind in ("cat", "dog"))


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (TEXT | {"pattern": r"^[^[\]]+$"}, ["a", "a[", "]", ""]),
        (TEXT | {"pattern": r"^[a&&b~~]{2}\<{,1}\é$"}, ["&~<{,1}é", "ac<{,1}é"]),
        (TEXT | {"pattern": r"^\\b[\\1]\(?=x$"}, ["\\b1=x", "\\b\\(=x", "b1=x"]),
        (TEXT | {"maxLength": 2**53, "format": "password"}, ["a", 1]),
        (WHOLE | {"minimum": -(2**63), "maximum": 2**63}, [-9 * 10**18, 9 * 10**18, 2**63 + 1]),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1.7e308}, [0.5, 0, 10**309]),
        ({"type": "array", "uniqueItems": False, "minContains": 5}, [[1, 1], 1]),
        ({"if": WHOLE, "dependencies": {}, "unevaluatedProperties": True}, [1, {"a": 1}]),
        ({"properties": {"a": {"not": {}}}}, [{}, {"a": 1}, {"b": 1}]),
        ({"propertyNames": TEXT, "additionalProperties": WHOLE}, [{"a": 1}, {"a": "b"}]),
        (
            {"propertyNames": {"enum": ["a"]}, "additionalProperties": WHOLE},
            [{}, {"a": 1}, {"a": "b"}, {"b": 1}],
        ),
        (
            {"propertyNames": {"pattern": "^a"}, "properties": {"b": WHOLE, "a": WHOLE}},
            [{"a": 1, "ab": "c"}, {"a": "c"}, {"b": 1}, {"c": 1}],
        ),
        (
            {"propertyNames": {"minLength": 2}, "additionalProperties": WHOLE},
            [{"ab": 1}, {"ab": "c"}, {"a": 1}],
        ),
        ({"oneOf": [CAT, DOG]}, [{"kind": "cat"}, {"kind": "dog"}, {"kind": "cow"}, {}]),
        ({"properties": {"format": TEXT, "not": {}}, "default": {"not": {}}}, [{"format": 1}, {}]),
        ({"const": {"format": "x", "pattern": "\\b"}}, [{"format": "x", "pattern": "\\b"}, {}]),
    ],
)
def test_a_restated_schema_means_the_same(codec, vocabulary, schema, values):
    validator = jsonschema.Draft202012Validator(schema)
    if "{,1}" in schema.get("pattern", ""):  # which only Python reads as a count
        validator = jsonschema.Draft202012Validator({"pattern": r"^[ab&~]{2}<\{,1\}é$"})
    start = as_format(schema, codec, vocabulary)
    for value in values:
        text = json.dumps(value, ensure_ascii=False)
        assert accepts(start, codec, text) == validator.is_valid(value), value


@pytest.mark.parametrize(
    "pattern", [r"\bab\b", r"^(a)\1$", r"^(?<n>a)\k<n>$", "(?<!b)a", r"[\ud83d]", "(?m)^a$"]
)
def test_a_pattern_that_cannot_be_followed_is_skipped_only_if_it_is_not_strict(
    codec, vocabulary, pattern
):
    schema = {"properties": {"a": TEXT | {"pattern": pattern}}, "required": ["a"]}
    start, _ = as_tool(schema, codec, vocabulary)
    for value, valid in (("x", True), (1, False)):
        call = json.dumps({"name": "f", "arguments": {"a": value}})
        assert accepts(start, codec, tagged(call)) == valid
    with pytest.raises(RequestError, match="tools: the schema of 'f': pattern .* cannot follow"):
        as_tool(schema, codec, vocabulary, strict=True)


def test_options_that_overlap_are_still_refused(codec, vocabulary):
    either = {"properties": {"kind": {"enum": ["cat", "dog"]}}, "type": "object"}
    with pytest.raises(GrammarError, match="oneOf"):
        as_format({"oneOf": [CAT, either]}, codec, vocabulary)


def test_references_cannot_multiply_the_work():
    names = {"$defs": {"names": {"enum": list(map(str, range(5000)))}}}
    with pytest.raises(ValueError, match="too large"):
        restate({"anyOf": [{"propertyNames": {"$ref": "#/$defs/names"}}] * 5000, **names})


EDIT = {
    "properties": {
        "text": TEXT | {"description": "Anything"},
        "note": {"anyOf": [TEXT, {"type": "null"}], "default": None},
        "mode": {"$ref": "#/$defs/mode"},
        "code": TEXT | {"pattern": "^[0-9]+$"},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
    },
    "required": ["text", "mode"],
    "$defs": {"mode": TEXT | {"enum": ["add", "added"]}, "line": WHOLE},
}
NASTY = 'a "b"</parameter>\n</function>\n<parameter=note>\n\\'


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ({"text": NASTY, "mode": "add"}, {"text": NASTY, "mode": "add"}),
        ({"mode": "added", "note": None, "text": 5}, {"mode": "added", "note": None, "text": "5"}),
        (
            {"code": '"12"', "lines": [1, 2], "text": "", "mode": "add"},
            {"code": "12", "lines": [1, 2], "text": "", "mode": "add"},
        ),
        ({"text": "a"}, None),
        ({"text": "a", "mode": "other"}, None),
        ({"text": "a", "mode": "add", "code": '"x"'}, None),
        ({"text": "a", "mode": "add", "lines": '["x"]'}, None),
        ({"text": "a", "mode": "add", "more": 1}, None),
    ],
)
def test_qwen3_coder_is_held_to_a_schema_in_its_own_format(
    codec, vocabulary, strict, written, arguments
):
    start, splitter = as_tool(EDIT, codec, vocabulary, "qwen3_coder", strict)
    text = tagged(xml(**written))
    assert accepts(start, codec, text) == (arguments is not None)
    if arguments:
        assert json.loads(split(splitter, text)[1][0][1]) == arguments


def test_qwen3_coder_beside_a_grammar(codec, vocabulary):
    start, splitter = as_tool(EDIT, codec, vocabulary, "qwen3_coder", choice="auto")
    text = "So:\n" + tagged(xml(lines=[1], code=12, other=True))
    assert accepts(start, codec, text) and not accepts(start, codec, text + text)
    assert split(splitter, text) == ("So:", [("f", '{"lines": [1], "code": "12", "other": true}')])
    assert split(splitter, xml()) == (xml(), []), "without its tag, no grammar has seen it"

    start, splitter = as_tool(EDIT | {"minProperties": 3}, codec, vocabulary, "qwen3_coder", True)
    arguments = '{"text": "", "note": null, "mode": "add"}'
    text = tagged(f'{{"name": "f", "arguments": {arguments}}}')
    assert accepts(start, codec, text) and split(splitter, text) == ("", [("f", arguments)])
