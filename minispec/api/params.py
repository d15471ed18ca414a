"""What a request asks of the sampler."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from minispec.api.errors import RequestError
from minispec.api.options import check_names, check_options, is_kind, option

GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature can overflow
FORMS = ("json", "json_object", "regex", "choice", "grammar")
# Between JSON's tokens: enough to indent, and too little for a model to get lost in.
JSON_WHITESPACE = r" |\n{1,2}[ \t]{0,40}"
JSON_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
THOUGHT_TAGS = "<think>", "</think>"


@dataclass
class SamplingParams:
    """How to choose tokens and when to stop. The names and defaults are vLLM's."""

    n: int = option(1, "completions of each prompt", ge=1)
    temperature: float = option(1.0, "0 is greedy", ge=0, le=1e6)
    top_p: float = option(1.0, "keep the likeliest tokens up to this total", ge=0, le=1)
    top_k: int = option(0, "keep this many tokens; 0 or -1 keeps all", ge=-1, le=2**31)
    min_p: float = option(0.0, "drop tokens below this share of the likeliest", ge=0, le=1)
    seed: int | None = option(None, "makes sampling repeatable, with or without a drafter")
    max_tokens: int | None = option(16, "None runs to the end of the context", ge=0)
    min_tokens: int = option(0, "no stop before this many tokens", ge=0, le=2**31)
    stop: Sequence[str] | None = option(None, "a string or strings that end the text")
    stop_token_ids: Sequence[int] | None = option(None, "tokens that end the output")
    ignore_eos: bool = option(False, "go on past the model's end tokens")
    logprobs: int | None = option(None, "alternatives to report at each output token", ge=0)
    prompt_logprobs: int | None = option(None, "the same for each prompt token", ge=0)
    presence_penalty: float = option(0.0, "taken off tokens already generated", ge=-2, le=2)
    frequency_penalty: float = option(0.0, "taken off once for each occurrence", ge=-2, le=2)
    repetition_penalty: float = option(1.0, "divides tokens seen before", ge=1e-6, le=1e6)
    logit_bias: Mapping[int, float] | None = option(None, "added to these tokens' logits")
    skip_special_tokens: bool = option(True, "leave special tokens out of the text")
    include_stop_str_in_output: bool = option(False, "keep the stop string or token in the text")
    speculative: bool = option(True, "False decodes this request without drafts")
    structured_outputs: Mapping[str, Any] | None = option(None, "the form of the output")
    kept_special_tokens: Sequence[str] | None = option(None, "these stay in the text regardless")
    thought: str | None = option(
        None,
        "stop strings apply after </think>: the prompt has left a thought open, or one is optional",
        choices=("open", "optional"),
    )

    def __post_init__(self) -> None:
        check_options(self, RequestError)
        stop = _listed("stop", [self.stop] if isinstance(self.stop, str) else self.stop, str)
        self.stop = [string for string in stop if string]
        self.stop_token_ids = _listed("stop_token_ids", self.stop_token_ids, int)
        self.kept_special_tokens = _listed("kept_special_tokens", self.kept_special_tokens, str)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens {self.min_tokens} exceeds max_tokens {self.max_tokens}", "min_tokens"
            )
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise RequestError(
                "max_tokens must be at least 1, unless the prompt is being scored", "max_tokens"
            )
        bias = self.logit_bias or {}
        if not isinstance(bias, Mapping) or not all(
            is_kind(token, int) and is_kind(value, float) and abs(value) <= 100
            for token, value in bias.items()
        ):
            raise RequestError(
                "logit_bias must map token ids to numbers from -100 to 100", "logit_bias"
            )
        self.logit_bias = {int(token): float(value) for token, value in bias.items()}
        if self.structured_outputs is not None:
            StructuredOutputs.read(self.structured_outputs)

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_p == 0


@dataclass
class StructuredOutputs:
    """The keys of `SamplingParams.structured_outputs`. All but `thought` are vLLM's."""

    json: Mapping[str, Any] | str | None = option(None, "a JSON schema, or its text")
    json_object: bool = option(False, "any JSON object")
    regex: str | None = option(None, "matches the whole output")
    choice: Sequence[str] | None = option(None, "the output is one of these")
    grammar: str | None = option(None, "in llguidance's Lark, or in GBNF")
    disable_any_whitespace: bool = option(False, "JSON on one line, spaced as json.dumps does")
    whitespace_pattern: str | None = option(None, "a regex for the space between JSON's tokens")
    disable_additional_properties: bool = option(False, "only properties that the schema lists")
    thought: str | None = option(
        None,
        "the form starts after </think>: the prompt has left a thought open, or one is optional",
        choices=("open", "optional"),
    )

    @classmethod
    def read(cls, keys: Mapping[str, Any]) -> Self:
        """A key whose value is None counts as left out."""
        if not isinstance(keys, Mapping):
            raise RequestError(
                f"structured_outputs must be a dict with one of {', '.join(FORMS)}",
                "structured_outputs",
            )
        given = {key: value for key, value in keys.items() if value is not None}
        try:
            check_names(given, cls, RequestError)
            return cls(**given)
        except RequestError as error:
            raise RequestError(f"structured_outputs: {error}", "structured_outputs") from None

    def __post_init__(self) -> None:
        check_options(self, RequestError)
        forms = [getattr(self, name) for name in FORMS]
        if sum(form is not None and form is not False for form in forms) != 1:
            raise RequestError(f"give exactly one of {', '.join(FORMS)}")
        if not isinstance(self.json, Mapping | str | None):
            raise RequestError("json must be a schema, as a dict or as text")
        if self.choice is not None:
            if not isinstance(self.choice, list | tuple) or not self.choice:
                raise RequestError("choice must be a list of at least one str")
            self.choice = _listed("choice", self.choice, str)
        if self.disable_any_whitespace and self.whitespace_pattern is not None:
            raise RequestError("give disable_any_whitespace or whitespace_pattern, not both")


def _listed(name: str, values: Iterable[Any] | None, kind: type) -> list[Any]:
    if values is None:
        return []
    if isinstance(values, Iterable):
        values = list(values)
        if all(is_kind(value, kind) for value in values):
            return [kind(value) for value in values]
    raise RequestError(f"{name} must be a list of {kind.__name__}", name)
