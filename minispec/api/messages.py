"""Turns messages in OpenAI's format into what chat templates expect."""

from collections.abc import Mapping
from typing import Any

import msgspec

from minispec.api.errors import RequestError

TEXT_PARTS = ("text", "refusal")  # such a part keeps its text under the name of its type


class ToolsNotShownError(RequestError):
    """The chat template has no place for tools."""


def for_template(message: Mapping[str, Any]) -> dict[str, Any]:
    """Content becomes one string, and a call's arguments an object. Other keys pass through.

    Templates test whether a key is there, so a key that holds nothing is left out.
    """
    result = {key: value for key, value in message.items() if value is not None}
    if result.get("role") == "developer":
        result["role"] = "system"
    result["content"] = _text(result.get("content", result.get("refusal", "")))
    if "reasoning" in result:  # templates know the thought by its older name
        result.setdefault("reasoning_content", result["reasoning"])
    calls = result.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise RequestError("messages: tool_calls must be a list", "messages")
    if calls:
        result["tool_calls"] = [_call(call) for call in calls]
    return result


def _text(content: Any) -> Any:
    if isinstance(content, Mapping):  # a tool's result, which some templates write as JSON
        return content
    texts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, Mapping):
            kind = part.get("type")
            if kind not in TEXT_PARTS:
                raise RequestError(f"messages: {kind!r:.40} content is not supported", "messages")
            part = part.get(kind)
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
    arguments = function.get("arguments") or {}
    problem = f"messages: the arguments of a call of {function.get('name')!r:.80}"
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{problem} are not valid JSON: {error}", "messages") from None
    if not isinstance(arguments, Mapping):
        raise RequestError(f"{problem} must be a JSON object", "messages")
    return {**call, "function": {**function, "arguments": arguments}}
