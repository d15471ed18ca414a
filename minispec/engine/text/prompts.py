"""Checks a prompt and its parameters against what an engine can serve."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minispec.api.errors import ContextLengthError, RequestError
from minispec.api.grammar_effort import UNLIMITED, Terms
from minispec.api.options import is_kind
from minispec.api.params import SamplingParams
from minispec.engine.text.grammar import Grammar, GrammarCompiler
from minispec.engine.text.tokenizer import Tokenizer

# A dict holds `prompt` or `prompt_token_ids`. It may hold `add_special_tokens`, `cache_salt` and
# `truncate_prompt_tokens`.
Prompt = str | Sequence[int] | Mapping[str, Any]

MAX_SALT_CHARACTERS = 1024
MAX_TRUNCATED_CHARACTERS = 2**20  # a text that is to be truncated may always be this long


@dataclass(frozen=True)
class CheckedParams:
    """Parameters that the engine will accept. Any number of prompts can share them."""

    params: SamplingParams
    grammar: Grammar | None = None


@dataclass(frozen=True)
class Checked:
    """A prompt that the engine will accept with these parameters."""

    text: str | None
    tokens: list[int]
    params: SamplingParams
    max_len: int  # of the prompt and the output together
    cache_salt: str = ""  # a hash of the client's, and so fit to tell a drafter
    grammar: Grammar | None = None


@dataclass(frozen=True)
class PromptChecker:
    """Safe in any thread, so that servers can tokenize and compile away from the engine's."""

    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    num_blocks: int
    block_size: int
    grammars: GrammarCompiler | None = None

    def check_params(self, params: SamplingParams, terms: Terms = UNLIMITED) -> CheckedParams:
        """The part of `check` that is the same for every prompt."""
        if not isinstance(params, SamplingParams):
            raise RequestError(f"expected SamplingParams, not {type(params).__name__}")
        params = dataclasses.replace(params)  # checks fields set since, and guards against more
        self._check_ids("stop_token_ids", params.stop_token_ids or ())
        self._check_ids("logit_bias", params.logit_bias or ())
        if params.stop and self.tokenizer.hf is None:
            raise RequestError("stop strings need a tokenizer, and this model has none", "stop")
        if params.structured_outputs is None:
            return CheckedParams(params)
        if not self.grammars:
            raise RequestError(
                "structured_outputs needs a checker with a GrammarCompiler", "structured_outputs"
            )
        return CheckedParams(params, self.grammars.compile(params.structured_outputs, terms))

    def check(self, prompt: Prompt, params: SamplingParams | CheckedParams) -> Checked:
        shared = params if isinstance(params, CheckedParams) else self.check_params(params)
        params = shared.params
        options = prompt if isinstance(prompt, Mapping) else {}
        salt = _hash_salt(options.get("cache_salt"))
        keep = self._tokens_to_keep(options.get("truncate_prompt_tokens"), params)
        text, tokens = self._tokenize(prompt, truncating=keep is not None)
        if keep is not None and keep < len(tokens):
            tokens = self._check_ids("prompt", tokens[-keep:])
            text = None if text is None else self.tokenizer.decode(tokens)
        if not tokens:
            raise RequestError("the prompt is empty", "prompt")
        if len(tokens) + (params.max_tokens != 0) > self.max_model_len:
            raise ContextLengthError(
                f"the prompt has {len(tokens)} tokens, which leaves no room for output within the "
                f"maximum context length (max_model_len) of {self.max_model_len}"
            )
        tokens = self._check_ids("prompt", tokens)
        capacity = self.num_blocks * self.block_size
        wanted = capacity + 1 if params.max_tokens is None else len(tokens) + params.max_tokens
        max_len = min(wanted, self.max_model_len)
        if (needed := max(len(tokens), max_len - 1)) > capacity:  # the last token needs no KV
            raise RequestError(
                f"a prompt of {len(tokens)} tokens with max_tokens {params.max_tokens} needs KV "
                f"for {needed} tokens, but the cache holds {capacity} ({self.num_blocks} blocks of "
                f"{self.block_size}); shorten the request or raise num_kv_blocks",
                "prompt",
            )
        return Checked(text, tokens, params, max_len, salt, shared.grammar)

    def _check_ids(self, name: str, ids: Iterable[Any]) -> list[int]:
        for token in ids:
            if not ((type(token) is int or is_kind(token, int)) and 0 <= token < self.vocab_size):
                holder = "the prompt" if name == "prompt" else name
                raise RequestError(
                    f"{holder} holds {token!r:.40}, which is no token id from 0 to "
                    f"{self.vocab_size - 1}",
                    name,
                )
        return [int(token) for token in ids]

    def _tokens_to_keep(self, wanted: Any, params: SamplingParams) -> int | None:
        """Of the prompt's end. -1 asks for as many as leave room for the output."""
        if wanted is None:
            return None
        if not is_kind(wanted, int) or not (wanted == -1 or 1 <= wanted <= self.max_model_len):
            raise RequestError(
                f"truncate_prompt_tokens must be -1, or from 1 to the maximum context length "
                f"(max_model_len) of {self.max_model_len}, not {wanted!r:.40}",
                "truncate_prompt_tokens",
            )
        if wanted != -1:
            return int(wanted)
        output = 1 if params.max_tokens is None else params.max_tokens
        if output >= self.max_model_len:
            raise RequestError(
                f"max_tokens {output} leaves no room for a prompt within the maximum context "
                f"length (max_model_len) of {self.max_model_len}",
                "max_tokens",
            )
        return self.max_model_len - output

    def _tokenize(self, prompt: Any, truncating: bool) -> tuple[str | None, list[Any]]:
        text, special = prompt if isinstance(prompt, str) else None, True
        if isinstance(prompt, Mapping):
            special = bool(prompt.get("add_special_tokens", True))
            text, prompt = (
                prompt.get("prompt"),
                prompt.get("prompt_token_ids", prompt.get("prompt")),
            )
        if isinstance(prompt, str):
            limit = self.max_model_len * self.tokenizer.max_token_characters
            if limit and len(prompt) > max(limit, MAX_TRUNCATED_CHARACTERS if truncating else 0):
                raise ContextLengthError(  # not worth the seconds that tokenizing would take
                    f"the prompt has {len(prompt)} characters, far too many for the maximum "
                    f"context length (max_model_len) of {self.max_model_len} tokens"
                )
            return text, self.tokenizer.encode(prompt, special)
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, list | tuple | range):
            raise RequestError("a prompt is a string, or {'prompt_token_ids': [...]}", "prompt")
        return text, list(prompt)


def _hash_salt(salt: Any) -> str:
    if salt is None:
        return ""
    if not isinstance(salt, str) or not 0 < len(salt) <= MAX_SALT_CHARACTERS:
        raise RequestError(
            f"cache_salt must be a string of 1 to {MAX_SALT_CHARACTERS} characters", "cache_salt"
        )
    return hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()
