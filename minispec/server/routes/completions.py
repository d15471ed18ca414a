"""OpenAI's /v1/completions."""

import codecs
import functools
import itertools
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from minispec.api.outputs import Logprobs
from minispec.api.params import SamplingParams
from minispec.server.http import limits
from minispec.server.http.admission import GenerationRequest
from minispec.server.http.backend import TextCodec
from minispec.server.http.body import Json
from minispec.server.http.budget import Claim
from minispec.server.http.failures import FieldError
from minispec.server.routes.common import logprobs
from minispec.server.routes.common.logprobs import Scores, Spellings
from minispec.server.routes.common.render import Cursor, Renderer
from minispec.server.routes.common.sampling import NumLogprobs, SamplingBody
from minispec.server.routes.common.served import ServedModel


class CompletionBody(SamplingBody):
    prompt: Any
    echo: bool = False
    logprobs: NumLogprobs | None = None
    add_special_tokens: bool = True

    def prompts(self) -> list[str | list[Any]]:
        """A string, a list of token ids, or a list of either."""
        several = isinstance(self.prompt, list) and self.prompt and type(self.prompt[0]) is not int
        prompts = self.prompt if several else [self.prompt]
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise FieldError("prompt", "give a string, a list of token ids, or a list of those")
        if len(prompts) > limits.MAX_PROMPTS:
            raise FieldError("prompt", f"at most {limits.MAX_PROMPTS} prompts in one request")
        return list(prompts)

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        scored = self.prompt_logprobs
        if self.echo and scored is None:
            scored = self.logprobs
            if scored is None and self.max_tokens == 0:
                scored = 0  # the engine takes a request for no tokens only as one for scores
        # A model's own max_new_tokens is for chats. OpenAI's default here is 16.
        defaults = {name: value for name, value in defaults.items() if name != "max_tokens"}
        return self._params(defaults, prompt_logprobs=scored)


def complete(served: ServedModel, data: bytes, claim: Claim) -> GenerationRequest:
    claim.queue(1)  # so that a full queue refuses it unparsed
    body = CompletionBody.parse(data)
    served.check_name(body.model)
    served.check_logprobs(logprobs=body.logprobs, prompt_logprobs=body.prompt_logprobs)
    shared = {"add_special_tokens": body.add_special_tokens, **body.prompt_options()}
    prompts = [
        {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt, **shared}
        for prompt in body.prompts()
    ]
    params = body.params(served.backend.sampling_defaults)
    details = served.config.enable_prompt_tokens_details
    renderer = CompletionRenderer(body, served.name, served.backend.tokenizer, details)
    return GenerationRequest(prompts, params, renderer, body.stream, "prompt", body.form_field)


class CompletionRenderer(Renderer):
    def __init__(
        self, body: CompletionBody, model: str, codec: TextCodec, shows_cached_tokens: bool = True
    ) -> None:
        super().__init__(body, "cmpl", "text_completion", model, codec, shows_cached_tokens)
        self._body = body
        self._codec = codec
        # No lambda of `self`: a cycle would keep a finished request until a full collection.
        skip = body.skip_special_tokens is not False
        new_offsets = functools.partial(Offsets, self._spellings, skip)
        self._offsets: dict[int, Offsets] = defaultdict(new_offsets)

    def _write(self, cursor: Cursor, new: range) -> Generator[bytes, None, Json]:
        output, result = cursor.output, cursor.result
        prompt = result.prompt_token_ids
        echoing = self._body.echo and new.start == 0
        echoed = ""
        if echoing:
            echoed = self._codec.decode(prompt) if result.prompt is None else result.prompt
            yield b""
        text = echoed + "".join(output.pieces[new.start : new.stop])
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None}
        counter = self._offsets[cursor.index]
        parts = [Scores(output.token_ids, output.logprobs or (), new)]
        offsets: Iterator[int] = counter.of_output(parts[0].tokens())
        if echoing:
            parts.insert(0, Scores(prompt, result.prompt_logprobs or (), range(len(prompt))))
            offsets = itertools.chain(counter.of_prompt(prompt, echoed), offsets)
        top = max(self._body.logprobs, self._body.prompt_logprobs or 0)
        return {"text": text, "logprobs": _logprobs(parts, offsets, top, self._spellings)}


class Offsets:
    """Where each token of one choice starts in its text, in characters."""

    def __init__(self, spellings: Spellings, skip_special_tokens: bool) -> None:
        self._spellings = spellings
        self._skip_special_tokens = skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0

    def of_prompt(self, tokens: Iterable[int], text: str) -> Iterator[int]:
        """A tokenizer may have added a token or a space that the text lacks."""
        encoded, position = text.encode(), 0
        for token in tokens:
            raw = self._spellings.raw(token)
            if not encoded.startswith(raw, position):
                raw = b"" if self._spellings.is_special(token) else raw.removeprefix(b" ")
            position += len(raw)
            yield min(self._advance(raw), len(text))
        self._decoder.reset()
        self._characters = len(text)

    def of_output(self, tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            skipped = self._skip_special_tokens and self._spellings.is_special(token)
            yield self._advance(b"" if skipped else self._spellings.raw(token))

    def _advance(self, raw: bytes) -> int:
        if raw and raw[0] & 0xC0 != 0x80:  # a character starts, so an unfinished one is broken
            self._characters += len(self._decoder.decode(b"", final=True))
        start = self._characters
        self._characters += len(self._decoder.decode(raw))
        return start


def _logprobs(
    parts: Sequence[Scores], offsets: Iterable[int], top: int, spellings: Spellings
) -> Json:
    def alternatives(row: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, entry in logprobs.ranked(row):  # of two that read the same, the likelier
            named.setdefault(spellings.name(token), logprobs.value(entry))
        return named

    names = (spellings.name(token) for part in parts for token in part.tokens())
    values = (row and logprobs.value(row[token]) for token, row in itertools.chain(*parts))
    others = (row and alternatives(row) for _, row in itertools.chain(*parts))
    return {
        "tokens": logprobs.array(names, 0),
        "token_logprobs": logprobs.array(values, top),
        "top_logprobs": logprobs.array(others, top),
        "text_offset": logprobs.array(offsets, 0),
    }
