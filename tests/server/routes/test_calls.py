"""The splitters of tool calls, and the grammars that force calls."""

import json
import tracemalloc

import jsonschema
import llguidance
import llguidance.hf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minispec.api.errors import RequestError
from minispec.config import ServerConfig
from minispec.engine.model.files import ModelFiles
from minispec.engine.text.tokenizer import Tokenizer
from minispec.server.routes.chat import ChatBody, tool_use
from minispec.server.routes.parsers.calls import BareJson, Hermes
from minispec.server.routes.parsers.reasoning import ReasoningSplitter
from minispec.server.routes.parsers.xml_calls import Qwen3Coder, Signature
from tests.support.scripted import save_scripted

F = '{"name": "f", "arguments": {"a": 1}}'
G = '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = ("f", '{"a": 1}'), ("g", "{}")


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def split(kind, pieces):
    splitter, text, calls = kind({"f", "g"}), "", []
    for piece, last in [*((piece, False) for piece in pieces), ("", True)]:
        for part in splitter.feed(piece, last):
            if part.kind == "text":
                text += part.text
            elif part.kind == "call":
                calls.append((part.text, ""))
            else:
                calls[-1] = calls[-1][0], calls[-1][1] + part.text
    return text, calls


def Coder(names):  # noqa: N802
    types = {"s": {"string"}, "n": {"number"}, "o": {"string", "null"}, "l": {"array"}}
    return Qwen3Coder(dict.fromkeys(names, Signature(types)), Qwen3Coder.tags(sorted(names)))


def xml(name="f", **arguments):
    values = [f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()]
    return f"<function={name}>\n{''.join(values)}</function>"


def call(**arguments):
    return "f", json.dumps(arguments, ensure_ascii=False)


KINDS = [Hermes, BareJson, Coder]
CODE = ' if a < b:\n\t"é\\" </tool_call> </param\n'
TRICKY = r'{"s": "} \" </tool_call> \\", "n": 1e400}'


@pytest.mark.parametrize(
    ("kind", "text", "content", "calls"),
    [
        (Hermes, tagged(F), "", [CALL_F]),
        (Hermes, f"Well.\n{tagged(F)}\n{tagged(G)}\n", "Well.", [CALL_F, CALL_G]),
        (Hermes, f"a <{tagged(F)}\nb\n", "a <\nb\n", [CALL_F]),
        (Hermes, f"<tool_call>{F}", "", [CALL_F]),
        (Hermes, tagged('{"arguments": {}, "name": "unknown"}'), "", [("unknown", "{}")]),
        (Hermes, tagged('{"name": "g"}'), "", [CALL_G]),
        (Hermes, tagged(f'{{"name": "f", "arguments": {TRICKY}}}'), "", [("f", TRICKY)]),
        (Hermes, tagged('{"name": "f}') + tagged(G), tagged('{"name": "f}'), [CALL_G]),
        (Hermes, f"{tagged(F)} <tool", " <tool", [CALL_F]),
        (Hermes, tagged('{"name": "f", "arguments": "{\\"a\\": 1}"}'), "", [CALL_F]),
        (Hermes, tagged('{"name": "g", "arguments": null}'), "", [CALL_G]),
        (Hermes, tagged('{"name": "g", "arguments": ""}'), "", [CALL_G]),
        (
            Hermes,
            tagged(F[:-1]) + tagged(F + "}") + tagged(F[:-1] + ', "id": 1}'),
            "",
            [CALL_F] * 3,
        ),
        (Hermes, tagged(F)[:-4], "", [CALL_F]),
        (Hermes, '<tool_call>\n{"name": "f", "arguments": {"a": "b', "", [("f", '{"a": "b')]),
        (Hermes, tagged(F[:-2]) + tagged(G), "", [("f", '{"a": 1\n'), CALL_G]),
        (Hermes, tagged(F + G), "}" + G + "\n</tool_call>", [CALL_F]),
        (Coder, f"Well.\n\n{tagged(xml(s=CODE, n=5))}\n", "Well.", [call(s=CODE, n=5)]),
        (Coder, tagged(xml("g")) + "\n" + tagged(F) + " So", " So", [CALL_G, CALL_F]),
        (Coder, tagged(xml(s=5, o=5, n="five")), "", [call(s="5", o="5", n="five")]),
        (Coder, tagged(xml(s="null", o=None, x=True)), "", [call(s="null", o=None, x=True)]),
        (
            Coder,
            tagged(xml(s="", x="[a, b] c", y="a b c d")),
            "",
            [call(s="", x="[a, b] c", y="a b c d")],
        ),
        (Coder, tagged(xml(l='[{"a": 1}]', s='{"a": 1}')), "", [call(l=[{"a": 1}], s='{"a": 1}')]),
        (Coder, f"Now:\n{xml(n=1)}\n</tool_call>", "Now:", [call(n=1)]),
        (
            Coder,
            tagged(xml(n=1) + "\n" + xml("h")),
            "\n" + xml("h") + "\n</tool_call>",
            [call(n=1)],
        ),
        (Coder, tagged(xml("h")), "", [("h", "{}")]),
        (Coder, tagged(xml(n=1, s="a").replace("</parameter>\n", "")), "", [call(n=1, s="a")]),
        (Coder, tagged(xml(n=1, s="a").replace("\n", "")), "", [call(n=1, s="a")]),
        (Coder, tagged(xml(n=1).replace("</function>", "")), "", [call(n=1)]),
        (Coder, "<tool_call><function=f><parameter=s>\nsome tex", "", [("f", '{"s": "some tex')]),
        (BareJson, '{"name": "g", "parameters": null}', "", [CALL_G]),
        (BareJson, F[:-2], "", [("f", '{"a": 1')]),
        (BareJson, f" {G}\n", "", [CALL_G]),
        (BareJson, f"<|python_tag|>{F}; {G}", "", [CALL_F, CALL_G]),
        (BareJson, f'{{"name": "f", "parameters": {TRICKY}}} Done', " Done", [("f", TRICKY)]),
        (BareJson, f'{F}; {{"name": "g"', '; {"name": "g"', [CALL_F]),
    ],
)
def test_calls_come_apart_from_text_wherever_it_is_cut(kind, text, content, calls):
    for cut in range(len(text) + 1):
        assert split(kind, [text[:cut], text[cut:]]) == (content, calls)
    assert split(kind, text) == (content, calls)


