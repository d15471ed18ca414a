"""Turns a growing output into text, and finds its stop strings, at a constant cost per token."""

from tokenizers.decoders import DecodeStream

from minispec.engine.text.tokenizer import Tokenizer
from minispec.params import SamplingParams

CONTEXT_TOKENS = 4  # of the prompt: some tokenizers drop the leading space of a text's first word


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams) -> None:
        self.stop_string: str | None = None  # set once one is found
        self._tokenizer = tokenizer
        self._params = params
        self._undecoded: list[int] = []  # tokens that end inside a character
        self._held = ""  # text that may be the start of a stop string
        context = prompt[-CONTEXT_TOKENS:]
        if tokenizer.decode(context).endswith("\ufffd"):
            context = []  # the stream would hold these back, and then emit them as output
        self._stream = DecodeStream(context, params.skip_special_tokens)

    def add(self, token: int, may_stop: bool = True) -> str:
        """The text that this token makes safe to show."""
        if self._tokenizer.hf is None:
            return ""
        self._undecoded.append(token)
        try:
            new = self._stream.step(self._tokenizer.backend, token)
        except Exception:  # `tokenizers` raises this when invalid bytes change text it has emitted
            new = self._restart()
        if new is None:
            return ""
        self._undecoded.clear()
        if not (stops := self._params.stop):
            return str(new)
        text = self._held + new
        found = [
            (start + len(stop), start, stop)
            for stop in stops
            if may_stop and (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if found:
            end, start, self.stop_string = min(found)
            self._held = ""
            return text[: end if self._params.include_stop_str_in_output else start]
        safe = min(_partial_match(text, stop) for stop in stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was still held back when the output ended."""
        return self._held + self._restart()

    def _restart(self) -> str:
        self._stream = DecodeStream([], self._params.skip_special_tokens)
        return self._tokenizer.decode(self._undecoded, self._params.skip_special_tokens)


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
