"""Reads a file of prompts, and recognises the data set by its content."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from minispec.api.errors import ConfigError

Messages = list[dict[str, str]]

ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant"}
ROLES |= {"bing": "assistant", "model": "assistant", "developer": "system"}


class Row(NamedTuple):
    prompt: str | Messages | None  # None if the row has nothing to ask
    answer: str | None = None  # for few-shot examples
    category: str | None = None


def read_rows(path: str) -> list[Row]:
    """One row for each of the file's. Raises ConfigError with the line and the cause."""
    rows = []
    for line, value in _values(path):
        try:
            rows.append(_recognise(value)._replace(category=_category(value)))
        except ValueError as error:
            raise ConfigError(f"{path}, line {line}: {error}") from None
    if not any(row.prompt for row in rows):
        raise ConfigError(f"{path} holds no prompts")
    return rows


def _values(path: str) -> Iterator[tuple[int, Any]]:
    """(line number, value) for JSON, JSON Lines and plain text."""
    text, suffix = _read_text(path), Path(path).suffix.lower()
    if suffix in (".csv", ".tsv"):
        raise ConfigError(f"{path} is a table; prompts are read from JSON, JSON Lines or text")
    looks_like_json = re.match(r'\s*(\{\s*["}]|\[\s*[\[{"\]])', text)
    if not looks_like_json and suffix not in (".json", ".jsonl", ".ndjson"):
        yield from ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
        return
    cursor = _Cursor(path, text)
    while cursor.peek():
        if cursor.peek() != "[":
            yield cursor.value()
            continue
        start, items = cursor.line, list(cursor.items())
        is_conversation = items and all(
            isinstance(v, dict) and "role" in _lower(v) for _, v in items
        )
        yield from [(start, [value for _, value in items])] if is_conversation else items


class _Cursor:
    """Walks through JSON values one by one, to know each one's line."""

    def __init__(self, path: str, text: str) -> None:
        self.path, self.text, self.position, self.line = path, text, 0, 1
        self._decoder, self._blank = json.JSONDecoder(), re.compile(r"[\s\ufeff]*")

    def peek(self) -> str:
        blank = self._blank.match(self.text, self.position)
        assert blank
        self._move(blank.end())
        return self.text[self.position : self.position + 1]

    def value(self) -> tuple[int, Any]:
        self.peek()
        line = self.line
        try:
            value, end = self._decoder.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            later = f" (noticed on line {error.lineno})" if error.lineno != line else ""
            raise ConfigError(f"{self.path}, line {line}: bad JSON: {error.msg}{later}") from None
        except (RecursionError, ValueError) as error:
            raise ConfigError(f"{self.path}, line {line}: bad JSON: {error}") from None
        self._move(end)
        return line, value

    def items(self) -> Iterator[tuple[int, Any]]:
        self.position += 1
        while self.peek() != "]":
            yield self.value()
            if self.peek() not in (",", "]"):
                raise ConfigError(f"{self.path}, line {self.line}: bad JSON: expected , or ]")
            self.position += self.peek() == ","
        self.position += 1

    def _move(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position


def _read_text(path: str) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: the text is neither UTF-8 nor UTF-16") from None
    if "\0" in text:
        raise ConfigError(f"{path} is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _recognise(value: Any) -> Row:
    if isinstance(value, str):
        return Row(value or None)
    if isinstance(value, list):
        return Row(_conversation(value))
    if not isinstance(value, dict):
        raise ValueError(f"expected an object or a string, not {json.dumps(value)}")
    row = {key: field for key, field in _lower(value).items() if field is not None}

    def text(key: str) -> str:
        if not isinstance(row.get(key), str):
            raise ValueError(f"{key} must be a string")
        return str(row[key])

    answer = next(
        (row[key] for key in ("solution", "answer") if isinstance(row.get(key), str)), None
    )
    if "conversations" in row:  # ShareGPT: the first thing that a user says
        asked = [m for m in _messages(row["conversations"]) if m["role"] == "user" and m["content"]]
        return Row(asked[0]["content"] if asked else None)
    if "messages" in row:
        return Row(_conversation(row["messages"]))
    if "prompt" in row:
        return Row(_prompt_field(row["prompt"]), answer)
    if "turns" in row:
        if not isinstance(row["turns"], list) or not all(isinstance(t, str) for t in row["turns"]):
            raise ValueError("turns must be a list of strings")
        return Row(next(iter(row["turns"]), None))
    if "context" in row and ("input" in row or "question" in row):  # LongBench, and its v2
        choices = [f"({c.upper()}) {text(f'choice_{c}')}" for c in "abcd" if f"choice_{c}" in row]
        parts = [
            text("context"),
            text("input" if "input" in row else "question"),
            "\n".join(choices),
        ]
        return Row("\n\n".join(filter(None, parts)) or None, answer)
    for key in ("question", "problem"):
        if key in row:
            return Row(text(key) or None, answer)
    raise ValueError(
        f"no prompt among the keys {', '.join(value) or '(none)'}; expected prompt, messages, "
        "question, problem, turns, conversations, or context with input"
    )


def _category(value: Any) -> str | None:
    category = _lower(value).get("category") if isinstance(value, dict) else None
    return category if isinstance(category, str) else None


def _prompt_field(prompt: Any) -> str | Messages | None:
    if not isinstance(prompt, str):
        return _conversation(prompt)
    try:
        return _conversation(json.loads(prompt)) or prompt  # MRCR
    except (ValueError, RecursionError):
        return prompt or None


def _conversation(value: Any) -> Messages | None:
    """Up to the user's last turn."""
    messages = _messages(value)
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    return messages or None


def _messages(value: Any) -> Messages:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise ValueError("a conversation must be a list of objects")
    messages = []
    for message in map(_lower, value):
        role = message.get("role", message.get("from"))
        content = message.get("content", message.get("value"))
        if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
            content = "\n".join(str(part["text"]) for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            raise ValueError("a message needs a role and text content")
        role = role.strip().lower()
        messages.append({"role": ROLES.get(role, role), "content": content})
    roles = {message["role"] for message in messages}
    if "user" not in roles and (unknown := roles - {"system", "assistant"}):
        raise ValueError(f"no message is from user or human; who is {min(unknown)!r}?")
    return messages


def _lower(row: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in row.items()}
