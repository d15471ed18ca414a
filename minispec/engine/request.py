"""One sequence inside the engine, and what a step did for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from minispec.api.drafts import Draft, depths
from minispec.engine.sampling.sampler import Sampler
from minispec.kvcache.table import BlockTable


@dataclass(eq=False)
class Request:
    """Committed tokens, then an optional proposal. A step lets `table.computed` catch up."""

    tokens: list[int]  # committed: the prompt, then the output
    max_len: int  # `tokens` never grows past this
    sampler: Sampler
    table: BlockTable
    proposal: list[Draft] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # of a checked proposal that is no chain
    scored: int | None = None  # how many prompt tokens have their logprobs, while more are wanted
    cached_tokens: int | None = None  # found in the prefix cache at first admission
    request_id: str = ""  # the same for all `n` choices
    error: str | None = None  # set during a step, it ends the request with this cause
    pending: int = 0  # 1 while the last token is a placeholder for a pick that is in flight

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.proposal)

    @property
    def settled(self) -> int:
        """How many of `tokens` will stay: all but a placeholder and a drafter's guesses."""
        return len(self.tokens) - self.pending

    @property
    def decoding(self) -> bool:
        """Whether the prompt is read, so that only the newest token lacks its KV."""
        return self.table.computed == len(self.tokens) - 1 >= self.sampler.prompt_len

    @property
    def room(self) -> int:
        """How many drafts fit on a path, leaving a place for the target's own token."""
        return self.max_len - len(self.tokens) - 1

    @property
    def drafts(self) -> list[int]:
        return [draft.token for draft in self.proposal]


class Outcome(NamedTuple):
    """What one step committed for one request: `accepted` drafts and, unless it ended, a token."""

    request: Request
    drafted: int
    path: Sequence[int]  # the accepted drafts, as indexes into the proposal
    depth: int  # of the deepest draft that was verified

    @classmethod
    def of(cls, request: Request, path: Sequence[int]) -> Self:
        """While the request still has its proposal."""
        drafted = len(request.proposal)
        depth = max(depths(request.parents[:drafted]), default=0) if request.parents else drafted
        return cls(request, drafted, path, depth)

    @property
    def accepted(self) -> int:
        return len(self.path)

    @property
    def request_id(self) -> str:
        return self.request.request_id
