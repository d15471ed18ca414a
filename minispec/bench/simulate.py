"""Simulates targets and one drafter from step costs alone, under the real policies and meter.

Each guess is right with one probability, independently. Batches are constant, prompts and the
drafter's own users cost nothing, and no breaker opens. `auto` chooses its lengths and waits, but
has neither confidences nor branches here, so its figures are a floor.
"""

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from minispec.spec.auto import Offer, Schedule
from minispec.spec.meter import Meter
from minispec.spec.plan import Plan, Policy


@dataclass(frozen=True)
class System:
    target_s: Callable[[int], float]  # a pass, by its tokens
    drafter_s: Callable[[int], float]  # a step, by its sequences
    acceptance: float
    round_trip_s: float = 0.0
    targets: int = 1


@dataclass
class Totals:
    """Over all the targets."""

    seconds: float = 0.0
    tokens: int = 0
    requests: int = 0  # in all rounds
    rollbacks: int = 0
    drafted_requests: int = 0
    accepted: int = 0
    modes: Counter[str] = field(default_factory=Counter)

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds

    @property
    def rollback_ratio(self) -> float:
        return self.rollbacks / self.requests

    @property
    def accepted_length(self) -> float:
        return 1 + self.accepted / max(1, self.drafted_requests)


@dataclass
class Chain:
    """A run of guesses, as positions: it reaches up to `end`, and first errs at `wrong`."""

    end: int = 0
    wrong: float = -1


@dataclass(eq=False)
class Stream:
    committed: int = 0
    seen: Chain = field(default_factory=lambda: Chain(0, math.inf))  # at the target
    made: Chain = field(default_factory=Chain)  # at the drafter
    goal: int = 0  # the drafter pauses here
    asked: tuple[float, int] | None = None  # when a repair was asked for, and from where

    @property
    def rollback(self) -> bool:
        return self.seen.wrong < min(self.committed, self.seen.end)

    @property
    def drafts(self) -> int:
        return 0 if self.rollback else max(0, self.seen.end - self.committed)


def simulate(
    system: System, policy: Callable[[], Policy], num_drafts: int, batch: int, rounds: int = 400
) -> Totals:
    world = _World(system)
    for _ in range(system.targets):
        target = _Target(world, policy(), num_drafts, batch)
        world.after(world.rng.random() * system.target_s(batch), target.start_round)
    while world.totals.modes.total() < rounds * system.targets:
        world.totals.seconds, _, event = heapq.heappop(world.events)
        event()
    return world.totals


class _World:
    """The clock, and the drafter."""

    def __init__(self, system: System) -> None:
        self.system = system
        self.rng = random.Random(0)
        self.totals = Totals()
        self.events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._inbox: list[tuple[Stream, int, int]] = []
        self._owners: dict[Stream, _Target] = {}
        self._busy = False

    def after(self, delay_s: float, event: Callable[[], None]) -> None:
        heapq.heappush(self.events, (self.totals.seconds + delay_s, next(self._order), event))

    def update(self, target: "_Target", updates: list[tuple[Stream, int, int]]) -> None:
        self._owners.update((stream, target) for stream, *_ in updates)
        self._inbox += updates
        if not self._busy:
            self._step([])

    def _step(self, finished: list[Stream]) -> None:
        replies: dict[_Target, list[tuple[Stream, Chain]]] = {}
        for stream in finished:
            stream.made = Chain(stream.made.end + 1, stream.made.wrong)
            replies.setdefault(self._owners[stream], []).append((stream, stream.made))
        for target, chains in replies.items():
            self.after(self.system.round_trip_s / 2, partial(target.hear, chains))
        for stream, committed, ahead in self._inbox:
            if min(stream.made.wrong, stream.made.end) < committed:
                stream.made = Chain(committed, committed + self._right_guesses())
            stream.goal = committed + ahead
        self._inbox = []
        active = [stream for stream in self._owners if stream.made.end < stream.goal]
        self._busy = bool(active)
        if active:
            self.after(self.system.drafter_s(len(active)), partial(self._step, active))

    def _right_guesses(self) -> float:
        if (rate := self.system.acceptance) in (0, 1):
            return math.inf if rate else 0
        return math.floor(math.log(1 - self.rng.random(), rate))


