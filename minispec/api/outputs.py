"""What a request returns.

These objects grow in place while the request runs. The engine only appends, adds to `token_ids`
after the lists that run parallel to it, and sets `finish_reason` last. So another thread can
follow a request with nothing but an index.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from minispec.api.errors import MinispecError


@dataclass
class Logprob:
    """A token under the model's own distribution, before temperature, penalties and bias."""

    logprob: float
    rank: int  # 1 is the likeliest
    decoded_token: str = ""


Logprobs = dict[int, Logprob]  # by token id: the token at this position, then the likeliest ones


@dataclass
class Speculation:
    rounds: int = 0  # target passes that verified at least one draft
    drafted: int = 0
    accepted: int = 0

    @property
    def accepted_length(self) -> float:
        """Tokens gained per round, counting the target's own."""
        return 1 + self.accepted / self.rounds if self.rounds else 1.0

    def add(self, drafted: int, accepted: int) -> None:
        self.rounds += 1
        self.drafted += drafted
        self.accepted += accepted


@dataclass
class CompletionOutput:
    index: int
    token_ids: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)  # the text that each token released
    logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None  # stop, length, abort or error
    stop_reason: str | int | None = None  # the stop string or stop token, if the request named it
    error: str | None = None  # the cause, if `finish_reason` is error
    grammar_failed: bool = False  # the cause is the request's own grammar, not the engine

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        pairs = zip(self.token_ids, self.logprobs, strict=False)
        return sum(logprobs[token].logprob for token, logprobs in pairs)


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprobs | None] | None = None  # the first token has none
    num_cached_tokens: int = 0
    speculation: Speculation = field(default_factory=Speculation)

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)


@dataclass(frozen=True)
class OutputPiece:
    """What a stream adds to one choice. Only its last piece has a `finish_reason`."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    logprobs: list[Logprobs] | None = None


class GenerationError(MinispecError):
    """A request failed while it ran. `results` holds all that the call produced, in order."""

    def __init__(self, message: str, results: Sequence[RequestOutput] = ()) -> None:
        super().__init__(message)
        self.results = list(results)