@pytest.mark.parametrize(
    ("kind", "start", "sent"),
    [
        (Hermes, '<tool_call>\n{"name": "f", "arguments": {"s": "', '{"s": "'),
        (BareJson, '{"name": "f", "parameters": {"s": "', '{"s": "'),
        *((Coder, f"<tool_call>\n<function=f>\n<parameter={k}>\n", f'{{"{k}": "') for k in "sox"),
        (Coder, '<tool_call>\n<function=f>\n<parameter=l>\n["', '{"l": ["'),
    ],
)
def test_the_name_comes_first_and_then_the_arguments_as_they_arrive(kind, start, sent):
    splitter = kind({"f"})
    assert splitter.feed(start + "A long", False) == [("call", "f"), ("arguments", sent + "A long")]
    assert splitter.feed(" text", False) == [("arguments", " text")]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "text",
    [
        "  a < b, <tool_cal \n",
        f"Say {F}",
        '{"name": "Bob", "age": 3}',
        "; <|python_tag|>print(1)",
        "<|python",
        '{"name": "f", "rating": 5}',
        tagged('{"name": "f", "args": {"a": 1}}'),
        " \n" + tagged("{oops}") + " ",
        tagged('{"name": "f", "arguments": [1]}'),
        tagged('{"name": 5}'),
        tagged('{"name": "f", "arguments": "[1]"}'),
        '<tool_call>\n{"name": "f", "argum',
        "Write <function=h> or </tool_call>, <function=",
        tagged("<function=>"),
        tagged('{"arguments": {"a": ' + "[" * 5000 + "]" * 5000 + '}, "name": "f"}'),
    ],
    ids=lambda text: text[:40],
)
def test_what_is_no_call_comes_back_as_it_was(kind, text):
    assert split(kind, [text]) == split(kind, text) == (text, [])


