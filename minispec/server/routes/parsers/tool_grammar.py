"""What tools ask of the model: which calls may come, and the grammar that enforces it."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from minispec.api.params import THOUGHT_TAGS
from minispec.engine.text.grammar_source import MAX_SOURCE_BYTES, lark_added_tokens, lark_tag
from minispec.server.http.backend import TextCodec
from minispec.server.http.body import Body, Json
from minispec.server.http.failures import FieldError
from minispec.server.routes.parsers import calls, xml_calls, xml_grammar
from minispec.server.routes.parsers.arguments import AnyOrder, json_rule, lexeme

NO_PARAMETERS: Json = {"properties": {}}
OBJECT: Json = {"type": "object"}
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")

FunctionName = Annotated[str, Field(min_length=1, max_length=256)]


class Function(Body):
    name: FunctionName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


@dataclass(frozen=True)
class ToolUse:
    functions: Sequence[Function]  # that may be called
    narrowed: bool  # the prompt shows others too
    required: bool
    parallel: bool
    parser: str | None  # without one, calls are bare JSON, which any model can write
    answer: Json | None = None  # the schema of a reply that is no call

    @property
    def tagged(self) -> bool:
        return self.parser in ("hermes", "qwen3_coder")

    @functools.cached_property
    def has_grammar(self) -> bool:
        strict = any(function.strict for function in self.functions)
        bound = self.required or self.narrowed or strict or not self.parallel
        return bound or self.answer is not None

    def splitters(self) -> Callable[[], calls.CallSplitter]:
        """Makes one for each choice."""
        names = {function.name for function in self.functions}
        if self.parser != "qwen3_coder":
            return functools.partial(calls.Hermes if self.tagged else calls.BareJson, names)
        signatures = {function.name: self._signature(function) for function in self.functions}
        tags = xml_calls.Qwen3Coder.tags(() if self.has_grammar else list(names))
        return functools.partial(xml_calls.Qwen3Coder, signatures, tags)

    @property
    def tags(self) -> Sequence[str]:
        """The splitter needs them in the text, even if they are special tokens."""
        return (calls.OPEN, calls.CLOSE) if self.tagged else ()

    def grammar(self, codec: TextCodec, may_think: bool = False) -> str:
        """In Lark. With `may_think`, a `<think>` at the start opens a thought with its own."""
        write_rules = self._tagged_rules if self.tagged else self._bare_rules
        rules, any_order = write_rules(codec, THOUGHT_TAGS[:1] if may_think else ()), AnyOrder()
        if self.required:
            rules["start"] = "calls"
        elif self.answer is None:
            rules["start"] = "text_or_calls"
        else:
            with _blaming("response_format", "the schema"):
                rules |= {"start": "calls | answer", "answer": json_rule(self.answer)}
        rules["call"] = " | ".join(f"call_{index}" for index in range(len(self.functions)))
        size = 0
        for index, function in enumerate(self.functions):
            with _blaming("tools", f"the schema of {function.name!r}"):
                rules |= (own := self._call_rules(index, function, any_order))
            if (size := size + sum(map(len, own.values()))) > MAX_SOURCE_BYTES:
                raise FieldError("tools", f"their grammar is over {MAX_SOURCE_BYTES} bytes")
        return "\n".join(f"{name}: {body}" for name, body in (rules | any_order.rules).items())

    def _call_rules(self, index: int, function: Function, any_order: AnyOrder) -> dict[str, str]:
        """A schema that is not strict is followed as far as it can be, in a forced call."""
        call, arguments, schema = f"call_{index}", f"arguments_{index}", self._enforced(function)
        rule_of = json_rule if function.strict else any_order.add
        if not self._is_xml(function):
            return {
                call: f'{self._head(function)} {arguments} "}}"',
                arguments: rule_of(schema or OBJECT),
            }
        opening = lexeme(f"{xml_calls.FUNCTION}{function.name}>\n")
        rules = xml_grammar.rules(arguments, schema, rule_of) if schema else {arguments: "xml_any"}
        rules[call] = f"{opening} {arguments} {lexeme(xml_calls.END_FUNCTION)}"
        return rules | xml_grammar.SHARED_RULES

    def _tagged_rules(self, codec: TextCodec, never_first: Sequence[str]) -> dict[str, str]:
        opening, closing = lark_tag(calls.OPEN, codec), lark_tag(calls.CLOSE, codec)
        added = lark_added_tokens(codec, but=[calls.OPEN])
        first = lark_added_tokens(codec, but=[calls.OPEN, *never_first])
        return {
            "calls": r'tagged ("\n" tagged)*' if self.parallel else "tagged",
            "text_or_calls": "(lead rest)* text" if self.parallel else "lead rest | text",
            "tagged": f"{opening} rest",
            "rest": rf'"\n" call "\n" {closing}',
            "text": "up_to_token TEXT?",
            "up_to_token": f"({_one_of(f'TEXT {added[0]}', *first)} (TEXT? {added[0]})*)?"
            if added
            else '""',
            # The splitter reads text, so a tag that is spelled out opens a call as its token does.
            "lead": "up_to_token spelled" + (f" | text {opening}" if opening[0] == "<" else ""),
            "spelled[lazy]": f"TEXT? {json.dumps(calls.OPEN)}",
            "TEXT": "/(?s:.+)/",
        }

    def _bare_rules(self, codec: TextCodec, never_first: Sequence[str]) -> dict[str, str]:
        tag, but = lark_tag(calls.PYTHON_TAG, codec), [calls.PYTHON_TAG, *never_first]
        # The splitter sees no special token, so one at the start must not let a `{` through.
        blank = _one_of(r"/\s+/", *lark_added_tokens(codec, but, special=True))
        first = _one_of("FIRST_TEXT", *lark_added_tokens(codec, but, special=False))
        return {
            "calls": (f"{tag}? " if tag.startswith("<") else "")
            + ('call ("; " call)*' if self.parallel else "call"),
            "text_or_calls": f"calls | {blank}* ({first} more*)?",
            "more": _one_of("/(?s:.+)/", *lark_added_tokens(codec, but=())),
            "FIRST_TEXT": r"/\s*[^\s{](?s:.*)/ & ~/\s*<\|python_tag\|>(?s:.*)/",
        }

    def _head(self, function: Function) -> str:
        """A call up to its arguments.

        The lexer cannot go back, so these are cut as it cuts an answer in JSON, which may begin
        with the same characters.
        """
        name = json.dumps(function.name, ensure_ascii=False)
        key = '"arguments"' if self.tagged else '"parameters"'
        lexemes = ("{", '"name"', ": ", name, ", ", key, ": ")
        return " ".join(json.dumps(lexeme, ensure_ascii=False) for lexeme in lexemes)

    def _enforced(self, function: Function) -> Json | None:
        """The schema that its calls are held to."""
        if not (function.strict or self.required):
            return None
        schema = function.parameters or NO_PARAMETERS
        if schema.get("type", "object") != "object":
            raise FieldError("tools", f"the parameters of {function.name!r} must be an object")
        if _lists_every_argument(schema):  # or a model may invent some that no function takes
            schema = {"additionalProperties": False, **schema}
        return schema | OBJECT

    def _is_xml(self, function: Function) -> bool:
        if self.parser != "qwen3_coder" or not xml_grammar.NAME.fullmatch(function.name):
            return False
        return not (schema := self._enforced(function)) or xml_grammar.fits(schema)

    def _signature(self, function: Function) -> xml_calls.Signature:
        if (schema := self._enforced(function)) and self._is_xml(function):
            with _blaming("tools", f"the schema of {function.name!r}"):
                return xml_grammar.signature(schema)
        root = function.parameters or {}
        listed = root.get("properties")
        pairs = listed.items() if isinstance(listed, dict) else ()
        types = {key: xml_calls.types_of(each, root) for key, each in pairs}
        return xml_calls.Signature(types, self.has_grammar)


def parser_for(template: Any) -> str | None:
    """The parser of the calls that a chat template describes, if that is plain from its text."""
    marks = {"qwen3_coder": xml_calls.FUNCTION, "hermes": calls.OPEN, "llama3_json": "ipython"}
    return next((parser for parser, mark in marks.items() if mark in str(template)), None)


@contextlib.contextmanager
def _blaming(field: str, what: str) -> Iterator[None]:
    try:
        yield
    except FieldError:
        raise
    except ValueError as error:
        raise FieldError(field, f"{what}: {error}") from None


def _lists_every_argument(schema: Json) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list):
        return False
    return schema.keys().isdisjoint(COMBINERS) and all(str(name) in listed for name in required)


def _one_of(*alternatives: str) -> str:
    return f"({' | '.join(alternatives)})"
