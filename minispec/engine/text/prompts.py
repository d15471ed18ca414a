"""Checks a prompt and its parameters against what an engine can serve."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minispec.engine.text.tokenizer import Tokenizer
from minispec.errors import RequestError
from minispec.options import is_kind
from minispec.params import SamplingParams

Prompt = str | Sequence[int] | Mapping[str, Any]  # {"prompt": text} or {"prompt_token_ids": ids}


@dataclass(frozen=True)
class Checked:
    """A prompt that the engine will accept with these parameters."""

    text: str | None
    tokens: list[int]
    params: SamplingParams
    max_len: int  # of the prompt and the output together


@dataclass(frozen=True)
class PromptChecker:
    """Holds no state, so that servers can tokenize away from the engine's thread."""

    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    num_blocks: int
    block_size: int

    def check(self, prompt: Prompt, params: SamplingParams) -> Checked:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"expected SamplingParams, not {type(params).__name__}")
        params = dataclasses.replace(params)  # checks fields set since, and guards against more
        text, tokens = self._tokenize(prompt)
        if not tokens:
            raise RequestError("the prompt is empty")
        if len(tokens) + (params.max_tokens != 0) > self.max_model_len:
            raise RequestError(
                f"the prompt has {len(tokens)} tokens, which leaves no room for output within the "
                f"maximum context length (max_model_len) of {self.max_model_len}"
            )
        tokens = self.check_ids("the prompt", tokens)
        self.check_ids("stop_token_ids", params.stop_token_ids or ())
        self.check_ids("logit_bias", params.logit_bias or ())
        if params.stop and self.tokenizer.hf is None:
            raise RequestError("stop strings need a tokenizer, and this model has none")
        capacity = self.num_blocks * self.block_size
        wanted = capacity + 1 if params.max_tokens is None else len(tokens) + params.max_tokens
        max_len = min(wanted, self.max_model_len)
        if (needed := max(len(tokens), max_len - 1)) > capacity:  # the last token needs no KV
            raise RequestError(
                f"a prompt of {len(tokens)} tokens with max_tokens {params.max_tokens} needs KV "
                f"for {needed} tokens, but the cache holds {capacity} ({self.num_blocks} blocks of "
                f"{self.block_size}); shorten the request or raise num_kv_blocks"
            )
        return Checked(text, tokens, params, max_len)

    def check_ids(self, name: str, ids: Iterable[Any]) -> list[int]:
        for token in ids:
            if not ((type(token) is int or is_kind(token, int)) and 0 <= token < self.vocab_size):
                raise RequestError(
                    f"{name} holds {token!r:.40}, which is no token id from 0 to "
                    f"{self.vocab_size - 1}"
                )
        return [int(token) for token in ids]

    def _tokenize(self, prompt: Any) -> tuple[str | None, list[Any]]:
        text, special = prompt if isinstance(prompt, str) else None, True
        if isinstance(prompt, Mapping):
            special = bool(prompt.get("add_special_tokens", True))
            text, prompt = (
                prompt.get("prompt"),
                prompt.get("prompt_token_ids", prompt.get("prompt")),
            )
        if isinstance(prompt, str):
            if len(prompt) > self.max_model_len * self.tokenizer.max_token_characters > 0:
                raise RequestError(  # not worth the seconds that counting its tokens would take
                    f"the prompt has {len(prompt)} characters, far too many for the maximum "
                    f"context length (max_model_len) of {self.max_model_len} tokens"
                )
            return text, self.tokenizer.encode(prompt, special)
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, list | tuple | range):
            raise RequestError("a prompt is a string, or {'prompt_token_ids': [...]}")
        return text, list(prompt)