FRAGMENTS = [F, G, "<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>"]
FRAGMENTS += [*'<>{}"\\;\n é', "<tool", "</th", F[:-4], xml(s="a"), "<function=f>", "</function>"]
FRAGMENTS += ["<parameter=s>", "<parameter=x>", "</parameter>"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), st.data())
def test_no_cutting_changes_the_result(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    for kind in KINDS:
        assert split(kind, pieces) == split(kind, [text])
    for parser in ("qwen3", "deepseek_r1"):
        splitter = ReasoningSplitter(parser, "")
        parts = [splitter.feed(piece, False) for piece in pieces] + [splitter.feed("", True)]
        joined = tuple("".join(side) for side in zip(*parts, strict=True))
        assert joined == ReasoningSplitter(parser, "").feed(text, True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("start", "repeated"),
    [("", " "), ("", "<tool_"), ("<tool_call>", "}>"), ('{"a": "', "}"), ("", F)]
    + [("<tool_call>{", "{}"), ("<function=f><parameter=x>[", "1,")],
)
def test_the_work_is_linear(kind, start, repeated):
    """It is counted as the memory that is taken on the way, which copying the text again costs."""

    def work(count):
        splitter, total = kind({"f"}), 0
        splitter.feed(start, False)
        tracemalloc.start()
        for _ in range(count):
            before, _ = tracemalloc.get_traced_memory()
            tracemalloc.reset_peak()
            splitter.feed(repeated, False)
            total += tracemalloc.get_traced_memory()[1] - before
        tracemalloc.stop()
        return total

    assert work(2000) < 10 * work(250)


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    return Tokenizer(ModelFiles(save_scripted(tmp_path_factory.mktemp("scripted"))))


@pytest.fixture(scope="module")
def vocabulary(codec):
    return llguidance.hf.from_tokenizer(codec.hf)


A_NUMBER = {
    "properties": {"a": {"$ref": "#/$defs/a"}},
    "required": ["a"],
    "$defs": {"a": {"type": "integer"}},
}
STRICT_F = {"function": {"name": "f", "parameters": A_NUMBER, "strict": True}}
UNENFORCEABLE = {
    "propertyNames": {"maxLength": 3},
    "properties": {**A_NUMBER["properties"], "pattern": {"type": "string", "pattern": "^(?!x).+$"}},
}
LOOSE_F = {"function": {"name": "f", "parameters": {**A_NUMBER, **UNENFORCEABLE}}}
PERSON = {"properties": {"name": {"type": "string"}}, "required": ["name"], "type": "object"}
ONLY_G = {"type": "function", "function": {"name": "g"}}
BAD_F = F.replace("1", '"x"')
WIDER_F = F.replace("1", '1, "b": 2')
OPEN_F = {"function": {"name": "f", "parameters": {**A_NUMBER, "additionalProperties": True}}}
G_CALL = G.replace("parameters", "arguments")


@pytest.mark.parametrize("parser", ["hermes", "llama3_json"])
@pytest.mark.parametrize(
    ("fields", "allowed", "refused"),
    [
        (
            {"tool_choice": "required"},
            [[F], [G_CALL, F]],
            ["", "Hi", [BAD_F], [F.replace('"f"', '"h"')]],
        ),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [[F]], [[F, F]]),
        ({"tool_choice": "required", "tools": [LOOSE_F]}, [[F]], [[BAD_F], [WIDER_F]]),
        ({"tool_choice": "required", "tools": [OPEN_F]}, [[F], [WIDER_F]], [[BAD_F]]),
        (
            {"tool_choice": ONLY_G},
            [[G_CALL]],
            [[F], [G_CALL] * 2, [G_CALL.replace("{}", '{"a": 1}')]],
        ),
        ({}, ["", "Hi {\n<", [F], [F, G_CALL]], [[BAD_F], ["{}"]]),
        ({"parallel_tool_calls": False, "tools": [LOOSE_F]}, ["Hi", [BAD_F]], [[F, F]]),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "auto", "tools": [ONLY_G]},
                }
            },
            ["Hi", [G_CALL]],
            [[F]],
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": PERSON}}},
            ['{"name": "Bob"}', '{"name": "f"}', [F]],
            ["Hi", "{}"],
        ),
    ],
)
def test_what_a_grammar_allows(codec, vocabulary, parser, fields, allowed, refused):
    request = {"messages": [{"role": "user"}], "tools": [STRICT_F, ONLY_G], **fields}
    body = ChatBody.parse(json.dumps(request).encode())
    use = tool_use(body, ServerConfig(tool_call_parser=parser, enable_auto_tool_choice=True))
    grammar = use.grammar(codec)

    def accepts(output):
        if isinstance(output, list):
            bare = "; ".join(output).replace("arguments", "parameters")
            output = "\n".join(map(tagged, output)) if parser == "hermes" else bare
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(codec.encode(output, False)) and matcher.is_accepting()

    assert [output for output in allowed if not accepts(output)] == []
    assert [output for output in refused if accepts(output)] == []


def test_a_tag_that_is_spelled_out_does_not_evade_strict(codec, vocabulary):
    request = {"messages": [{"role": "user"}], "tools": [STRICT_F]}
    config = ServerConfig(tool_call_parser="hermes", enable_auto_tool_choice=True)
    grammar = tool_use(ChatBody.parse(json.dumps(request).encode()), config).grammar(codec)
    for call, valid in ((F, True), (BAD_F, False)):
        pieces = ["So: <tool", f"_call>\n{call}\n</tool_call>"]
        tokens = [token for piece in pieces for token in codec.encode(piece, False)]
        assert (
            llguidance.LLMatcher(vocabulary, grammar, log_level=0).consume_tokens(tokens) == valid
        )


def matcher_of(codec, vocabulary, parser, may_think=False, **fields):
    """Whether the request's grammar takes a whole output."""
    body = ChatBody.parse(json.dumps({"messages": [{"role": "user"}], **fields}).encode())
    use = tool_use(body, ServerConfig(tool_call_parser=parser, enable_auto_tool_choice=True))
    start = llguidance.LLMatcher(vocabulary, use.grammar(codec, may_think), log_level=0)
    assert not start.is_error(), start.get_error()

    def accepts(output):
        matcher = start.deep_copy()
        return matcher.consume_tokens(codec.encode(output, False)) and matcher.is_accepting()

    return accepts


