"""Turns a drafter's confidence in a guess into the chance that the target accepts it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from minispec.engine.request import Draft

BINS = 10
FADE = 0.985  # a round: old evidence counts for less, so that a poor drafter gets another chance


def typical_chance(confidence: float, exact: bool) -> float:
    """Before any evidence. Rejection sampling accepts even from a flat q, if p is as flat."""
    floor = 0.2 if exact else 0.5
    return floor + (0.99 - floor) * confidence


@dataclass
class Ratio:
    """A sum over a sum, each starting from `weight` imagined samples."""

    weight: float
    above: float = 0.0
    below: float = 0.0

    def add(self, above: float, below: float = 1.0) -> None:
        self.above += above
        self.below += below

    def value(self, prior: float) -> float:
        return (self.above + self.weight * prior) / (self.below + self.weight)


class Calibration:
    """Acceptance by bin of confidence. A bin with few samples leans on all bins' record."""

    def __init__(self) -> None:
        self._bins: dict[tuple[bool, int], Ratio] = defaultdict(lambda: Ratio(8))
        self._trust = Ratio(1)  # accepted drafts, over those that a typical drafter would have
        self._offered = Ratio(2)

    @property
    def acceptance(self) -> float:
        """Of a draft that is not made yet."""
        return self._offered.value(0.75 * min(1, self._trust.value(1)))

    def chance(self, draft: Draft, exact: bool) -> float:
        prior = min(0.99, typical_chance(draft.confidence, exact) * self._trust.value(1))
        return self._bins[exact, int(draft.confidence * BINS)].value(prior)

    def record(self, drafts: Sequence[Draft], verified: int, accepted: int, exact: bool) -> None:
        """One request's drafts at hand. Those after the first rejection were never judged."""
        for index, draft in enumerate(drafts[: min(verified, accepted + 1)]):
            self._bins[exact, int(draft.confidence * BINS)].add(index < accepted)
            self._trust.add(index < accepted, typical_chance(draft.confidence, exact))
        for draft in drafts[: accepted + 1]:
            self._offered.add(self.chance(draft, exact))

    def fade(self) -> None:
        for ratio in (self._trust, self._offered, *self._bins.values()):
            ratio.above *= FADE
            ratio.below *= FADE
