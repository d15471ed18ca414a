"""What tools ask of the model: which calls may come, and the grammar that enforces it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from minispec.api.params import THOUGHT_TAGS
from minispec.engine.text.grammar_source import lark_added_tokens, lark_tag
from minispec.server.http.backend import TextCodec
from minispec.server.http.body import Body, Json
from minispec.server.http.failures import FieldError
from minispec.server.routes.parsers import calls
from minispec.server.routes.parsers.arguments import AnyOrder, json_rule

NO_PARAMETERS: Json = {"properties": {}}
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
    tagged: bool  # in Hermes's format; else as bare JSON, which any model can write

    def splitter(self) -> calls.CallSplitter:
        names = {function.name for function in self.functions}
        return calls.Hermes(names) if self.tagged else calls.BareJson(names)

    @property
    def tags(self) -> Sequence[str]:
        """The splitter needs them in the text, even if they are special tokens."""
        return (calls.OPEN, calls.CLOSE) if self.tagged else ()

    def grammar(self, answer: Json | None, codec: TextCodec, may_think: bool = False) -> str | None:
        """In Lark, or None if there is nothing to enforce. `answer` is the schema of a reply.

        With `may_think`, a `<think>` at the start opens a thought, which has its own grammar.
        """
        strict = any(function.strict for function in self.functions)
        if self.parallel and not (self.required or self.narrowed or strict) and answer is None:
            return None
        write_rules = self._tagged_rules if self.tagged else self._bare_rules
        rules, any_order = write_rules(codec, THOUGHT_TAGS[:1] if may_think else ()), AnyOrder()
        if self.required:
            rules["start"] = "calls"
        elif answer is None:
            rules["start"] = "text_or_calls"
        else:
            rules |= {"start": "calls | answer", "answer": json_rule(answer)}
        rules["call"] = " | ".join(f"call_{index}" for index in range(len(self.functions)))
        for index, function in enumerate(self.functions):
            rules[f"call_{index}"] = f'{self._head(function)} arguments_{index} "}}"'
            rules[f"arguments_{index}"] = self._arguments(function, any_order)
        return "\n".join(f"{name}: {body}" for name, body in (rules | any_order.rules).items())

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

    def _arguments(self, function: Function, any_order: AnyOrder) -> str:
        """A schema that is not strict is followed as far as it can be, in a forced call."""
        schema = (function.parameters or NO_PARAMETERS) if function.strict or self.required else {}
        if schema.get("type", "object") != "object":
            raise FieldError("tools", f"the parameters of {function.name!r} must be an object")
        if _lists_every_argument(schema):  # or a model may invent some that no function takes
            schema = {"additionalProperties": False, **schema}
        schema = {**schema, "type": "object"}
        try:
            return json_rule(schema) if function.strict else any_order.add(schema)
        except ValueError as error:
            raise FieldError("tools", f"the schema of {function.name!r}: {error}") from None


def _lists_every_argument(schema: Json) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list):
        return False
    return schema.keys().isdisjoint(COMBINERS) and all(str(name) in listed for name in required)


def _one_of(*alternatives: str) -> str:
    return f"({' | '.join(alternatives)})"
