"""What the HTTP layer needs from the thing that it serves."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

from minispec.api.grammar_effort import Terms
from minispec.api.outputs import RequestOutput
from minispec.api.params import SamplingParams
from minispec.engine.job import Job


class HttpJob(Job):
    def __init__(self, prompts: Sequence[Any], num_sequences: int, streaming: bool) -> None:
        super().__init__(prompts)
        self.num_sequences = num_sequences
        self.streaming = streaming
        self.changed = asyncio.Event()
        self.on_added: Callable[[RequestOutput, Any], None] = lambda *_: None
        self.on_ended: Callable[[], None] = lambda: None

    def added(self, result: RequestOutput, prompt: Any) -> None:
        self.on_added(result, prompt)

    def wake(self) -> None:
        self.on_ended()

    @property
    def finished(self) -> bool:
        return bool(self.results) and all(result.finished for result in self.results)


class CheckedPrompt(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def cache_salt(self) -> str: ...

    @property
    def tokens(self) -> list[int]: ...

    @property
    def max_len(self) -> int: ...


class TextCodec(Protocol):
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str: ...

    def token_bytes(self, token: int) -> bytes: ...

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]
    ) -> str: ...

    def info(self) -> dict[str, Any]: ...


class Backend(Protocol):
    """`open` and `release` belong to the event loop; any thread may use the rest."""

    model: str
    max_model_len: int
    vocab_size: int
    sampling_defaults: Mapping[str, Any]

    @property
    def tokenizer(self) -> TextCodec: ...

    def check_params(self, params: SamplingParams, terms: Terms) -> Any:
        """Validate, and compile a grammar, once for all prompts. Raises RequestError.

        It keeps to the `terms`, and so may raise MoreEffortError.
        """

    def check(self, prompt: Mapping[str, Any], params: Any) -> CheckedPrompt:
        """Tokenize and validate, or raise RequestError. Takes what `check_params` returned."""

    def open(self, job: HttpJob) -> None:
        """Hand a job to the engine, or raise UnavailableError."""

    def release(self, job: HttpJob) -> None:
        """Nobody reads this job any more. What is unfinished of it is aborted. Repeatable."""

    def health(self) -> dict[str, Any]:
        """Raises UnavailableError if the engine has died."""

    def metrics(self) -> bytes: ...
