"""Which of several drafters gets a session: those that are worth most, and now and then another."""

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from minispec.spec.policy.calibration import Calibration

FADE = 0.95  # a round
TRIAL_SAMPLES = 16  # rounds of a request, before a drafter has a worth
TRIAL_SHARE = 0.02  # of the target's gain, that trials may cost
TRIAL_PAUSE = 100  # rounds between two, at the least
PAYS = 0.25  # with no worth above this, there is little to lose
MARGIN = 0.05  # drafters whose speeds differ by less are as good as each other


class Sample(NamedTuple):
    """One round, as one drafter served it."""

    requests: int
    added: int  # tokens, by its own drafts
    waited: float  # for it, in passes


@dataclass
class Record:
    """A drafter's recent rounds."""

    calibration: Calibration = field(default_factory=Calibration)
    samples: int = 0
    last_round: int = 0  # that it served
    _requests: float = 0.0
    _added: float = 0.0
    _waited: float = 0.0

    def add(self, sample: Sample) -> None:
        self.samples += sample.requests
        self._requests = FADE * self._requests + sample.requests
        self._added = FADE * self._added + sample.added
        self._waited = FADE * self._waited + sample.requests * sample.waited

    @property
    def measured(self) -> bool:
        return self.samples >= TRIAL_SAMPLES

    @property
    def worth(self) -> float:
        """The tokens that it adds to a request's round, less those that its waits cost."""
        if not self.measured:
            return -math.inf
        return (self._requests + self._added) / (self._requests + self._waited) - 1

    @property
    def variance(self) -> float:
        """Of `worth`, if runs of right guesses are geometric."""
        mean = max(self._added / self._requests, MARGIN)
        return mean * (1 + mean) / self._requests


class Candidate(Protocol):
    record: Record

    @property
    def sessions(self) -> Sized:
        """Of this target."""

    @property
    def load(self) -> int:
        """All its sequences."""


C = TypeVar("C", bound=Candidate)


class Placement:
    """A drafter without sessions is on trial when it gets one: its record starts anew."""

    def __init__(self) -> None:
        self.rounds = 0
        self._tried = 0  # the round of the last trial
        self._owed = 0.0  # rounds that must pass to make up for it

    def choose(self, drafters: Sequence[C]) -> C:
        """For a new session: one that is due for a trial, or the least loaded of the best."""
        if len(drafters) > 1 and (due := self._due(drafters)):
            if due.record.measured:
                due.record, self._owed = Record(), 0.0
            self._tried = self.rounds
            return due
        best = max([each.record.worth for each in drafters])
        near = [
            each
            for each in drafters
            if each.record.worth >= _nearly(best) or (best < PAYS and not each.record.measured)
        ]
        return min(near, key=lambda each: (each.load, -each.record.worth))

    def should_leave(self, own: Candidate, others: Sequence[Candidate]) -> bool:
        """Whether a session gains enough by moving, although its context must be read again."""
        if not (own.record.measured and others):
            return False
        if own.record.worth < PAYS and self._due([own, *others]):
            return True
        best = max([each.record for each in others], key=lambda record: record.worth)
        if not best.measured:
            return False
        doubt = 2 * math.sqrt(own.record.variance + best.variance)
        return own.record.worth + doubt < _nearly(best.worth)

    def observe(self, samples: Mapping[C, Sample]) -> bool:
        """Take in a round, in which perhaps none drafted. Returns whether any was on trial."""
        self.rounds += 1
        tried = [sample for drafter, sample in samples.items() if not drafter.record.measured]
        for sample in tried:
            share = sample.requests / sum([each.requests for each in samples.values()])
            held_up = sample.waited - min([each.waited for each in samples.values()])
            self._owed += (share + held_up) / TRIAL_SHARE
        for drafter, sample in samples.items():
            drafter.record.add(sample)
            drafter.record.last_round = self.rounds
        return bool(tried)

    def _due(self, drafters: Sequence[C]) -> C | None:
        """One that has no worth yet, or after a pause the one that has been idle longest."""
        idle = [each for each in drafters if not each.sessions]
        if unknown := [each for each in idle if not each.record.measured]:
            return min(unknown, key=lambda each: each.load)
        best = max([each.record.worth for each in drafters])
        pause = max(TRIAL_PAUSE, self._owed if best >= PAYS else 0)
        stale = [each for each in idle if self.rounds - each.record.last_round >= TRIAL_PAUSE]
        if stale and self.rounds - self._tried >= pause:
            return min(stale, key=lambda each: each.record.last_round)
        return None


def _nearly(worth: float) -> float:
    return (1 + worth) * (1 - MARGIN) - 1
