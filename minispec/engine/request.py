"""One sequence inside the engine."""

from dataclasses import dataclass, field

from minispec.drafts import Draft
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

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.proposal)

    @property
    def settled(self) -> int:
        """How many of `tokens` will not be taken back. Only a drafter's may be."""
        return len(self.tokens)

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
