"""Turns messages in OpenAI's format into what chat templates expect."""

import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec

from minispec.api.errors import RequestError

# The types of a content's parts, and the keys that hold their text.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
THOUGHT_PARTS = ("thinking", "reasoning", "redacted_thinking")
THOUGHT_KEYS = ("thinking", "reasoning", "text")


class ToolsNotShownError(RequestError):
    """The chat template has no place for tools."""


def for_template(message: Mapping[str, Any]) -> dict[str, Any]:
    """Content becomes one string, and a call's arguments an object. Other keys pass through.

    Templates test whether a key is there, so a key that holds nothing is left out.
    """
    result = {key: value for key, value in message.items() if value is not None}
    if result.get("role") == "developer":
        result["role"] = "system"
    content = result.get("content", result.get("refusal", ""))
    if isinstance(content, list | tuple):
        thoughts = [part.get(k) for part in content if _is_thought(part) for k in THOUGHT_KEYS]
        if thought := "\n".join(each for each in thoughts if isinstance(each, str)):
            result.setdefault("reasoning", thought)
        content = [part for part in content if not _is_thought(part)]
    result["content"] = _text(content)
    if "reasoning" in result:  # templates know the thought by its older name
        result.setdefault("reasoning_content", result["reasoning"])
    calls = result.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise RequestError("messages: tool_calls must be a list", "messages")
    if calls:
        result["tool_calls"] = [_call(call) for call in calls]
    return result


def arguments_object(arguments: Any) -> Mapping[str, Any]:
    """Templates take only an object, and a call that was cut short or garbled has none.

    Its text then goes under the key that Anthropic suggests, so the model sees what it wrote.
    """
    decoded = arguments
    with contextlib.suppress(ValueError, RecursionError):
        for _ in range(2):  # some clients encode it twice
            decoded = msgspec.json.decode(decoded) if decoded and type(decoded) is str else decoded
    if isinstance(decoded, Mapping):
        return decoded
    return {} if decoded in (None, "") else {"INVALID_JSON": arguments}


def _is_thought(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in THOUGHT_PARTS


def _text(content: Any) -> Any:
    if isinstance(content, Mapping):  # a tool's result, which some templates write as JSON
        return content
    texts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, Mapping):
            kind = part.get("type")
            if not isinstance(kind, str) or kind not in TEXT_PARTS:
                raise RequestError(f"messages: {kind!r:.40} content is not supported", "messages")
            part = part.get(TEXT_PARTS[kind])
        if not isinstance(part, str):
            raise RequestError(
                "messages: content must be a string or a list of text parts", "messages"
            )
        texts.append(part)
    return "\n".join(texts)


def _call(call: Any) -> Any:
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        return call  # a template's own format
    function = call["function"]
    arguments = arguments_object(function.get("arguments"))
    return {**call, "function": {**function, "arguments": arguments}}
