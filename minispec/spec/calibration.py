"""Turns a drafter's confidence in a guess into the chance that the target accepts it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from minispec.drafts import Draft

BINS = 10
FADE = 0.985  # a round: old evidence counts for less, so that a poor drafter gets another chance
FLOOR, RISE = 0.2, 0.79
UNTRIED = 0.75

Judged = tuple[Sequence[Draft], int, int]  # drafts at hand, and how many were verified and accepted


def typical_chance(confidence: float) -> float:
    """Before any evidence."""
    return FLOOR + RISE * confidence


@dataclass
class Ratio:
    """A sum over a sum, each starting from `weight` imagined samples."""

    weight: float
    above: float = 0.0
    below: float = 0.0

    def add(self, above: float, below: float) -> None:
        self.above += above
        self.below += below

    def value(self, prior: float) -> float:
        return (self.above + self.weight * prior) / (self.below + self.weight)


class Calibration:
    """Acceptance by bin of confidence. A bin with few samples leans on all bins' record."""

    def __init__(self) -> None:
        self._bins = [Ratio(8) for _ in range(BINS + 1)]
        self._trust = Ratio(1)  # accepted drafts, over those that a typical drafter would have
        self._offered = Ratio(2)
        self.acceptance = UNTRIED  # of a draft that is not made yet
        self._fit()

    def chances(self, drafts: Sequence[Draft]) -> list[float]:
        chances = []
        for draft in drafts:
            base, slope, most = self._lines[int(draft.confidence * BINS)]
            chance = base + slope * draft.confidence
            chances.append(chance if chance < most else most)
        return chances

    def record(self, verdicts: Iterable[Judged]) -> None:
        """Learn from one pass."""
        right: list[Draft] = []
        judged: list[Draft] = []  # those after the first rejection never were
        offered: list[Draft] = []
        for drafts, verified, accepted in verdicts:
            right += drafts[:accepted]
            judged += drafts[: accepted + (accepted < verified)]
            offered += drafts[: accepted + 1]
        for ratio, above, below in zip(self._bins, _by_bin(right), _by_bin(judged), strict=True):
            ratio.add(above, below)
        confidence = sum([draft.confidence for draft in judged])
        self._trust.add(len(right), FLOOR * len(judged) + RISE * confidence)
        self._fit()
        self._offered.add(sum(self.chances(offered)), len(offered))
        self.acceptance = self._offered.value(UNTRIED * min(1, self._trust.value(1)))

    def fade(self) -> None:
        for ratio in (self._trust, self._offered, *self._bins):
            ratio.above *= FADE
            ratio.below *= FADE

    def _fit(self) -> None:
        """Within a bin, the chance is a straight line in the confidence, up to a ceiling."""
        trust = self._trust.value(1)
        self._lines = [
            (bin.value(FLOOR * trust), bin.value(RISE * trust) - bin.value(0), bin.value(0.99))
            for bin in self._bins
        ]


def _by_bin(drafts: Sequence[Draft]) -> list[int]:
    bins = np.array([draft.confidence for draft in drafts]) * BINS
    return list(np.bincount(bins.astype(int), minlength=BINS + 1).tolist())
