"""What a policy is: a function from measurements to the plan of the next round, with no I/O."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from minispec.api.drafts import ROOT, Draft

T = TypeVar("T")


@dataclass(frozen=True)
class Measurements:
    """What the target knows before a round. Times are moving averages, and 0 until measured."""

    verify_s: float  # T_T: one target pass
    draft_s: float  # T_D: one drafted token as the target sees it, with queueing and the network
    accepted_length: float  # L: tokens from a request that had drafts, counting the bonus token
    rollback_ratio: float  # r: the share of requests whose prepared drafts just turned out wrong
    num_drafts: int  # γ − 1: `num_speculative_tokens`
    batch_size: int = 1
    plain_s: float = 0.0  # a pass of this batch without drafts
    pass_s: Callable[[Any], Any] = lambda tokens: 0.0 * tokens  # by its tokens; takes arrays too
    acceptance: float = 0.0  # the chance of a draft that is not made yet
    reply_s: float = 0.0  # from asking for a repair to its first draft
    step_s: float = 0.0  # from one draft to the next
    speedup: float = 1.0  # of the last rounds, waits included, over plain decoding
    others: int = 0  # decoding requests in the same pass that get no drafts
    reading: bool = False  # the drafter is reading every context, so it cannot be judged yet
    prompt_tokens: int = 0  # that a usual pass reads beside its decoding requests
    longest: int | None = None  # drafts that few proposals exceed; known for large batches only
    tree_nodes: int | None = None  # the setting of that name
    unsettled: bool = False  # the drafters have changed, sessions have moved, or one is on trial
    level_s: float = 0.0  # of a head that drafts to the plan's full depth before any draft is seen

    @property
    def drafting_is_bottleneck(self) -> bool:
        """γ·T_D > T_T: a continuation cannot be finished during one target pass."""
        return (self.num_drafts + 1) * self.draft_s > self.verify_s

    @property
    def critical_ratio(self) -> float:
        """r*: the rollback ratio above which waiting for repairs beats going on without them."""
        gain, repair_s = self.accepted_length - 1, self.num_drafts * self.draft_s
        if gain <= 0:
            return math.inf  # drafts add nothing, so none is worth waiting for
        if not repair_s:
            return 0.0
        return self.accepted_length * repair_s / ((self.verify_s + repair_s) * gain)


class Offer(NamedTuple):
    """One request's drafts at hand, as a plan sees them."""

    chances: list[float]  # that each is accepted, if those on its path are
    coming: int  # how many more steps of the drafter could add to them
    exact: bool  # its tokens are fixed in advance, so no choice of a plan can change them
    drafts: Sequence[Draft] = ()  # with their confidences; hidden, like their chances, if not exact
    rollback: bool = False  # the drafter's last guesses were wrong, or it has made none
    overdue: bool = False  # the drafter has left a whole pass unanswered
    on_demand: bool = False  # drafts are made only while the target waits, as in-process
    parents: Sequence[int] = ()  # of a tree's drafts, which come likeliest first; none for a chain
    frontier: float = 1.0  # of a tree: the chance of the best path that a wait could extend

    def survival(self) -> list[float]:
        """The chance that each draft is accepted."""
        if not self.parents:
            return list(accumulate(self.chances, mul))
        found: list[float] = []
        for chance, parent in zip(self.chances, self.parents, strict=True):
            found.append(chance if parent == ROOT else chance * found[parent])
        return found


@dataclass(frozen=True)
class Plan:
    """What a round asks: how long to wait, what to verify, and how far the drafter should guess.

    These answers are fixed by the fields, as in the paper. A subclass may look at the offers.
    """

    mode: str  # its name in logs, metrics and traces
    num_drafts: int  # to verify for each request, at most; the depth of a tree
    wait_for_repairs: bool = False  # else a request in rollback decodes one token
    wait_for_continuations: bool = False  # else a request verifies what has arrived
    continuations: bool = True  # whether the drafter guesses on while the target verifies
    halves: bool = False  # verify only the half of the batch that has rested longest
    tree_nodes: int | None = field(default=None, kw_only=True)  # None: the setting's; 0: chains
    matches: bool = field(default=False, kw_only=True)  # trees may copy from the context
    cause: str = field(default="", kw_only=True)  # why it rests, for logs and metrics

    branches: ClassVar[bool] = False  # whether the drafter prepares for several outcomes of a pass

    def patience(self, offers: Sequence[Offer], next_s: float) -> float:
        """How long the next drafts, expected in `next_s`, are worth waiting for. 0: go on.

        It is asked again after every reply. Every wait is capped, whatever a plan says.
        """
        wanted = any(o.coming and (o.on_demand or self.waits(o.rollback)) for o in offers)
        return math.inf if wanted else 0.0

    def lengths(self, offers: Sequence[Offer]) -> list[int]:
        """How many drafts of each offer to verify."""
        return [len(offer.chances) for offer in offers]

    def reach(self, offer: Offer, verifying: int | None) -> int:
        """How far past the committed tokens to guess. `verifying` is None before a wait."""
        return self.ahead(offer.rollback and not offer.chances)

    def repays(self, read_s: float, tokens: float) -> bool:
        """Whether to stop for a draft model to read a context, with so many tokens to come."""
        return True

    @property
    def least_chance(self) -> float:
        """Of a tree's side path, for the drafter to follow it further."""
        return 1 / (self.tree_nodes or 1)

    @property
    def resting(self) -> bool:
        """It has no use for the drafter, now or in the next round."""
        return not self.num_drafts and not self.continuations

    def drafting_is_bottleneck(self, measured: Measurements) -> bool:
        return measured.drafting_is_bottleneck

    def waits(self, rollback: bool) -> bool:
        return self.wait_for_repairs if rollback else self.wait_for_continuations

    def ahead(self, rollback: bool) -> int:
        """How far to guess: any proposal for this round, then the bonus token and the next."""
        now = self.num_drafts if self.wait_for_repairs or not rollback else 0
        return now + (1 + self.num_drafts if self.continuations else 0)

    def verified(self, oldest_first: list[T]) -> list[T]:
        return oldest_first[: (len(oldest_first) + 1) // 2] if self.halves else oldest_first


class Policy(Protocol):
    """It may also have `default_num_drafts`, and `rejection_sampling`.

    With the second, a request without a seed keeps its noise from the drafter, as in the paper.
    """

    def plan(self, measured: Measurements) -> Plan: ...
