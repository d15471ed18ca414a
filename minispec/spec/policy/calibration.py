"""Turns a drafter's confidence in a guess into the chance that the target accepts it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from minispec.api.drafts import ROOT, Draft

BINS = 10
FADE = 0.985  # a round: old evidence counts for less, so that a poor drafter gets another chance
FLOOR, RISE = 0.2, 0.79
UNTRIED = 0.75
RECOVERY = 0.8  # of the misses that alternatives claim by their shares, before any evidence

Judged = tuple[Sequence[Draft], int, int]  # drafts at hand, and how many were verified and accepted
JudgedTree = tuple[Sequence[Draft], Sequence[int], Sequence[int]]  # its parents; tokens committed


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

    def fade(self, factor: float) -> None:
        self.above *= factor
        self.below *= factor

    def value(self, prior: float) -> float:
        return (self.above + self.weight * prior) / (self.below + self.weight)


class Calibration:
    """Acceptance by bin of confidence. A bin with few samples leans on all bins' record."""

    def __init__(self) -> None:
        self._bins = [Ratio(8) for _ in range(BINS + 1)]
        self._trust = Ratio(1)  # accepted drafts, over those that a typical drafter would have
        self._offered = Ratio(2)
        self._recovery = Ratio(8)  # alternatives that were right, over their shares of the misses
        self.acceptance = UNTRIED  # of a draft that is not made yet
        self._fit()

    def chances(self, drafts: Sequence[Draft]) -> list[float]:
        chances = []
        for draft in drafts:
            base, slope, most = self._lines[int(draft.confidence * BINS)]
            chance = base + slope * draft.confidence
            chances.append(chance if chance < most else most)
        return chances

    def siblings(self, drafts: Sequence[Draft]) -> list[float]:
        """The chances of drafts with one parent, the likeliest first. Only one can be right."""
        [first] = self.chances(drafts[:1])
        scale = (1 - first) * self._recovery.value(RECOVERY)
        return [first, *[min(first, scale * share) for share in _shares(drafts)]]

    def tree_chances(self, drafts: Sequence[Draft], parents: Sequence[int]) -> list[float]:
        """Of each draft, if its parent stands."""
        chances = [0.0] * len(drafts)
        for family in _families(parents).values():
            for index, chance in zip(
                family, self.siblings([drafts[i] for i in family]), strict=True
            ):
                chances[index] = chance
        return chances

    def record_trees(self, trees: Iterable[JudgedTree], chains: Iterable[Judged] = ()) -> None:
        """Learn from one pass. Each committed token judges the drafts that were made for it."""
        verdicts = list(chains)
        for drafts, parents, committed in trees:
            families, node = _families(parents), ROOT
            for token in committed:
                if not (family := families.get(node)):
                    break
                siblings = [drafts[index] for index in family]
                right = next((index for index in family if drafts[index].token == token), None)
                verdicts.append((siblings[:1], 1, int(right == family[0])))
                if right != family[0]:
                    self._recovery.add(right is not None, sum(_shares(siblings)))
                if right is None:
                    break
                node = right
        self.record(verdicts)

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
        for ratio in (self._trust, self._offered, self._recovery, *self._bins):
            ratio.fade(FADE)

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


def _shares(siblings: Sequence[Draft]) -> list[float]:
    """Of each but the first, in the probability that the first leaves."""
    rest = max(1 - siblings[0].confidence, 1e-9)
    return [min(1.0, draft.confidence / rest) for draft in siblings[1:]]


def _families(parents: Sequence[int]) -> dict[int, list[int]]:
    """The indexes of each draft's children."""
    families: dict[int, list[int]] = {}
    for index, parent in enumerate(parents):
        families.setdefault(parent, []).append(index)
    return families
