"""The round, the same for every policy: plan, wait while the plan says, verify, measure."""

import dataclasses
import itertools
import sys
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from minispec.api.drafts import MAX_TREE_NODES
from minispec.config import SpeculativeConfig
from minispec.engine.proposer import Proposer, Step
from minispec.engine.request import Request
from minispec.net.messages import MAX_AHEAD, Wanted
from minispec.spec.policy.auto import Auto
from minispec.spec.policy.builtin import make_policy, most_drafts
from minispec.spec.policy.calibration import Calibration, Judged, JudgedTree
from minispec.spec.policy.meter import Meter
from minispec.spec.policy.plan import Offer, Plan
from minispec.spec.target.session import TargetSession
from minispec.spec.target.trace import Trace

if TYPE_CHECKING:  # the planner runs rounds without torch
    from minispec.engine.core import Engine

PLAIN = Plan("plain", 0)

Lessons = dict[Calibration, tuple[list[JudgedTree], list[Judged]]]


class Round(Proposer, ABC):
    """A subclass says where the drafts come from: over a link, or from a model in this process."""

    checked = True
    on_demand = False  # drafts are made only while the target waits

    def __init__(self, config: SpeculativeConfig) -> None:
        self.config = config
        self.policy = make_policy(config.policy)
        self.trace = Trace(config.trace)
        self.meter = Meter(most_drafts(config), config.tree_nodes)
        self.measured = self.meter.measurements(0.0, 0)
        self.plan = PLAIN
        # Made-up text repeats itself, so copying from it would flatter a benchmark.
        self.real_text = config.synthetic_acceptance is None
        self.sessions: dict[Request, TargetSession] = {}
        self.modes: Counter[str] = Counter()
        self.rests: Counter[str] = Counter()  # rounds, by cause
        self.counts: Counter[str] = Counter()
        self.clock: Callable[[], float]
        self.num_decoding: Callable[[], int]
        self._session_ids = itertools.count()
        self._sitting_out: set[Request] = set()
        self._drafter_steps: list[tuple[float, float]] = []  # (end, duration), for the trace
        self._unlearnt: list[tuple[Step, Lessons, float]] = []  # and the time spent
        self._trees: dict[Request, tuple[Offer, int]] = {}  # offered, and after how many tokens
        self._running: Iterable[Request] = ()
        self._max_model_len = self._max_drafts = self._max_tokens = sys.maxsize
        self._asynchronous = False  # the host is free during a pass, so work is put off until then
        self._waited_s = 0.0
        self._unsettled = False  # as in `Measurements`

    def attach(self, engine: "Engine") -> None:
        self.clock, self.meter.padded = engine.clock, engine.runner.padded
        if engine.runner.asynchronous or isinstance(self.policy, Auto):  # it takes a CPU seconds
            self.meter.start_from(*engine.pass_costs)
        self.trace.attach(engine)
        if engine.config.made_up:
            self.real_text = False
        self._max_model_len = engine.max_model_len
        self._asynchronous = engine.runner.asynchronous
        scheduler = engine.scheduler  # a cycle with the engine would keep its memory for longer
        self._max_drafts, self._max_tokens = scheduler.max_drafts, scheduler.max_tokens
        self.num_decoding = lambda: scheduler.num_decoding
        self._running = scheduler.running

    def propose(self, requests: Sequence[Request]) -> None:
        for timeout_s in self.run(requests):
            self.receive(timeout_s)

    def run(self, requests: Sequence[Request]) -> Iterator[float]:
        """Set the proposals. Each value is a wait: go on after that long, or when drafts come."""
        self.plan, self._waited_s, self._sitting_out = PLAIN, 0.0, set()
        self._trees = {}
        self._count_contexts()
        if not (sessions := self._place(requests)):
            return
        started_s = self.clock()
        self.plan = plan = self._make_plan(sessions)
        if plan.resting:
            return
        verified = sessions if self.on_demand else self._take_turns(sessions)

        offers = self._look(verified)
        waits = plan.patience(offers, self._first_draft_s) > 0
        if waits:
            self._ask(verified, offers)
            offers = yield from self._wait(verified, offers)
        for session, offer, length in zip(verified, offers, plan.lengths(offers), strict=True):
            if offer.parents:
                self._propose_tree(session.request, offer, int(length))
            elif length > 0:
                session.request.proposal = session.drafts[: min(int(length), len(offer.chances))]
        self._verifying(verified, offers, waits)
        self._waited_s = self.clock() - started_s

    def sitting_out(self) -> Container[Request]:
        return self._sitting_out

    def meanwhile(self, ready: Callable[[], bool]) -> None:
        self._learn()

    def observe(self, step: Step) -> None:
        lessons: Lessons = defaultdict(lambda: ([], []))
        for request, drafted, path, _ in step.outcomes:
            if session := self.sessions.get(request):
                trees, verdicts = lessons[session.calibration]
                if session.tree is not None:
                    trees.append(session.judge(self.meter.matches))
                elif request in self._trees:
                    offer, known = self._trees[request]
                    trees.append((offer.drafts, offer.parents, request.tokens[known:]))
                elif session.drafts:
                    verdicts.append((session.drafts, drafted, len(path)))
                session.advance()
        self._unlearnt.append((step, lessons, self._spent_s(step)))
        if not (self._asynchronous and self.meter.verify_s.samples):
            self._learn()
        self.modes[self.mode] += 1
        if self.plan.cause:
            self.rests[self.plan.cause] += 1
        self.trace.round(step, mode=self.mode, drafter_steps=self._drafter_steps, **self._traced())
        self._drafter_steps = []

    def close(self) -> None:
        self.trace.close()

    def status(self) -> dict[str, float | str]:
        return {
            "mode": self.mode,
            "speedup": self.meter.speedup,
            "round_seconds": self.meter.spent_s,
            "plain_seconds": self.meter.plain_would_s,
            **{f"rounds/{mode}": count for mode, count in dict(self.modes).items()},
            **{f"rests/{cause}": count for cause, count in dict(self.rests).items()},
        }

    @property
    def mode(self) -> str:
        return self.plan.mode

    def _learn(self) -> None:
        for step, lessons, spent_s in self._unlearnt:
            for calibration, (trees, verdicts) in lessons.items():
                calibration.record_trees(trees, verdicts)
                calibration.fade()
            outcomes = [(outcome.drafted, outcome.accepted) for outcome in step.outcomes]
            self.meter.record(
                step.duration_s, outcomes, step.num_tokens, spent_s, step.prompt_tokens
            )
        self._unlearnt = []

    def _count_contexts(self) -> None:
        self.meter.context_tokens = sum([request.table.computed for request in self._running])

    def _make_plan(self, sessions: list[TargetSession]) -> Plan:
        rollbacks = len(sessions) if self.on_demand else sum([s.rollback for s in sessions])
        self.measured = self.meter.measurements(
            rollbacks / len(sessions),
            len(sessions),
            others=self.num_decoding() - len(sessions),
            reading=not any(session.has_read for session in sessions),
            unsettled=self._unsettled,
        )
        self._unsettled = False
        plan = self.policy.plan(self.measured)
        wanted = self.config.tree_nodes if plan.tree_nodes is None else plan.tree_nodes
        if wanted and (size := min(wanted, self._fair_share(len(sessions)))) != plan.tree_nodes:
            plan = dataclasses.replace(plan, tree_nodes=size)
        if plan.matches and not self.real_text:
            plan = dataclasses.replace(plan, matches=False)
        if not plan.resting:
            self.counts.update(requests=len(sessions), rollbacks=rollbacks)
        return plan

    def _fair_share(self, batch: int) -> int:
        """Of the drafts that a step holds. Without it the oldest requests would take them all."""
        return max(1, min(self._max_drafts, self._max_tokens - batch) // batch)

    def _take_turns(self, sessions: list[TargetSession]) -> list[TargetSession]:
        """Those that this pass verifies. The drafter guesses for the others meanwhile."""
        verified = self.plan.verified(sorted(sessions, key=attrgetter("verified_s")))
        if len(verified) < len(sessions):
            now_s, chosen = self.clock(), set(verified)
            for session in verified:
                session.verified_s = now_s
            others = [session for session in sessions if session not in chosen]
            self._sitting_out = {session.request for session in others}
            self._ask(others, self._look(others))
        return verified

    def _look(self, sessions: list[TargetSession]) -> list[Offer]:
        if self.plan.tree_nodes:
            matches = self.meter.matches
            return [session.offer_tree(self.plan, matches, self.on_demand) for session in sessions]
        limit = max(0, int(self.plan.num_drafts))
        return [session.offer(limit, self.on_demand) for session in sessions]

    def _propose_tree(self, request: Request, offer: Offer, length: int) -> None:
        known = len(request.tokens)
        length = max(0, min(length, self._max_model_len - known))  # each draft takes a slot
        self._trees[request] = offer, known
        request.proposal, parents = list(offer.drafts[:length]), list(offer.parents[:length])
        is_chain = parents == list(range(-1, len(parents) - 1))
        request.parents = [] if is_chain else parents

    def _wanted(self) -> Wanted | None:
        """The tree to ask the drafter for, if the plan verifies trees."""
        plan = self.plan
        if not plan.tree_nodes or plan.num_drafts < 1:
            return None
        depth = min(int(plan.num_drafts), MAX_AHEAD)
        return Wanted(depth, min(1.0, max(1 / MAX_TREE_NODES, plan.least_chance)))

    def _wait(
        self, sessions: list[TargetSession], offers: list[Offer]
    ) -> Generator[float, None, list[Offer]]:
        """Until the plan has no more patience, or the cap is reached. Returns the last offers."""
        now_s = self.clock()
        deadline_s, due_s = now_s + self._cap_s, now_s + self._first_draft_s
        # Drafts that are late are expected to take as long again.
        while (patience_s := self.plan.patience(offers, abs(due_s - now_s))) > 0:
            if not any(offer.coming for offer in offers):
                break
            if now_s >= deadline_s:
                self._gave_up(sessions, offers)
                break
            yield min(patience_s, deadline_s - now_s)
            self._waited_for(sessions, offers, self.clock() - now_s)
            before, offers, now_s = offers, self._look(sessions), self.clock()
            if sum([o.coming for o in offers]) < sum([o.coming for o in before]):
                due_s = now_s + self.meter.step_s.value
        return offers

    def _open(self, request: Request) -> TargetSession:
        if self.config.tree_nodes or not getattr(self.policy, "rejection_sampling", False):
            request.sampler.share_key()
        number = next(self._session_ids) % 2**31
        self.sessions[request] = TargetSession(request, number, self.meter.calibration)
        return self.sessions[request]

    @abstractmethod
    def receive(self, timeout_s: float) -> None:
        """Take in the next drafts, if they come in time."""

    @abstractmethod
    def _place(self, requests: Sequence[Request]) -> list[TargetSession]:
        """Open the sessions that are missing, and return those of these requests."""

    @abstractmethod
    def _ask(self, sessions: list[TargetSession], offers: list[Offer]) -> None:
        """Tell the drafter of the committed tokens, and have it guess on from there."""

    @property
    @abstractmethod
    def _first_draft_s(self) -> float:
        """From asking to the first drafts."""

    @property
    @abstractmethod
    def _cap_s(self) -> float:
        """The longest wait."""

    @abstractmethod
    def _spent_s(self, step: Step) -> float:
        """What speculating added to this round, beside the pass."""

    @abstractmethod
    def _traced(self) -> dict[str, Any]:
        """The fields of the trace that differ with the drafter."""

    def _waited_for(self, sessions: list[TargetSession], offers: list[Offer], s: float) -> None:
        """A part of a wait has passed, which began with these offers."""

    def _gave_up(self, sessions: list[TargetSession], offers: list[Offer]) -> None:
        """The cap ended a wait."""

    def _verifying(self, sessions: list[TargetSession], offers: list[Offer], waited: bool) -> None:
        """The proposals are set, and the pass is about to start."""
