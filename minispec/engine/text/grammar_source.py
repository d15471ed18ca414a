"""Writes what `structured_outputs` asks for as a list of grammars in llguidance's JSON."""

import json
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Protocol

from llguidance import regex_to_lark

from minispec.api.params import JSON_ON_ONE_LINE, JSON_WHITESPACE, THOUGHT_TAGS, StructuredOutputs
from minispec.engine.text.grammar_schema import restate, subschemas
from minispec.engine.text.grammar_trial import GrammarError

if TYPE_CHECKING:  # it imports torch, which `bench plan` and `--help` do without
    from minispec.engine.text.tokenizer import Tokenizer

MAX_SOURCE_BYTES = 2**19
OPEN, CLOSE = THOUGHT_TAGS
GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)


class TokenNames(Protocol):
    """As much of a tokenizer as naming its tokens in Lark takes."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def info(self) -> dict[str, Any]: ...


def write_source(
    wanted: StructuredOutputs, tokenizer: "Tokenizer", end_tokens: Collection[int]
) -> str:
    """In ASCII. Raises GrammarError."""
    try:
        grammars = [{"name": "answer", **_answer(wanted)}]
        if wanted.thought:
            lark = _after_thought(wanted.thought, tokenizer, end_tokens)
            grammars.insert(0, {"lark_grammar": lark})
        return json.dumps({"grammars": grammars}, allow_nan=False)
    except RecursionError:
        raise GrammarError("it nests too deeply") from None
    except (TypeError, ValueError) as error:
        raise GrammarError(f"it is not JSON in valid Unicode: {error}") from None


def check_size(size: int) -> None:
    if size > MAX_SOURCE_BYTES:
        raise GrammarError(f"it is larger than the limit of {MAX_SOURCE_BYTES} bytes")


def lark_tag(tag: str, vocabulary: TokenNames) -> str:
    """A tag's own token if it has one, since text in a grammar never matches an added token."""
    tokens = vocabulary.encode(tag, False)
    return f"<[{tokens[0]}]>" if len(tokens) == 1 else json.dumps(tag)


def lark_added_tokens(
    vocabulary: TokenNames, but: Collection[str], special: bool | None = None
) -> list[str]:
    """The tokens that no regex matches, as a rule's alternatives, of which there is one or none."""
    ranges: list[list[int]] = []
    for key, token in vocabulary.info()["added_tokens_decoder"].items():
        content = token["content"]
        is_text = not (token["special"] or (content.startswith("<") and content.endswith(">")))
        if is_text or content in but or special not in (None, token["special"]):
            continue
        if ranges and ranges[-1][1] == int(key) - 1:
            ranges[-1][1] += 1
        else:
            ranges.append([int(key)] * 2)
    return [f"<[{','.join(f'{first}-{last}' for first, last in ranges)}]>"] if ranges else []


def _answer(wanted: StructuredOutputs) -> dict[str, Any]:
    if wanted.regex is not None:
        check_size(len(wanted.regex))
        regex = regex_to_lark(wanted.regex or "(?:)", "d")  # \d is 0 to 9, and no other digit
        return {"lark_grammar": f"start: /{regex}/"}
    if wanted.choice is not None:
        check_size(len(wanted.choice))
        # One terminal, since a rule has room for only so many alternatives.
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in wanted.choice)
        choices = choices.replace("\x7f", r"\u007f")  # the one that JSON allows and Lark does not
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"}
    if wanted.grammar is not None:
        check_size(len(wanted.grammar))
        text = wanted.grammar.removeprefix("\ufeff")  # as read from a file
        return {"gbnf" if GBNF_ROOT.search(text) else "lark_grammar": text}
    return {"json_schema": _schema(wanted)}


def _schema(wanted: StructuredOutputs) -> dict[str, Any]:
    given = {"type": "object"} if wanted.json is None else wanted.json
    text = given if isinstance(given, str) else json.dumps(dict(given))
    check_size(len(text))
    schema = json.loads(text.removeprefix("\ufeff"))
    if not isinstance(schema, dict):
        raise GrammarError("a schema must be a JSON object")
    try:
        schema = restate(schema)
    except ValueError as error:
        raise GrammarError(str(error)) from None
    for each in subschemas(schema) if wanted.disable_additional_properties else ():
        if "properties" in each or "patternProperties" in each:
            each.setdefault("additionalProperties", False)
    if wanted.disable_any_whitespace:
        return schema | {"x-guidance": JSON_ON_ONE_LINE}
    if wanted.whitespace_pattern is not None:
        return schema | {"x-guidance": {"whitespace_pattern": wanted.whitespace_pattern}}
    return {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}} | schema


def _after_thought(thought: str, tokenizer: "Tokenizer", end_tokens: Collection[int]) -> str:
    """Lark for anything up to the first closing tag, and then the answer.

    A thought may hold any token but an end token, which would leave the output without its form.
    """
    opening = lark_tag(OPEN, tokenizer)
    closing = lark_tag(CLOSE, tokenizer)
    added = lark_added_tokens(tokenizer, [CLOSE, *map(tokenizer.backend.id_to_token, end_tokens)])
    thinking = f"({opening} thought gap?)?" if thought == "optional" else "thought gap?"
    rules = [
        f"start: {thinking} @answer",
        f"thought: (TEXT? {added[0]})* end" if added else "thought: end",
        f"end: TEXT? {closing}" if closing[0] == "<" else f"end[lazy]: /(?s:.*)/ {closing}",
        f'TEXT: /(?s:.+)/ & ~(/(?s:.*)/ "{CLOSE}" /(?s:.*)/)',  # nor may text spell the tag
        r"gap: /\n{1,2}/",
    ]
    return "\n".join(rules)
