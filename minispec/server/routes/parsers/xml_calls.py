"""Qwen3-Coder's calls, whose arguments are turned into JSON as they come.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

A string is written as it is, so only the tool's schema tells the text `5` from the number.
"""

import contextlib
import json
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from minispec.engine.text.grammar_schema import NESTING_BESIDE, resolve
from minispec.server.http.body import Json
from minispec.server.routes.parsers.calls import CLOSE, OPEN, Hermes, Part

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "\n</parameter>"
HEAD = re.compile(rf"\s*{FUNCTION}([^<>\n]+)>")
MAX_HEAD = 300
# Models do leave out a value's closing tag, or the newline before it.
VALUE_ENDS = (END_PARAMETER, END_PARAMETER[1:], f"\n{PARAMETER}", f"\n{END_FUNCTION}")

PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the template writes them
TYPES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
JSON_START = "[{-0123456789 \n"  # of a value that is longer than `false`
MAX_OPTIONS = 32  # of a value's schema that are looked at

Reader = Generator[None, str, str]  # is sent one character at a time, and returns its last tag


class Signature(NamedTuple):
    """What is known of one tool's calls."""

    types: Mapping[str, set[str]] = {}  # in JSON, that each argument may have; none if unknown
    has_grammar: bool = False  # then a value ends only at its own tag
    enforced: bool = False  # by its schema; then a value that is not plain text is JSON


def types_of(schema: Any, root: Json) -> set[str]:
    found, pending = set(), [schema]
    for _ in range(MAX_OPTIONS):
        if not pending or not isinstance(each := pending.pop(), dict):
            continue
        if kind := each.get("type"):
            names = kind[:MAX_OPTIONS] if isinstance(kind, list) else [kind]
            found |= {
                "number" if name == "integer" else name for name in names if type(name) is str
            }
        elif "const" in each or isinstance(each.get("enum"), list):
            found |= set(map(_type_of, each.get("enum", [each.get("const")])[:MAX_OPTIONS]))
        elif "$ref" in each:
            with contextlib.suppress(ValueError):  # a schema that is not enforced may be broken
                pending.append(resolve(root, each["$ref"]))
        else:
            options = [each[key] for key in NESTING_BESIDE if isinstance(each.get(key), list)]
            pending += [option for listed in options for option in listed[:MAX_OPTIONS]]
    return found


def _type_of(value: Any) -> str:
    return TYPES.get(type(value), "number")


class Qwen3Coder(Hermes):
    """It takes Hermes's JSON between the tags too, for schemas that XML cannot be held to.

    Models do leave out `<tool_call>`. Such a call counts unless it would evade a grammar.
    """

    _reader: Reader | None = None

    def __init__(self, signatures: Mapping[str, Signature], tags: Sequence[str]) -> None:
        super().__init__(signatures)
        self._signatures = signatures
        self._tags = list(tags)

    @staticmethod
    def tags(untagged: Sequence[str]) -> list[str]:
        """With the functions that may be called without the outer tag."""
        heads = (f"{FUNCTION}{name}>" for name in untagged)
        return sorted([OPEN, CLOSE, *filter(HEAD.fullmatch, heads)])

    def _add(self, character: str) -> None:
        if self._reader is None:
            super()._add(character)
            return
        try:
            self._reader.send(character)
        except StopIteration:
            self._reader = None

    def _take_tag(self, tag: str) -> None:
        if tag == OPEN:
            super()._take_tag(tag)
        elif tag == CLOSE:
            self._settle(is_call=self._after_call)
        else:
            self._begin(tag)

    def _add_to_call(self, character: str) -> None:
        super()._add_to_call(character)
        if character == ">" and self._start and len(self._held) - self._start <= MAX_HEAD:
            self._begin("".join(self._held[self._start :]))

    def _begin(self, head: str) -> None:
        if match := HEAD.fullmatch(head):
            name, parts = match[1].strip(), self._parts
            self._settle(is_call=True)
            parts.append(Part("call", name))
            signature = self._signatures.get(name, Signature())
            self._reader = _arguments(signature, lambda text: parts.append(Part("arguments", text)))
            next(self._reader)


def _arguments(signature: Signature, write: Callable[[str], None]) -> Reader:
    write("{")
    tag, comma = "", ""
    while not tag.endswith((END_FUNCTION, CLOSE)):
        if not tag.endswith(PARAMETER):
            tag = yield from _until((PARAMETER, END_FUNCTION, CLOSE), lambda _: None)
            continue
        letters: list[str] = []
        yield from _until((">",), letters.append)
        key = "".join(letters).strip()
        write(f"{comma}{_quoted(key)}: ")
        comma, value = ", ", _Value(signature.types.get(key, set()), signature.enforced, write)
        first = yield
        ends = VALUE_ENDS[:1] if signature.has_grammar else VALUE_ENDS
        tag = yield from _until(ends, value.add, first.removeprefix("\n"))
        value.end()
    write("}")
    return tag


def _until(tags: Sequence[str], take: Callable[[str], None], pending: str = "") -> Reader:
    """Passes on the characters before the first of these tags."""
    starts = {tag[:length] for tag in tags for length in range(len(tag) + 1)}
    while True:
        while pending not in starts:
            take(pending[0])
            pending = pending[1:]
        if pending in tags:
            return pending
        pending += yield


class _Value:
    """Held back only until it is clear whether it is a string, JSON, or either."""

    def __init__(self, types: set[str], enforced: bool, write: Callable[[str], None]) -> None:
        self._types = types
        self._write = write
        self._held: list[str] = []
        self._is_text = "string" in types and types <= {"string", "null"}
        self._passes = enforced and not self._is_text

    def add(self, character: str) -> None:
        if self._passes:
            self._write(_quoted(character)[1:-1] if self._is_text else character)
            return
        self._held.append(character)
        if len(self._held) == 1 + len("false") and (
            self._is_text or self._held[0] not in JSON_START
        ):
            self._write(_quoted("".join(self._held))[:-1])
            self._passes = self._is_text = True
        elif self._held in (["["], ["{"]) and self._types and "string" not in self._types:
            self._write(character)
            self._passes = True

    def end(self) -> None:
        if self._passes:
            if self._is_text:
                self._write('"')
            return
        text = "".join(self._held)
        written = PYTHON.get(text.strip(), text.strip())
        try:
            kind = _type_of(msgspec.json.decode(written))
        except (ValueError, RecursionError):
            kind = "string"
        fits = kind != "string" and (kind in self._types or "string" not in self._types)
        self._write(written if fits else _quoted(text))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
