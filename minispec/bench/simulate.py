"""Runs the target's real rounds on a fake clock, with step costs in place of the models.

Each guess is right with one probability, independently. Batches are constant, and prompts and the
drafter's own users cost nothing. The drafter has neither confidences nor branches here, so the
figures of `auto` are a floor.
"""

import heapq
import itertools
import logging
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from minispec.api.drafts import Draft
from minispec.api.params import SamplingParams
from minispec.config import SpeculativeConfig
from minispec.engine.proposer import Step
from minispec.engine.request import Outcome, Request
from minispec.engine.sampling.sampler import Sampler
from minispec.kvcache.blocks import BlockPool
from minispec.kvcache.table import BlockTable
from minispec.net import messages
from minispec.net.messages import Hello, Replies, Reply, Updates
from minispec.net.transport import Delivery
from minispec.spec.policy.plan import Policy
from minispec.spec.target.remote import RemoteProposer

RIGHT, WRONG = range(2)  # the whole vocabulary: a target always writes the first
WARM_UP_ROUNDS = 6
LONGEST = 2**30
HELLO = messages.encode("drafter", Hello("", 2, LONGEST))


@dataclass(frozen=True)
class System:
    target_s: Callable[[int], float]  # a pass, by its tokens
    drafter_s: Callable[[int], float]  # a step, by its sequences
    acceptance: float
    round_trip_s: float = 0.0
    targets: int = 1
    context_s: float = 0.0  # what each sequence adds to the target's pass

    def pass_s(self, tokens: int, sequences: int) -> float:
        return self.target_s(tokens) + sequences * self.context_s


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
        return self.rollbacks / max(1, self.requests)

    @property
    def accepted_length(self) -> float:
        return 1 + self.accepted / max(1, self.drafted_requests)


def simulate(
    system: System, policy: Callable[[], Policy], num_drafts: int, batch: int, rounds: int = 400
) -> Totals:
    world, silenced = _World(system), logging.root.manager.disable
    drafter = _Drafter(world)
    logging.disable(logging.WARNING)  # what these servers would log is not the user's concern
    try:
        targets = [
            _Target(world, drafter, policy(), num_drafts, batch) for _ in range(system.targets)
        ]
        for target in targets:
            world.after(world.rng.random() * system.pass_s(batch, batch), target.verify)
        world.run(WARM_UP_ROUNDS * system.targets)
        world.totals = Totals()
        for target in targets:
            target.proposer.counts.clear()
        world.run(rounds * system.targets)
    finally:
        logging.disable(silenced)
    world.totals.requests = sum(target.proposer.counts["requests"] for target in targets)
    world.totals.rollbacks = sum(target.proposer.counts["rollbacks"] for target in targets)
    return world.totals


class _World:
    def __init__(self, system: System) -> None:
        self.system = system
        self.rng = random.Random(0)
        self.totals = Totals()
        self.events: list[tuple[float, int, Callable[[], None]]] = []
        self._now_s = 0.0
        self._order = itertools.count()

    def clock(self) -> float:
        return self._now_s

    def run(self, rounds: int) -> None:
        started_s = self._now_s
        while self.totals.modes.total() < rounds:
            self._now_s, _, event = heapq.heappop(self.events)
            event()
        self.totals.seconds = self._now_s - started_s

    def after(self, delay_s: float, event: Callable[[], None]) -> None:
        heapq.heappush(self.events, (self.clock() + delay_s, next(self._order), event))

    def over_the_link(self, event: Callable[[], None]) -> None:
        self.after(self.system.round_trip_s / 2, event)


@dataclass(eq=False)
class _Session:
    target: "_Target"
    reply: Reply  # with all its guesses
    ahead: int = 0


