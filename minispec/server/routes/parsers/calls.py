"""Splits tool calls from the text around them, piece by piece as it arrives.

A call is held back until it is complete, since one that does not parse must come back as text.
A splitter takes one character at a time and looks at each a fixed number of times, so neither its
result nor its cost depends on how the text is cut.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

OPEN, CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
SPACE = " \t\r\n"


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object, as the model wrote it


def _parse(text: str) -> Call | None:
    try:
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        name = msgspec.json.decode(fields.pop("name", b"null"), type=str)
    except (ValueError, RecursionError):
        return None
    # `parameters` is Llama's word. Under any other, the arguments would be lost.
    written = fields.get("arguments") or fields.get("parameters") or (b"" if fields else b"{}")
    arguments = bytes(written).decode()
    return Call(name, arguments) if name and arguments.startswith("{") else None


class _Strings:
    """Follows JSON far enough to know what is inside a string, where no tag or brace counts."""

    def __init__(self) -> None:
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
        return not self._inside


class CallSplitter(ABC):
    """`names` are those of the request's tools."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held: list[str] = []  # characters that may yet turn out to belong to a call
        self._start: int | None = None  # of a call's JSON in `_held`
        self._after_call = False  # with no text since
        self._strings = _Strings()
        self._text: list[str] = []
        self._calls: list[Call] = []

    def feed(self, text: str, last: bool) -> tuple[str, list[Call]]:
        """The text and the calls that are certain now."""
        for character in text:
            self._add(character)
        if last:
            self._end()
        certain = "".join(self._text), self._calls
        self._text, self._calls = [], []
        return certain

    @abstractmethod
    def _add(self, character: str) -> None: ...

    @abstractmethod
    def _end(self) -> None: ...

    def _settle(self, call: Call | None) -> None:
        """What is held is this call, or else text."""
        if call:
            self._calls.append(call)
        else:
            self._text += self._held
        self._held, self._start, self._after_call = [], None, call is not None


class Hermes(CallSplitter):
    """`<tool_call>{"name": …, "arguments": {…}}</tool_call>`, anywhere in the text."""

    _matched = 0  # characters of the opening tag with which `_held` ends

    def _add(self, character: str) -> None:
        if self._start is not None:
            self._add_to_call(character)
            return
        if self._matched and character != OPEN[self._matched]:
            self._matched = 0
            self._settle(None)
        self._held.append(character)
        if character == OPEN[self._matched]:
            self._matched += 1
            if self._matched == len(OPEN):
                self._matched, self._start = 0, len(self._held)
        elif character not in SPACE:  # the space before a call is a part of the format
            self._settle(None)

    def _add_to_call(self, character: str) -> None:
        held = self._held
        held.append(character)
        may_close = self._strings.is_outside(character) and character == CLOSE[-1]
        if may_close and "".join(held[-len(CLOSE) :]) == CLOSE:
            self._settle(_parse("".join(held[self._start : -len(CLOSE)])))

    def _end(self) -> None:
        if self._start is not None:  # models do end their turn without the closing tag
            self._settle(_parse("".join(self._held[self._start :])))
        elif self._matched or not self._after_call:
            self._settle(None)


class BareJson(CallSplitter):
    """`{"name": …, "parameters": {…}}` at the start of the answer; further ones follow a `;`.

    No tag marks a call, so only the name of a tool tells it from an answer in JSON.
    """

    _matched = 0  # characters of `PYTHON_TAG` with which `_held` ends
    _depth = 0
    _calls_are_over = False

    def _add(self, character: str) -> None:
        if self._calls_are_over:
            self._text.append(character)
            return
        self._held.append(character)
        if self._start is not None:
            self._add_to_call(character)
        elif character == PYTHON_TAG[self._matched]:
            self._matched = (self._matched + 1) % len(PYTHON_TAG)
        elif self._matched:
            self._settle(None)
        elif character == "{":
            self._start, self._depth = len(self._held) - 1, 1
        elif not (character in SPACE or (self._after_call and character in ";,")):
            self._settle(None)

    def _add_to_call(self, character: str) -> None:
        if self._strings.is_outside(character):
            self._depth += (character == "{") - (character == "}")
        if self._depth == 0:
            call = _parse("".join(self._held[self._start :]))
            self._settle(call if call and call.name in self._names else None)

    def _settle(self, call: Call | None) -> None:
        super()._settle(call)
        self._calls_are_over = call is None

    def _end(self) -> None:
        if self._start is not None or self._matched or not self._after_call:
            self._settle(None)
