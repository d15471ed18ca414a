"""Splits `<think>…</think>` from the answer, piece by piece as text arrives."""

from minispec.api.params import THOUGHT_TAGS

OPEN, CLOSE = THOUGHT_TAGS


def thought_state(parser: str, prompt: str, begun: str = "") -> str | None:
    """Whether the output starts in a thought that is "open", or may start one ("optional").

    `begun` is the end of the prompt that is the assistant's own, if the output continues a message.
    """
    opened, closed = begun.rfind(OPEN), begun.rfind(CLOSE)
    if opened != closed:
        return "open" if opened > closed else None
    # A template may write the opening tag itself, or both tags to turn thinking off.
    before = prompt.rstrip().removesuffix(begun.strip()).rstrip()
    if before.endswith(CLOSE):
        return None
    if before.endswith(OPEN) or parser == "deepseek_r1":  # R1 thinks even without the tag
        return "open"
    return None if begun.strip() else "optional"


class ReasoningSplitter:
    """The pieces that it returns join to the same two texts, however the input is cut."""

    def __init__(self, parser: str, prompt: str, begun: str = "") -> None:
        state = thought_state(parser, prompt, begun)
        own = begun.strip()
        self.thinking = state == "open"
        self._may_open = state is not None and not own
        self._after_tag = own.endswith((OPEN, CLOSE)) if own else self.thinking
        self._held = ""
        self._blank: list[str] = []  # the output so far, while it is only space

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are certain now."""
        if self._may_open and not (self._held or text.strip() or last):
            self._blank.append(text)
            return "", ""
        text, self._held = self._held + text, ""
        if self._may_open:
            head = text.lstrip()
            if head.startswith(OPEN):
                text, self.thinking, self._after_tag = head[len(OPEN) :], True, True
            elif OPEN.startswith(head) and not last:
                self._held = text
                return "", ""
            else:
                text = "".join(self._blank) + text
            self._may_open = False
        text = self._skip_blank_lines(text)
        if not self.thinking:
            return "", text
        reasoning, closed, answer = text.partition(CLOSE)
        if closed:
            self.thinking, self._after_tag = False, True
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
