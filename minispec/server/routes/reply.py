"""Sorts the text of one chat choice into reasoning, content and tool calls."""

import secrets
from typing import Any

from minispec.server.routes.calls import Call, CallSplitter
from minispec.server.routes.reasoning import ReasoningSplitter

Json = dict[str, Any]


class Reply:
    def __init__(self, thoughts: ReasoningSplitter | None, calls: CallSplitter | None) -> None:
        self.num_calls = 0  # taken so far
        self._thought_splitter = thoughts
        self._call_splitter = calls
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[Call] = []

    def feed(self, text: str, last: bool) -> None:
        if self._thought_splitter:
            reasoning, text = self._thought_splitter.feed(text, last)
            self._reasoning.append(reasoning)
        if self._call_splitter:
            text, calls = self._call_splitter.feed(text, last)
            self._calls += calls
        self._content.append(text)

    def take(self, streaming: bool) -> Json:
        """The fields of a message or a delta, with all that has become certain since the last."""
        content = "".join(self._content)
        # A message of nothing but calls has no content, and a stream may yet turn out to be one.
        calling = self._call_splitter if streaming else self._calls
        fields: Json = {"content": content or (None if calling else "")}
        if self._thought_splitter:
            fields["reasoning"] = fields["reasoning_content"] = "".join(self._reasoning) or None
        if self._calls:
            fields["tool_calls"] = [self._describe(call, streaming) for call in self._calls]
        self._reasoning, self._content, self._calls = [], [], []
        return fields

    def _describe(self, call: Call, streaming: bool) -> Json:
        function = {"name": call.name, "arguments": call.arguments}
        entry: Json = {"index": self.num_calls} if streaming else {}
        self.num_calls += 1
        return entry | {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": function,
        }
