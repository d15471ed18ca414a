"""Splits `<think>…</think>` from the answer, piece by piece as text arrives."""

OPEN, CLOSE = "<think>", "</think>"


class ReasoningSplitter:
    """The pieces that it returns join to the same two texts, however the input is cut."""

    def __init__(self, parser: str, prompt: str) -> None:
        # A template may write the opening tag itself, or both tags to turn thinking off.
        # R1 always thinks, even where nobody writes the opening tag.
        tail = prompt.rstrip()
        self._thinking = tail.endswith(OPEN) or (
            parser == "deepseek_r1" and not tail.endswith(CLOSE)
        )
        self._may_open = not tail.endswith(CLOSE)
        self._after_tag = self._thinking
        self._held = ""

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are certain now."""
        text, self._held = self._held + text, ""
        if self._may_open:
            head = text.lstrip()
            if head.startswith(OPEN):
                text, self._thinking, self._after_tag = head[len(OPEN) :], True, True
            elif OPEN.startswith(head) and not last:
                self._held = text
                return "", ""
            self._may_open = False
        text = self._skip_blank_lines(text)
        if not self._thinking:
            return "", text
        reasoning, closed, answer = text.partition(CLOSE)
        if closed:
            self._thinking, self._after_tag = False, True
            return reasoning, self._skip_blank_lines(answer)
        start = text.rfind("<")
        if start >= 0 and CLOSE.startswith(text[start:]) and not last:
            reasoning, self._held = text[:start], text[start:]
        return reasoning, ""

    def _skip_blank_lines(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
