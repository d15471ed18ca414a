"""The `auto` policy: verify a draft, or wait for one, only if it beats the going rate.

Time is priced at the tokens a second that the target is making, and never below plain decoding's.
A choice is worth the tokens that it is expected to add, less the price of the time that it takes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter

import numpy as np

from minispec.config.speculative import AUTO_DRAFTS
from minispec.spec.policy.plan import Measurements, Offer, Plan

TRIAL_ROUNDS = 8  # of speculating, before its speed-up is judged
PROBE_ROUND = 3  # of a trial: time is cheaper, which tries costs that may be out of date
PROBE_PRICE = 0.75
CONTINUATION_WORTH = 0.5
LEAST_SPEEDUP = 1.02
MOST_CREDIT = 1.0  # in plain passes: so much of what drafts have saved may be lost in a bad stretch
CLEAR_GAIN, GOOD_ACCEPTANCE, POOR_ACCEPTANCE = 1.25, 0.7, 0.5  # only for naming the cause of a rest
DRAFTING_LEAVES = 0.5  # of the gain from free drafts, until a speed-up is measured
TREE_BATCH = 4  # in a larger one, choosing trees costs the host more than they gain
TREE_NODES = 64
LEAST_CHANCE = 0.02
REST_ROUNDS = (16, 32, 64)  # of plain decoding, after one, two and more failed trials


@dataclass(frozen=True)
class AutoPlan(Plan):
    """A plan that decides once it sees the drafts. `num_drafts` is only a bound."""

    measured: Measurements = field(kw_only=True)
    probe: bool = False

    branches = True

    def patience(self, offers: Sequence[Offer], next_s: float) -> float:
        coming = np.array([0 if offer.overdue else offer.coming for offer in offers], int)
        longest_s = self.measured.reply_s + self.measured.verify_s  # for drafts a whole pass late
        if not coming.any() or next_s >= longest_s:
            return 0.0
        # The offers as they would be after 0, 1, 2, ... more steps of the drafter.
        steps = np.arange(coming.max() + 1)
        survival, at_hand = self._survival(offers)
        counts = at_hand + np.minimum(steps[:, None], coming)
        survival = np.where(np.arange(survival.shape[1]) < counts[..., None], survival, 0)
        worth = self._worth(np.sort(survival.reshape(len(steps), -1))[:, ::-1]).max(1, initial=0)
        gain = (worth - worth[0]) * (1 if offers[0].on_demand else self._kept_share)
        worth_s = gain / self._price - (steps - 1) * self.measured.step_s
        return min(longest_s, next((s for s in worth_s[1:].tolist() if s > next_s), 0.0))

    def lengths(self, offers: Sequence[Offer]) -> list[int]:
        """The batch's drafts join the pass in order of survival, up to the greatest worth."""
        drafts = [
            (survival, index)
            for index, offer in enumerate(offers)
            for survival in self._visible(offer).survival()
        ]
        drafts.sort(key=itemgetter(0), reverse=True)
        worth = self._worth(np.array([survival for survival, _ in drafts]))
        lengths = [0] * len(offers)
        for _, index in drafts[: np.append(0, worth).argmax()]:
            lengths[index] += 1
        return lengths

    def reach(self, offer: Offer, verifying: int | None) -> int:
        return (verifying or 0) + 1 + self.num_drafts

    def repays(self, read_s: float, tokens: float) -> bool:
        return tokens * self._saving_s >= read_s

    @cached_property
    def least_chance(self) -> float:
        """A path is worth following if the draft that it gains would pay for its row."""
        rows = self.measured.batch_size * (1 + self.num_drafts // 2)  # about a usual pass's
        row_s = (self.measured.pass_s(_plain_tokens(self.measured) + rows) - self._plain_s) / rows
        least = float(self._price * row_s) / max(self.measured.acceptance, LEAST_CHANCE)
        return round(min(1, max(LEAST_CHANCE, least, super().least_chance)), 2)

    def drafting_is_bottleneck(self, measured: Measurements) -> bool:
        return measured.reply_s + measured.accepted_length * measured.step_s > measured.verify_s

    @cached_property
    def _price(self) -> float:
        """Of a second, in tokens."""
        measured = self.measured
        plain_rate = (measured.batch_size + measured.others) / self._plain_s
        return max(1, measured.speedup) * plain_rate * (PROBE_PRICE if self.probe else 1)

    @cached_property
    def _saving_s(self) -> float:
        """What drafts are expected to save on each token."""
        measured = self.measured
        free = float(_rates(measured, measured.acceptance).max())
        share = 1 - 1 / max(measured.speedup, 1 + (free - 1) * DRAFTING_LEAVES)
        return share * self._plain_s / (measured.batch_size + measured.others)

    @property
    def _kept_share(self) -> float:
        """Of the tokens that a wait adds to this round, those that the next one does not lose.

        Each further draft is one more that can fail, and a failure forfeits the continuation that
        the request would have had for nothing. That is worth about half of its tokens, since a
        request in rollback is the likelier to get the next one. A lone request would wait for it.
        """
        chance, batch = self.measured.acceptance, self.measured.batch_size
        return 1 - chance * (1 - chance**self.num_drafts) * CONTINUATION_WORTH * (1 - 1 / batch)

    @cached_property
    def _plain_s(self) -> float:
        return float(self.measured.pass_s(_plain_tokens(self.measured)))

    def _visible(self, offer: Offer) -> Offer:
        """Under rejection sampling a draft's chance tells of the tokens before it, and a choice
        that used it would favour some of them. So such drafts count like ones not made yet.
        """
        if offer.exact:
            return offer
        return offer._replace(chances=[self.measured.acceptance] * len(offer.chances))

    def _survival(self, offers: Sequence[Offer]) -> tuple[np.ndarray, np.ndarray]:
        """[offers, drafts]: the chance that each stands with its path, for those at hand and then
        those to come. And how many are at hand."""
        at_hand = np.array([len(offer.chances) for offer in offers])
        width = self.num_drafts + (int(at_hand.max()) if self.tree_nodes else 0)
        chances = np.full((len(offers), width), self.measured.acceptance, float)
        made = np.arange(width) < at_hand[:, None]
        chances[made] = [chance for offer in offers for chance in self._visible(offer).chances]
        survival = chances.cumprod(1)
        for row, offer in enumerate(offers if self.tree_nodes else ()):
            if offer.parents:
                coming = offer.frontier * chances[row, len(offer.parents) :].cumprod()
                survival[row] = [*offer.survival(), *coming]
        return survival, at_hand

    def _worth(self, survival: np.ndarray) -> np.ndarray:
        """Of verifying the first 1, 2, 3, ... of these drafts, along the last axis."""
        tokens = _plain_tokens(self.measured) + np.arange(survival.shape[-1] + 1)
        extra_s = self.measured.pass_s(tokens)[1:] - self._plain_s
        worth: np.ndarray = survival.cumsum(-1) - self._price * extra_s
        return worth


class Auto:
    """Speculates while that measures faster than plain decoding, and else rests the drafter."""

    default_num_drafts = AUTO_DRAFTS
    matches = True

    def __init__(self) -> None:
        self._round = 0  # of this trial; negative while resting
        self._failures = 0
        self._credit = 0.0
        self._cause = ""

    @property
    def resting(self) -> bool:
        """In the next round too, unless the drafters change."""
        return self._round < 0

    def plan(self, measured: Measurements) -> Plan:
        if not measured.pass_s(measured.batch_size):
            return Plan("plain", 0)  # the first pass shows what one costs
        if measured.unsettled:  # a verdict or a rest belongs to the drafters that earned it
            self._round, self._credit = 0, 0.0
        if measured.reading and self._round >= 0:  # no verdict now, nor right after
            self._round = min(self._round, TRIAL_ROUNDS // 2)
            return self._speculate(measured, probe=False)
        if self._round > 0:
            credit = self._credit + measured.speedup - LEAST_SPEEDUP
            self._credit = min(MOST_CREDIT, max(0.0, credit))
        if self._round >= TRIAL_ROUNDS:
            if measured.speedup < LEAST_SPEEDUP and not self._credit:
                self._round = -REST_ROUNDS[min(self._failures, len(REST_ROUNDS) - 1)]
                self._failures += 1
                self._cause = why_no_gain(measured)
            elif self._round > 2 * TRIAL_ROUNDS:
                self._failures = 0
        self._round += 1
        if self._round <= 0:
            return Plan("plain", 0, continuations=False, cause=self._cause)
        probe = self._failures > 0 and self._round == PROBE_ROUND
        return self._speculate(measured, probe)

    def _speculate(self, measured: Measurements, probe: bool) -> AutoPlan:
        nodes = measured.tree_nodes
        if nodes is None:
            nodes = TREE_NODES if measured.batch_size <= TREE_BATCH else 0
        depth, matches = _useful_drafts(measured), self.matches
        return AutoPlan(
            "auto", depth, probe=probe, measured=measured, tree_nodes=nodes, matches=matches
        )


def why_no_gain(measured: Measurements) -> str:
    """If even good drafts that came at once would not pay, rows are too dear."""
    if _rates(measured, GOOD_ACCEPTANCE).max() < CLEAR_GAIN:
        return "load"
    # A slow drafter counts as a slow link: the target sees only when its drafts come.
    return "poor_guesses" if measured.acceptance < POOR_ACCEPTANCE else "slow_link"


def _useful_drafts(measured: Measurements) -> int:
    """How far to draft: as far as a request with unusually sure drafts would be verified."""
    if measured.level_s:  # every round pays for the whole depth, so the usual request decides
        chance = measured.acceptance**0.75  # a tree and a choice of drafts do better than a chain
        return max(1, int(_rates(measured, chance, measured.level_s).argmax()))
    if measured.longest:  # a large batch shows that, and its unused drafts cost the host dearly
        return min(measured.num_drafts, measured.longest + 1)
    sure = measured.acceptance**0.25  # about a quarter of the usual rejections
    return min(measured.num_drafts, int(_rates(measured, sure).argmax()) + 1)


def _rates(measured: Measurements, chance: float, level_s: float = 0.0) -> np.ndarray:
    """The speed-up from 0, 1, 2, ... drafts for each request, if each level takes so long."""
    batch, counts = measured.batch_size, np.arange(measured.num_drafts + 1)
    tokens = measured.others + batch * (chance**counts).cumsum()
    rates = tokens / (measured.pass_s(_plain_tokens(measured) + batch * counts) + level_s * counts)
    return np.asarray(rates / rates[0])


def _plain_tokens(measured: Measurements) -> int:
    """In a pass without drafts."""
    return measured.batch_size + measured.others + measured.prompt_tokens
