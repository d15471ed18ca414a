"""Writes one choice of a completion or of a chat."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from typing import Any

from minispec.server.http.backend import TextCodec
from minispec.server.routes import scores
from minispec.server.routes.render import Cursor, Renderer
from minispec.server.routes.reply import Reply
from minispec.server.routes.schemas import ChatBody, CompletionBody
from minispec.server.routes.scores import Offsets, Scores

Json = dict[str, Any]
TOKENS_PER_PIECE = 1024  # whose text is searched for tags


class CompletionRenderer(Renderer):
    def __init__(self, body: CompletionBody, model: str, codec: TextCodec) -> None:
        super().__init__(body, "cmpl", "text_completion", model, codec)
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
        return {
            "text": text,
            "logprobs": scores.for_completion(parts, offsets, top, self._spellings),
        }


class ChatRenderer(Renderer):
    def __init__(
        self, body: ChatBody, model: str, codec: TextCodec, new_reply: Callable[[], Reply]
    ) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, "chatcmpl", kind, model, codec)
        self._body = body
        self._replies: dict[int, Reply] = defaultdict(new_reply)

    def _write(self, cursor: Cursor, new: range) -> Generator[bytes, None, Json]:
        body, output, reply = self._body, cursor.output, self._replies[cursor.index]
        start = new.start
        while new.stop - start > TOKENS_PER_PIECE:
            reply.feed("".join(output.pieces[start : start + TOKENS_PER_PIECE]), last=False)
            start += TOKENS_PER_PIECE
            yield b""
        reply.feed("".join(output.pieces[start : new.stop]), last=cursor.done)
        message = reply.take(body.stream)
        if new.start == 0:
            message = {"role": "assistant", **message, "refusal": None}
        fields: Json = {"delta" if body.stream else "message": message, "logprobs": None}
        if output.logprobs is not None:
            scored = Scores(output.token_ids, output.logprobs, new)
            fields["logprobs"] = scores.for_chat(scored, body.top_logprobs, self._spellings)
        if cursor.done and output.finish_reason == "stop" and reply.num_calls:
            fields["finish_reason"] = "tool_calls"
        return fields

    def _beside_choices(self) -> Json:
        return self._about_prompt(self._results[0])  # where vLLM puts a chat's