class _Target:
    def __init__(self, world: _World, policy: Policy, num_drafts: int, batch: int) -> None:
        self.world = world
        self.policy = policy
        self.meter = Meter(num_drafts)
        self.streams = [Stream() for _ in range(batch)]  # least recently verified first
        self.plan = Plan("plain", 0)
        self._round = 0
        self._started_s = self._due_s = 0.0  # of this round, and of the next drafts
        self._waiting = False

    def start_round(self) -> None:
        world, streams, totals = self.world, self.streams, self.world.totals
        rollbacks = sum(stream.rollback for stream in streams)
        totals.requests, totals.rollbacks = (
            totals.requests + len(streams),
            totals.rollbacks + rollbacks,
        )
        measured = self.meter.measurements(rollbacks / len(streams), len(streams))
        system = world.system
        step_s = system.drafter_s(len(streams))
        self._due_s = totals.seconds + system.round_trip_s + step_s
        self.plan = plan = self.policy.plan(
            replace(measured, acceptance=system.acceptance, step_s=step_s)
        )
        self._started_s = totals.seconds
        for stream in streams:
            if stream.rollback and not stream.asked and plan.num_drafts:
                stream.asked = (totals.seconds, stream.committed)
        far = isinstance(plan, Schedule)
        updates = [(s, s.committed, plan.ahead(s.rollback and not far)) for s in streams]
        world.after(world.system.round_trip_s / 2, partial(world.update, self, updates))
        self._waiting = True
        world.after(self.meter.cap_s, partial(self._verify, self._round))
        self.hear([])

    def hear(self, chains: list[tuple[Stream, Chain]]) -> None:
        plan, now = self.plan, self.world.totals.seconds
        for stream, chain in chains:
            stream.seen = chain
            if stream.asked and chain.wrong >= stream.asked[1] <= chain.end - max(
                1, plan.num_drafts
            ):
                self.meter.draft_s.add((now - stream.asked[0]) / (chain.end - stream.asked[1]))
                stream.asked = None
        awaited = (s for s in plan.verified(self.streams) if plan.waits(self._was_wrong(s)))
        if isinstance(plan, Schedule):
            next_s = max(self._due_s - now, plan.measured.step_s)
            if self._waiting and not plan.patience(self._offers(), next_s):
                self._verify(self._round)
        elif all(stream.drafts >= plan.num_drafts for stream in awaited):
            self._verify(self._round)

    def _offers(self) -> list[Offer]:
        chance, limit = self.world.system.acceptance, self.plan.num_drafts
        counts = (min(stream.drafts, limit) for stream in self.streams)
        return [Offer([chance] * count, limit - count, True) for count in counts]

    def _was_wrong(self, stream: Stream) -> bool:
        return stream.rollback or stream.asked is not None and stream.asked[1] == stream.committed

    def _verify(self, number: int) -> None:
        if self._waiting and number == self._round:
            self._waiting, self._round = False, number + 1
            plan, work = self.plan, []
            streams = plan.verified(self.streams)
            lengths = [min(stream.drafts, plan.num_drafts) for stream in streams]
            if isinstance(plan, Schedule):
                lengths = plan.lengths(self._offers())
            for stream, drafts in zip(streams, lengths, strict=True):
                work.append(
                    (stream, drafts, int(max(0, min(drafts, stream.seen.wrong - stream.committed))))
                )
            tokens = sum(1 + drafts for _, drafts, _ in work)
            seconds = self.world.system.target_s(tokens)
            self.world.after(seconds, partial(self._commit, work, seconds))

    def _commit(self, work: list[tuple[Stream, int, int]], seconds: float) -> None:
        totals = self.world.totals
        for stream, drafts, accepted in work:
            stream.committed += accepted + 1
            totals.tokens += accepted + 1
            totals.accepted += accepted
            totals.drafted_requests += drafts > 0
        outcomes = [(drafts, accepted) for _, drafts, accepted in work]
        tokens = sum(1 + drafts for drafts, _ in outcomes)
        self.meter.record(seconds, outcomes, tokens, totals.seconds - self._started_s - seconds)
        totals.modes[self.plan.mode] += 1
        self.streams = self.streams[len(work) :] + self.streams[: len(work)]
        self.start_round()
