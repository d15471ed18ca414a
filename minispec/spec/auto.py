"""The `auto` policy: verify a draft, or wait for one, only if it beats the going rate.

Time is priced at the tokens a second that the target is making, and never below plain decoding's.
A choice is worth the tokens that it is expected to add, less the price of the time that it takes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from minispec.spec.plan import Measurements, Plan

TRIAL_ROUNDS = 8  # of speculating, before its speed-up is judged
PROBE_ROUND = 3  # of a trial: time is cheaper, which tries costs that may be out of date
PROBE_PRICE = 0.75
LEAST_SPEEDUP = 1.02
REST_ROUNDS = (16, 32, 64)  # of plain decoding, after one, two and more failed trials


class Offer(NamedTuple):
    """One request's drafts."""

    chances: list[float]  # that each is accepted, if those before it are
    coming: int  # how many more a wait could bring
    exact: bool  # greedy or seeded: no choice of length can change the output


@dataclass(frozen=True)
class Schedule(Plan):
    """A plan that decides once it sees the drafts. `num_drafts` is only a bound."""

    measured: Measurements = field(kw_only=True)
    probe: bool = False

    def lengths(self, offers: Sequence[Offer]) -> list[int]:
        """How many drafts of each offer to verify."""
        lengths, _ = self._best(self._chances(offers, 0, blind=True))
        pairs = zip(lengths, offers, strict=True)
        return [n if offer.exact else self._without_looking_ahead(offer) for n, offer in pairs]

    def patience(self, offers: Sequence[Offer], next_s: float) -> float:
        """How long the next drafts, expected in `next_s`, are worth waiting for. 0: go on."""
        blind = len(offers) > 1  # else a wait decides nothing about the drafts at hand
        _, now = self._best(self._chances(offers, 0, blind))
        for steps in range(1, 1 + max(offer.coming for offer in offers)):
            _, then = self._best(self._chances(offers, steps, blind))
            worth_s = (then - now) / self._price - (steps - 1) * self.measured.step_s
            if worth_s > next_s:
                return worth_s
        return 0.0

    def drafting_is_bottleneck(self, measured: Measurements) -> bool:
        return measured.reply_s + measured.accepted_length * measured.step_s > measured.verify_s

    @property
    def _rows(self) -> int:
        """Of a pass without drafts."""
        return self.measured.batch_size + self.measured.others

    @property
    def _price(self) -> float:
        """Of a second, in tokens."""
        rate = max(1, self.measured.speedup) * self._rows / float(self.measured.pass_s(self._rows))
        return PROBE_PRICE * rate if self.probe else rate

    def _chances(self, offers: Sequence[Offer], steps: int, blind: bool) -> np.ndarray:
        """[offers, drafts] after `steps` more draft steps. `blind` hides sampled drafts' own."""
        table = np.zeros((len(offers), self.num_drafts))
        for row, (chances, coming, exact) in zip(table, offers, strict=True):
            row[: len(chances) + min(steps, coming)] = self.measured.acceptance
            if exact or not blind:
                row[: len(chances)] = chances
        return table

    def _best(self, chances: np.ndarray) -> tuple[list[int], float]:
        """The best lengths and their worth: the batch's drafts join in order of survival."""
        survival = chances.cumprod(1).ravel()
        order = np.argsort(-survival, kind="stable")
        seconds = self.measured.pass_s(self._rows + np.arange(len(order) + 1))
        worth = np.append(0, survival[order].cumsum()) - self._price * (seconds - seconds[0])
        chosen = order[: worth.argmax()] // self.num_drafts
        return np.bincount(chosen, minlength=len(chances)).tolist(), float(worth.max())

    def _without_looking_ahead(self, offer: Offer) -> int:
        """Stop at the first draft that does not pay its share of a pass with one more for all.

        The next draft's chance depends on this draft's token. A choice that used it, even by way
        of another request's length, would favour some tokens and so bias rejection sampling.
        """
        batch = self.measured.batch_size
        seconds = self.measured.pass_s(self._rows + batch * np.arange(len(offer.chances) + 1))
        pays = np.cumprod(offer.chances) > self._price * np.diff(seconds) / batch
        return int(np.append(pays, False).argmin())


class Auto:
    """Speculates while that measures faster than plain decoding, and else rests the drafter."""

    default_num_drafts = 7

    def __init__(self) -> None:
        self._round = 0  # of this trial; negative while resting
        self._failures = 0

    def plan(self, measured: Measurements) -> Plan:
        if not measured.pass_s(measured.batch_size):
            return Plan("plain", 0)  # the first pass shows what one costs
        if measured.reading and self._round >= 0:  # no verdict now, nor right after
            self._round = min(self._round, TRIAL_ROUNDS // 2)
            return Schedule("auto", _useful_drafts(measured), measured=measured)
        if self._round >= TRIAL_ROUNDS:
            if measured.speedup < LEAST_SPEEDUP:
                self._round = -REST_ROUNDS[min(self._failures, len(REST_ROUNDS) - 1)]
                self._failures += 1
            elif self._round > 2 * TRIAL_ROUNDS:
                self._failures = 0
        self._round += 1
        if self._round <= 0:
            return Plan("plain", 0, continuations=False)
        probe = self._failures > 0 and self._round == PROBE_ROUND
        return Schedule("auto", _useful_drafts(measured), probe=probe, measured=measured)


def _useful_drafts(measured: Measurements) -> int:
    """How far to draft: as far as a request with unusually sure drafts would be verified."""
    batch, counts = measured.batch_size, np.arange(measured.num_drafts + 1)
    sure = measured.acceptance**0.25  # about a quarter of the usual rejections
    tokens = measured.others + batch * (sure**counts).cumsum()
    rates = tokens / measured.pass_s(measured.others + batch * (counts + 1))
    return min(measured.num_drafts, int(rates.argmax()) + 1)