class _Drafter:
    def __init__(self, world: _World) -> None:
        self.world = world
        self._sessions: dict[tuple[_Target, int], _Session] = {}
        self._inbox: list[tuple[_Target, Updates]] = []
        self._busy = False

    def hear(self, target: "_Target", message: Updates) -> None:
        self._inbox.append((target, message))
        if not self._busy:
            self._busy = True
            self.world.after(0, self._start_step)  # with whatever else arrives at this moment

    def _start_step(self) -> None:
        updated = [session for each in self._inbox for session in self._apply(*each)]
        active = [s for s in self._sessions.values() if len(s.reply.guesses) < s.ahead]
        self._inbox = []
        step_s = self.world.system.drafter_s(len(active)) if active else 0.0
        self.world.after(step_s, partial(self._end_step, updated, active, step_s))

    def _end_step(self, updated: list[_Session], active: list[_Session], step_s: float) -> None:
        rng, acceptance = self.world.rng, self.world.system.acceptance
        right, wrong = (Draft(token, confidence=acceptance) for token in (RIGHT, WRONG))
        for session in active:
            session.reply.guesses.append(right if rng.random() < acceptance else wrong)
        replies: dict[_Target, list[Reply]] = {}
        for session in dict.fromkeys(updated + active):
            replies.setdefault(session.target, []).append(session.reply)
        for target, own in replies.items():
            frame = messages.encode("drafter", Replies(own, step_s))
            self.world.over_the_link(partial(target.hear, frame))
        self._busy = bool(active or self._inbox)
        if self._busy:
            self._start_step()

    def _apply(self, target: "_Target", message: Updates) -> Iterator[_Session]:
        for update in message.updates:
            key = (target, update.session)
            guesses = self._sessions[key].reply.guesses if key in self._sessions else []
            count = len(update.append)
            kept = guesses[count:] if all(g.token == RIGHT for g in guesses[:count]) else []
            reply = Reply(update.session, update.round, "drafts", update.keep + count, kept)
            self._sessions[key] = _Session(target, reply, update.ahead)
            yield self._sessions[key]
        for number in message.release:
            self._sessions.pop((target, number), None)


class _Target:
    """Stands in for the engine around a real proposer, and for that proposer's `Transport`."""

    routes: Sequence[bytes] = ()

    def __init__(
        self, world: _World, drafter: _Drafter, policy: Policy, num_drafts: int, batch: int
    ) -> None:
        self.world = world
        self.drafter = drafter
        self.counts: Counter[str] = Counter()
        self._frames: list[bytes] = []
        self._round: Iterator[float] | None = None  # while it waits for drafts
        self._waits = 0
        table, greedy = BlockTable(BlockPool(1, 1)), SamplingParams(temperature=0)
        self.requests = [Request([RIGHT], LONGEST, Sampler(greedy, 0), table) for _ in range(batch)]
        config = SpeculativeConfig(listen="-", policy=policy, num_speculative_tokens=num_drafts)
        self.proposer = RemoteProposer(config, self, threaded=False)
        self.proposer.clock, self.proposer.num_decoding = world.clock, lambda: batch
        self.proposer.real_text = False
        self.proposer.connect("", 2, LONGEST)
        self.proposer.idle()

    def hear(self, frame: bytes) -> None:
        self._frames.append(frame)
        self.proposer.receive(0)
        self._resume(self._waits)

    def verify(self) -> None:
        resting = self.proposer.sitting_out()
        requests = [request for request in self.requests if request not in resting]
        self.proposer.begin(requests)
        tokens = sum(1 + len(request.proposal) for request in requests)
        seconds = self.world.system.pass_s(tokens, len(requests))
        self.world.after(seconds, partial(self._commit, requests, tokens, seconds))

    def _commit(self, requests: list[Request], tokens: int, seconds: float) -> None:
        totals, outcomes = self.world.totals, []
        for request in requests:
            accepted = [*request.drafts, WRONG].index(WRONG)
            outcomes.append(Outcome.of(request, range(accepted)))
            totals.tokens += accepted + 1
            totals.accepted += accepted
            totals.drafted_requests += bool(request.proposal)
            request.tokens += [RIGHT] * (accepted + 1)
            request.proposal = []
        totals.modes[self.proposer.mode] += 1
        self.proposer.observe(Step(outcomes, tokens, self.world.clock() - seconds, seconds, False))
        self._round = self.proposer.run(self.requests)
        self._resume(self._waits)

    def _resume(self, wait: int) -> None:
        """Go on with the round, unless this wait has ended before."""
        if not self._round or wait != self._waits:
            return
        self._waits += 1
        if (timeout_s := next(self._round, math.inf)) < math.inf:
            self.world.after(max(timeout_s, 1e-6), partial(self._resume, self._waits))
        else:
            self._round = None
            self.verify()

    def send(self, route: bytes, frame: bytes) -> Delivery:
        if isinstance(message := messages.decode(frame)[1], Updates):
            self.world.over_the_link(partial(self.drafter.hear, self, message))
        return "sent"

    def poll(self, timeout_s: float) -> list[tuple[bytes, bytes]]:
        frames, self._frames = self._frames, []
        return [(b"drafter", frame) for frame in frames or [HELLO]]

    def redial(self, route: bytes) -> None:
        """It dials nobody."""

    def wake(self) -> None:
        """It has no thread."""

    def close(self) -> None:
        """It holds nothing."""
