"""One sequence inside the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from minispec.engine.sampling import Sampler
from minispec.kvcache.table import BlockTable


class Draft(NamedTuple):
    """A guessed token, and the sparse distribution q that it was drawn from, if it was drawn."""

    token: int
    q_ids: Sequence[int] = ()
    q_probs: Sequence[float] = ()
    confidence: float = 0.5  # the drafter's largest probability here, whichever token it drew
    alternatives: Sequence[tuple[int, float]] = ()  # other tokens, and their shares of the rest


@dataclass(eq=False)
class Request:
    """Committed tokens, then an optional proposal. A step lets `table.computed` catch up."""

    tokens: list[int]  # committed: the prompt, then the output
    max_len: int  # `tokens` never grows past this
    sampler: Sampler
    table: BlockTable
    proposal: list[Draft] = field(default_factory=list)
    held: bool = False  # a proposer keeps it out of the coming step
    drafting: bool = False  # a drafter's session: its proposal is extended, not verified
    scored: int | None = None  # how many prompt tokens have their logprobs, while more are wanted
    cached_tokens: int | None = None  # found in the prefix cache at first admission

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.proposal)

    @property
    def decoding(self) -> bool:
        """Whether the prompt is read, so that only the newest token lacks its KV."""
        return self.table.computed == len(self.tokens) - 1 >= self.sampler.prompt_len

    @property
    def room(self) -> int:
        """How many drafts fit, leaving a place for the target's own token."""
        return self.max_len - len(self.tokens) - 1

    @property
    def drafts(self) -> list[int]:
        return [draft.token for draft in self.proposal]

    def slice(self, start: int, end: int) -> list[int]:
        """Positions `start` to `end` of the committed tokens followed by the proposal."""
        committed = len(self.tokens)
        drafts = self.drafts[max(0, start - committed) : max(0, end - committed)]
        return self.tokens[start:end] + drafts
