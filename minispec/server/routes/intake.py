"""What a parsed request means: its prompts, its parameters, and how to write its answer.

Everything here is synchronous and changes nothing, so any thread may run it.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from minispec.api.errors import RequestError
from minispec.api.messages import ToolsNotShownError
from minispec.api.params import SamplingParams
from minispec.config import ServerConfig
from minispec.server.http.backend import Backend
from minispec.server.http.failures import FieldError, naming_fields
from minispec.server.routes.choices import ChatRenderer, CompletionRenderer
from minispec.server.routes.reasoning import ReasoningSplitter, thought_state
from minispec.server.routes.render import Renderer
from minispec.server.routes.reply import Reply
from minispec.server.routes.schemas import (
    ChatBody,
    CompletionBody,
    Conversation,
    DetokenizeBody,
    Generation,
    TokenizeBody,
)
from minispec.server.routes.tools import tool_use

Json = dict[str, Any]


@dataclass(frozen=True)
class Order:
    """What the engine is asked to do. `Backend.check` has yet to tokenize and check each prompt."""

    prompts: Sequence[Json]
    params: SamplingParams
    renderer: Renderer
    stream: bool
    prompt_field: str  # of the request, from which the prompts come
    form_field: str  # and `params.structured_outputs`

    def naming_fields(self) -> AbstractContextManager[None]:
        """For the backend's checks."""
        return naming_fields(self.prompt_field, self.form_field)


class Intake:
    def __init__(self, backend: Backend, config: ServerConfig) -> None:
        self._backend = backend
        self._config = config
        self._names = config.model_names(backend.model)
        self._created = int(time.time())

    def models(self) -> Json:
        return {"object": "list", "data": [self.model(name) for name in self._names]}

    def model(self, name: str) -> Json:
        self._check_model(name)
        return {
            "id": name if name in self._names else self._names[0],
            "object": "model",
            "created": self._created,
            "owned_by": "minispec",
            "root": self._backend.model,
            "max_model_len": self._backend.max_model_len,
        }

    def complete(self, body: CompletionBody) -> Order:
        self._check_model(body.model)
        shared = {"add_special_tokens": body.add_special_tokens, **_prompt_options(body)}
        prompts = [
            {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt, **shared}
            for prompt in body.prompts()
        ]
        params = body.params(self._backend.sampling_defaults)
        renderer = CompletionRenderer(body, self._names[0], self._backend.tokenizer)
        return Order(prompts, params, renderer, body.stream, "prompt", body.form_field)

    def chat(self, body: ChatBody) -> Order:
        self._check_model(body.model)
        codec, parser = self._backend.tokenizer, self._config.reasoning_parser
        use = tool_use(body, self._config)
        text, begun = self._render_chat(body, must_show_tools=bool(use and not use.required))
        thought = thought_state(parser, text, begun) if parser else None

        form, form_field = body.form(), body.form_field
        answer = body.response_format.schema_of_answer()
        if use and (grammar := use.grammar(answer, codec, may_think=thought == "optional")):
            form, form_field = {"grammar": grammar}, "tools"
        if form is not None and parser:
            form = {"thought": thought, **form}
        overrides: Json = {"structured_outputs": form, "thought": thought}
        if use:
            overrides["kept_special_tokens"] = use.tags
        params = body.params(self._backend.sampling_defaults, **overrides)

        def new_reply() -> Reply:
            thoughts = ReasoningSplitter(parser, text, begun) if parser else None
            return Reply(thoughts, use.splitter() if use else None)

        prompt = {"prompt": text, "add_special_tokens": False, **_prompt_options(body)}
        renderer = ChatRenderer(body, self._names[0], codec, new_reply)
        return Order([prompt], params, renderer, body.stream, "messages", form_field)

    def tokenize(self, body: TokenizeBody, admit: Callable[[str], None]) -> Json:
        """`admit` sees the text before it is tokenized, and may refuse it."""
        self._check_model(body.model)
        if (body.prompt is None) == (not body.messages):
            raise RequestError("give either prompt or messages")
        codec = self._backend.tokenizer
        text = self._render_chat(body)[0] if body.prompt is None else body.prompt
        special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
        admit(text)
        tokens = codec.encode(text, special)
        limit = self._backend.max_model_len
        return {"count": len(tokens), "max_model_len": limit, "tokens": tokens}

    def detokenize(self, body: DetokenizeBody) -> Json:
        self._check_model(body.model)
        size = self._backend.vocab_size
        if not all(0 <= token < size for token in body.tokens):
            raise FieldError("tokens", f"ids go from 0 to {size - 1}")
        return {"prompt": self._backend.tokenizer.decode(body.tokens)}

    def _render_chat(self, body: Conversation, must_show_tools: bool = False) -> tuple[str, str]:
        """The prompt, and the text of the message that the output is to continue.

        A grammar can force a call from a model that was never shown its tools.
        """
        with naming_fields("messages"):
            messages, options = body.for_template()
            try:
                text = self._backend.tokenizer.render_chat(messages, options)
            except ToolsNotShownError as error:
                if must_show_tools:
                    raise FieldError("tools", str(error)) from None
                text = self._backend.tokenizer.render_chat(messages, options | {"tools": None})
        return text, messages[-1]["content"] if options["continue_final_message"] else ""

    def _check_model(self, name: str | None) -> None:
        if name and name not in (*self._names, self._backend.model):
            problem = f"{name!r:.200} does not exist; this is {self._names[0]!r}"
            raise FieldError("model", problem, "model_not_found", 404)


def _prompt_options(body: Generation) -> Json:
    return {"cache_salt": body.cache_salt, "truncate_prompt_tokens": body.truncate_prompt_tokens}
