"""Splits tool calls from the text around them, piece by piece as it arrives.

A call begins once its name is known and its arguments have opened, and from then on they pass as
they come. Until then it is held back, since what does not parse must come back as text.
A splitter takes one character at a time and looks at each a fixed number of times, so neither its
result nor its cost depends on how the text is cut.
"""

import bisect
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Literal, NamedTuple

import msgspec

OPEN, CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
SPACE = " \t\r\n"
# `parameters` is Llama's word. Under any other, the arguments would be lost.
HEAD = re.compile(
    r'\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*+")\s*,\s*"(arguments|parameters)"\s*:\s*\{'
)

Kind = Literal["reasoning", "text", "call", "arguments"]


class Part(NamedTuple):
    """A piece of an answer. The text of a `call` is its name, and `arguments` follow it."""

    kind: Kind
    text: str


def _parse(text: str) -> tuple[str, str] | None:
    """The name and the arguments of a whole call."""
    try:
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        name = msgspec.json.decode(fields.pop("name", b"null"), type=str)
        given = fields.get("arguments") or fields.get("parameters") or (b"" if fields else b"{}")
        written = bytes(given).decode()
        if written.startswith('"'):  # JSON within a string, as the API itself has it
            written = msgspec.json.decode(written).strip() or "{}"
        arguments = msgspec.json.decode(written, type=dict[str, msgspec.Raw] | None)
    except (ValueError, RecursionError):
        return None
    return (name, "{}" if arguments is None else written) if name else None


class _Json:
    """Follows JSON far enough to know its depth, and what is in a string, where nothing counts."""

    def __init__(self) -> None:
        self.depth = self.objects = 0
        self._inside = self._escaped = False

    def is_outside(self, character: str) -> bool:
        if character == "\n":  # no valid string holds one, so a lost quote spoils only its line
            self._inside = self._escaped = False
        elif self._escaped:
            self._escaped = False
        elif character == '"':
            self._inside = not self._inside
        elif character == "\\":
            self._escaped = self._inside
        elif not self._inside:
            self.objects += character == "{"
            self.depth += (character == "{") - (character == "}")
        return not self._inside


class CallSplitter(ABC):
    """`names` are those of the request's tools."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._parts: list[Part] = []
        self._held: list[str] = []  # characters that may yet turn out to belong to a call
        self._after_call = False  # with no text since
        self._start: int | None = None  # of a call's JSON in `_held`
        self._json = _Json()
        self._begun = False  # then `_held` has only what follows the arguments
        self._in_arguments = False

    def feed(self, text: str, last: bool) -> list[Part]:
        """The parts that are certain now."""
        for character in text:
            self._add(character)
        if last:
            self._end()
        runs = itertools.groupby(self._parts, key=lambda part: part.kind)
        certain = [Part(kind, "".join([part.text for part in run])) for kind, run in runs]
        self._parts.clear()
        return certain

    @abstractmethod
    def _add(self, character: str) -> None: ...

    @abstractmethod
    def _end(self) -> None: ...

    def _accepts(self, name: str) -> bool:
        return True

    def _add_to_json(self, character: str) -> bool:
        """Returns whether the character is outside any string."""
        json = self._json
        outside = json.is_outside(character)
        if self._in_arguments and not (outside and character == "<"):  # a tag, and no JSON
            self._parts.append(Part("arguments", character))
            self._in_arguments = json.depth > 1
            return outside
        self._in_arguments = False
        self._held.append(character)
        if outside and character == "{" and json.objects == 2:
            head = "".join(self._held[self._start :])
            if HEAD.fullmatch(head) and (call := _parse(head + "}}")) and self._accepts(call[0]):
                self._parts += [Part("call", call[0]), Part("arguments", "{")]
                self._held, self._start, self._begun, self._in_arguments = [], 0, True, True
        return outside

    def _end_json(self, closing: str = "") -> None:
        text = "".join(self._held[self._start :]).removesuffix(closing)
        if self._begun:  # what is left is text, unless it only ends the call
            ends = CLOSE.startswith(text.strip(SPACE + "}")) or _parse(
                '{"name":"f","arguments":{}' + text
            )
            self._settle(is_call=bool(ends))
        elif (call := _parse(text)) and self._accepts(call[0]):
            self._parts += [Part("call", call[0]), Part("arguments", call[1])]
            self._settle(is_call=True)
        else:
            self._settle(is_call=False)

    def _settle(self, is_call: bool) -> None:
        """What is held belongs to a call, or else is text."""
        if self._held and not is_call:
            self._parts.append(Part("text", "".join(self._held)))
        if self._start is not None:
            self._start, self._json, self._begun, self._in_arguments = None, _Json(), False, False
        self._held, self._after_call = [], is_call


class Hermes(CallSplitter):
    """`<tool_call>{"name": …, "arguments": {…}}</tool_call>`, anywhere in the text."""

    _tags = [OPEN]  # sorted; none starts another
    _tag = ""  # the start of one, with which `_held` ends

    def _add(self, character: str) -> None:
        if self._start is not None:
            self._add_to_call(character)
            return
        if self._tag and not self._tag_from(self._tag + character):
            self._tag = ""
            self._settle(is_call=False)
        self._held.append(character)
        if self._tag or character == "<":
            self._tag += character
            if self._tag_from(self._tag) == self._tag:
                tag, self._tag = self._tag, ""
                self._take_tag(tag)
        elif character not in SPACE:  # the space before a call is a part of the format
            self._settle(is_call=False)

    def _tag_from(self, start: str) -> str | None:
        index = bisect.bisect_left(self._tags, start)
        return next((tag for tag in self._tags[index : index + 1] if tag.startswith(start)), None)

    def _take_tag(self, tag: str) -> None:
        self._start = len(self._held)

    def _add_to_call(self, character: str) -> None:
        may_close = self._add_to_json(character) and character == CLOSE[-1]
        if may_close and "".join(self._held[-len(CLOSE) :]) == CLOSE:
            self._end_json(CLOSE)

    def _end(self) -> None:
        if self._start is not None:  # models do end their turn without the closing tag
            self._end_json()
        elif self._tag or not self._after_call:
            self._settle(is_call=False)


class BareJson(CallSplitter):
    """`{"name": …, "parameters": {…}}` at the start of the answer; further ones follow a `;`.

    No tag marks a call, so only the name of a tool tells it from an answer in JSON.
    """

    _matched = 0  # characters of `PYTHON_TAG` with which `_held` ends
    _calls_are_over = False

    def _accepts(self, name: str) -> bool:
        return name in self._names

    def _add(self, character: str) -> None:
        if self._calls_are_over:
            self._parts.append(Part("text", character))
            return
        if self._start is None and character == "{" and not self._matched:
            self._start = len(self._held)
        if self._start is not None:
            self._add_to_json(character)
            if self._json.depth == 0:
                self._end_json()
            return
        self._held.append(character)
        if character == PYTHON_TAG[self._matched]:
            self._matched = (self._matched + 1) % len(PYTHON_TAG)
        elif self._matched or not (character in SPACE or (self._after_call and character in ";,")):
            self._settle(is_call=False)

    def _settle(self, is_call: bool) -> None:
        super()._settle(is_call)
        self._calls_are_over = not is_call

    def _end(self) -> None:
        if self._start is not None:
            self._end_json()
        elif self._matched or not self._after_call:
            self._settle(is_call=False)
