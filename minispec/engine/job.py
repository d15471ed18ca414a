"""What a caller hands to the engine's thread, and how it hears back."""

from collections.abc import Callable, Sequence
from typing import Any

from minispec.api.outputs import RequestOutput


class Job:
    """The prompts of one call of an `LLM`, or of one HTTP request.

    Readers follow `results` as they grow, so nothing queues up behind a slow one. The engine's
    thread calls the methods, which each kind of caller overrides.
    """

    def __init__(self, prompts: Sequence[Any]) -> None:
        self.prompts = prompts  # as `PromptChecker.check` returned them
        self.name = "request"  # the ids of its requests start with it
        self.arrived_s: float | None = None  # by the engine's clock, if its wait is to count
        self.results: list[RequestOutput] = []  # empty until the engine has every prompt
        self.unfinished = len(prompts)
        self.error: BaseException | None = None
        self.withdrawn = False  # by its caller
        self.dropped = False  # by the engine's thread, which aborts what is unfinished
        self.ended = False  # the engine holds nothing of it any more
        self.alone: Callable[[], None] | None = None  # to run after earlier jobs, and before later

    def run(self, work: Callable[[], None]) -> None:
        """All that the engine does for this job passes through here."""
        work()

    def added(self, result: RequestOutput, prompt: Any) -> None:
        """The engine has taken one prompt, and has not stepped since."""

    def grew(self) -> None:
        """`results` is there, or a step has added to it."""

    def ending(self, last: bool) -> None:
        """No more is to come. After the `last` job, the engine has no other."""

    def wake(self) -> None:
        """The job has ended. This must not raise."""