@pytest.mark.parametrize("parser", ["hermes", "llama3_json"])
@pytest.mark.parametrize("parallel", [False, True])
def test_text_beside_calls_may_hold_added_tokens(codec, vocabulary, parser, parallel):
    fields = {"tools": [STRICT_F], "parallel_tool_calls": parallel}
    accepts = matcher_of(codec, vocabulary, parser, **fields)
    texts = ["<think>\na\n</think>\n\nb", " <think></think>", "<turn> a<turn>{", "a</tool_call>"]
    assert all(map(accepts, [*texts, "a<|python_tag|>", " \n"]))
    if parser == "hermes":
        assert accepts(f"<think>a</think>{tagged(F)}")
        assert not accepts(f"<think>a</think>{tagged(BAD_F)}")
    else:
        assert not any(accepts(start + BAD_F) for start in ("<turn>", " <turn> ", " "))
    accepts = matcher_of(codec, vocabulary, parser, may_think=True, **fields)
    assert accepts("a <think>") and not accepts("<think>"), "the thought's own grammar takes it"


INTEGER = {"type": "integer"}
PAGE = {"type": "object", "properties": {"offset": INTEGER, "limit": INTEGER}}
REF = {"$ref": "#/$defs/page"}
PAGES = [
    {"limit": 20, "offset": 100},
    {"offset": 100, "limit": 20},
    {"limit": 20},
    {"limit": 20, "offset": "x"},
    {"limit": 20, "more": [1], "offset": 100},
    {"limit": 20, "more": "x"},
    {},
    None,
]


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        (PAGE, lambda page: page),
        (PAGE | {"required": ["offset", "limit"]}, lambda page: page),
        (PAGE | {"required": ["limit"], "additionalProperties": False}, lambda page: page),
        (PAGE | {"additionalProperties": {"type": "string"}}, lambda page: page),
        (PAGE | {"type": ["object", "null"], "required": ["more"]}, lambda page: page),
        (PAGE | {"anyOf": [{"required": ["offset"]}, {"required": ["more"]}]}, lambda page: page),
        ({"anyOf": [REF, {"type": "null"}], "default": None}, lambda page: page),
        ({"allOf": [REF, {"properties": {"more": False}}]}, lambda page: page),
        ({"type": "array", "items": REF, "maxItems": 2**53}, lambda page: [page, page]),
        ({"type": "array", "items": REF, "minItems": 2}, lambda page: [page] * len(page or ())),
        ({"type": "array", "items": REF, "maxItems": 2}, lambda page: [page] * len(page or ())),
        ({"type": "array", "prefixItems": [INTEGER, REF], "items": False}, lambda page: [1, page]),
        ({"type": "object", "additionalProperties": REF}, lambda page: {"é": page}),
        ({"$ref": "#"}, lambda page: {"last": 1, "first": {"last": 2}} if page else page),
    ],
)
def test_a_forced_call_has_its_keys_in_any_order(codec, vocabulary, schema, place):
    parameters = {
        "type": "object",
        "properties": {"first": schema, "last": INTEGER},
        "required": ["last"],
        "$defs": {"page": PAGE},
    }
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    accepts = matcher_of(codec, vocabulary, "hermes", tools=tools, tool_choice="required")
    validator = jsonschema.Draft202012Validator(parameters)
    for page in PAGES:
        arguments = {"last": 1, "first": place(page)}
        call = json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=False)
        assert accepts(tagged(call)) == validator.is_valid(arguments), arguments
    assert not accepts(tagged('{"name": "f", "arguments": {"last": 1, "last": 1}}'))


def test_a_forced_call_may_have_a_hundred_arguments_in_reverse(codec, vocabulary):
    names = [f"k{index}" for index in range(100)]
    parameters = {"properties": dict.fromkeys(names, INTEGER), "required": names}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    accepts = matcher_of(codec, vocabulary, "hermes", tools=tools, tool_choice="required")
    assert accepts(tagged(json.dumps({"name": "f", "arguments": dict.fromkeys(names[::-1], 1)})))


DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": PAGE}


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"$ref": "#/nowhere"}, "points at nothing"),
        ({"$ref": "#"}, "too deeply"),
        ({"$ref": "#/$defs/0", "$defs": DOUBLING}, "too large"),
        ({"properties": {"a": 5}}, "wrong type"),
    ],
)
def test_a_broken_schema_of_a_forced_call_is_named(codec, vocabulary, parameters, cause):
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    with pytest.raises(RequestError, match=f"tools: the schema of 'f'.*{cause}"):
        matcher_of(codec, vocabulary, "hermes", tools=tools, tool_choice="required")
