"""Rounds with remote drafters: which of them drafts for which request, and their traffic."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from minispec.api.drafts import trunk_length
from minispec.api.errors import ConfigError
from minispec.config import SpeculativeConfig
from minispec.engine.proposer import Step
from minispec.engine.request import Request
from minispec.net.link import Link, Peer
from minispec.net.messages import Hello, Replies, Reply, well_formed
from minispec.net.transport import Transport
from minispec.spec.policy.auto import Auto
from minispec.spec.policy.placement import Placement, Sample
from minispec.spec.policy.plan import Offer
from minispec.spec.target.breaker import Breaker
from minispec.spec.target.drafters import RemoteDrafter, figures_by_name
from minispec.spec.target.round import PLAIN, Round
from minispec.spec.target.session import TargetSession

if TYPE_CHECKING:
    from minispec.engine.core import Engine

log = logging.getLogger(__name__)

FULL_PAUSE_S = 1.0  # before a full drafter is offered another session
MOVE_ROUNDS, MOVE_SHARE = 4, 1 / 8  # sessions leave by degrees, so that the effect shows in time
POLL_S = 0.001  # between looks at the device, while replies are taken in during a pass
LONGEST_POLLING = 3  # in usual passes; only a wait for the device notices that a rank has failed


class RemoteProposer(Round):
    """`threaded=False` leaves the link without a thread, for simulations."""

    def __init__(self, config: SpeculativeConfig, transport: Transport, threaded: bool = True):
        try:
            super().__init__(config)
        except ConfigError:
            transport.close()
            raise
        self.transport = transport
        self.drafters: dict[Peer, RemoteDrafter] = {}
        self.placement = Placement()
        self._drafter_of: dict[TargetSession, RemoteDrafter] = {}
        self._verified: set[TargetSession] = set()  # in this round
        self._late: set[RemoteDrafter] = set()  # in this round
        self._untold: tuple[list[TargetSession], list[Offer], bool] | None = None  # for `launched`
        self._bottleneck = False  # told to the drafters: drafting takes longer than verifying
        self._threaded = threaded

    def attach(self, engine: "Engine") -> None:
        super().attach(engine)
        self.connect(engine.tokenizer.fingerprint, engine.vocab_size, engine.max_model_len)

    def connect(self, tokenizer: str, vocab_size: int, max_model_len: int) -> None:
        hello = Hello(tokenizer, vocab_size, max_model_len, increments=True, fans=True)
        self.link = Link(self.transport, lambda _: hello, self.clock)
        self._vocab_size = vocab_size
        if self._threaded:
            self.link.start()

    def begin(self, requests: Sequence[Request]) -> None:
        """Send new prompts now, so that both sides read them at once."""
        opened = [] if self.plan.resting else self._open_missing(requests)
        self._queue(opened, [self.meter.num_drafts + 1] * len(opened))
        self._send()

    def abstain(self) -> bool:
        """While there is no drafter, or `auto` has more rounds to rest."""
        if self.plan is PLAIN and not self.drafters:
            self._count_contexts()
            return True
        rests = isinstance(self.policy, Auto) and self.policy.resting and not self._unsettled
        if not (rests and self.plan.resting and self.sessions):
            return False
        self._count_contexts()
        self.plan = self._make_plan(list(self.sessions.values()))
        return True

    def launched(self) -> None:
        """Tell the drafters what the pass verifies, and judge them by this round."""
        if not self._untold:
            return
        (sessions, offers, waited), self._untold = self._untold, None
        if self.plan.tree_nodes:
            lengths = [_trunk_drafts(session.request) for session in sessions]
        else:
            lengths = [len(session.request.proposal) for session in sessions]
        reaches = list(map(self.plan.reach, offers, lengths))
        self._queue(
            sessions, reaches, lengths if self.plan.branches or self.plan.tree_nodes else None
        )
        self._send(not waited, float(self.meter.pass_s(self._pass_tokens())))
        for drafter in self.drafters.values():
            self._judge(drafter, waited)
        self._late.clear()

    def meanwhile(self, ready: Callable[[], bool]) -> None:
        """Take in replies to the end of the pass: any that are left will keep the device idle."""
        super().meanwhile(ready)
        started_s, usual_s = self.clock(), self.meter.verify_s.value
        while not ready() and (passed_s := self.clock() - started_s) < LONGEST_POLLING * usual_s:
            self.receive(POLL_S if passed_s < usual_s / 2 else POLL_S / 10)
        self.receive(0)

    def receive(self, timeout_s: float) -> None:
        received = self.link.receive(timeout_s)
        self._follow_link()
        for peer, message, at_s in received:
            assert isinstance(message, Replies)
            if not (drafter := self.drafters.get(peer)):
                self.link.counts["stale"] += len(message.replies)
                continue
            if message.step_s:
                self._drafter_steps.append((at_s, message.step_s))
                if drafter.leads and all(map(_is_like_a_repair, message.replies)):
                    self.meter.step_s.add(message.step_s)
            for reply in message.replies:
                self._take(drafter, reply, at_s)

    def observe(self, step: Step) -> None:
        added: dict[RemoteDrafter, list[int]] = defaultdict(list)  # for each request
        for outcome in step.outcomes:
            session = self.sessions.get(outcome.request)
            if session and session.has_read and session in self._verified:
                drafter = self._drafter_of[session]
                added[drafter].append(drafter.credit(session, outcome))
        pass_s = max(step.duration_s, 1e-9)
        samples = {d: Sample(len(n), sum(n), d.waited_s / pass_s) for d, n in added.items()}
        self._unsettled |= self.placement.observe(samples) and len(self.drafters) > 1
        super().observe(step)

    def release(self, request: Request) -> None:
        if session := self.sessions.pop(request, None):
            self._drafter_of.pop(session).release(session)

    def idle(self) -> None:
        self.receive(0)
        self._drafter_steps = []
        self._send()

    def close(self) -> None:
        super().close()
        (self.link if hasattr(self, "link") else self.transport).close()

    def status(self) -> dict[str, float | str]:
        drafters = list(self.drafters.values())
        states = [drafter.breaker.state(self.clock()) for drafter in drafters]
        return {
            "drafters": len(self.link.peers),
            **super().status(),
            **figures_by_name(drafters),
            "rollback_ratio": self.measured.rollback_ratio,
            "critical_rollback_ratio": self.measured.critical_ratio,
            "target_step_seconds": self.measured.verify_s,
            "draft_step_seconds": self.measured.draft_s,
            "breaker_open": len(states) - states.count("closed"),
            **{f"events/{name}": count for name, count in dict(self.counts).items()},
            **{f"dropped/{cause}": count for cause, count in dict(self.link.counts).items()},
        }

    # What the round asks of a drafter.

    def _place(self, requests: Sequence[Request]) -> list[TargetSession]:
        self._untold, self._verified = None, set()
        self.receive(0)
        for drafter in self.drafters.values():
            drafter.stop_timing(self.clock())
            drafter.note_overdue()
            drafter.waited_s = 0.0
        if len(self.drafters) > 1 and not self.placement.rounds % MOVE_ROUNDS:
            self._move_sessions()
        self._open_missing(requests)
        if busiest := max(self.drafters.values(), key=lambda d: len(d.sessions), default=None):
            self.meter.calibration = busiest.record.calibration
        for drafter in self.drafters.values():
            drafter.leads = drafter is busiest
        return [self.sessions[request] for request in requests if request in self.sessions]

    def _ask(self, sessions: list[TargetSession], offers: list[Offer]) -> None:
        self._queue(sessions, [self.plan.reach(offer, None) for offer in offers])
        self._send(timed=True)

    def _verifying(self, sessions: list[TargetSession], offers: list[Offer], waited: bool) -> None:
        self._untold, self._verified = (sessions, offers, waited), set(sessions)
        if not self._asynchronous:  # else the device need not wait for this
            self.launched()

    def _waited_for(self, sessions: list[TargetSession], offers: list[Offer], s: float) -> None:
        pairs = zip(sessions, offers, strict=True)
        for drafter in {self._drafter_of.get(session) for session, offer in pairs if offer.coming}:
            if drafter:
                drafter.waited_s += s

    def _gave_up(self, sessions: list[TargetSession], offers: list[Offer]) -> None:
        pairs = list(zip(sessions, offers, strict=True))
        for drafter in self.drafters.values():
            own = [offer for session, offer in pairs if self._drafter_of.get(session) is drafter]
            if own and self.plan.patience(own, 0.0) > 0:
                self._late.add(drafter)

    @property
    def _first_draft_s(self) -> float:
        return self.meter.reply_s.value

    @property
    def _cap_s(self) -> float:
        timeout_ms = self.config.draft_timeout_ms
        return timeout_ms / 1000 if timeout_ms else self.meter.cap_s

    def _spent_s(self, step: Step) -> float:
        return self._waited_s + max(0, self.clock() - step.started_s - step.duration_s)

    def _traced(self) -> dict[str, Any]:
        return {
            "wait_s": self._waited_s,
            "rollback_ratio": self.measured.rollback_ratio,
            "critical_ratio": self.measured.critical_ratio,
        }

    # Sessions and drafters.

    def _follow_link(self) -> None:
        """The requests of a drafter that left are placed anew."""
        for peer in [peer for peer in self.drafters if not self.link.knows(peer)]:
            self._vacate(self.drafters.pop(peer))
            self._unsettled = True
        for peer in self.link.peers.values():
            if peer not in self.drafters:
                breaker = Breaker(self.config.breaker_failures, self.config.breaker_cooldown)
                self.drafters[peer] = RemoteDrafter(peer, breaker, self.meter)
                self._unsettled = True

    def _open_missing(self, requests: Sequence[Request]) -> list[TargetSession]:
        now_s, opened = self.clock(), []
        for request in requests if self.drafters else ():
            if request in self.sessions or request.room <= 0:
                continue
            if usable := self._usable(request, now_s):
                drafter = self.placement.choose(usable)
                session = self._open(request)
                session.calibration = drafter.record.calibration
                session.live = drafter.breaker.state(now_s) == "closed"  # else once it has replied
                drafter.sessions[session.id], self._drafter_of[session] = session, drafter
                opened.append(session)
        return opened

    def _usable(self, request: Request, roomy_since_s: float) -> list[RemoteDrafter]:
        """A drafter that ignores a salt would let others time this request's prefixes."""
        return [
            drafter
            for drafter in self.drafters.values()
            if drafter.full_until_s <= roomy_since_s
            and drafter.breaker.state(self.clock()) != "open"
            and (drafter.peer.hello.salts or not request.table.salt)
        ]

    def _move_sessions(self) -> None:
        """The youngest go first, since they have the most to gain."""
        roomy_since_s = self.clock() - 10 * FULL_PAUSE_S
        for drafter in self.drafters.values():
            count = math.ceil(MOVE_SHARE * len(drafter.sessions))
            for session in [*reversed(drafter.sessions.values())][:count]:
                others = [
                    d for d in self._usable(session.request, roomy_since_s) if d is not drafter
                ]
                if session.has_read and self.placement.should_leave(drafter, others):
                    self.release(session.request)
                    self._open_missing([session.request])
                    self.counts["moves"] += 1
                    self._unsettled = True

    def _vacate(self, drafter: RemoteDrafter) -> None:
        for session in list(drafter.sessions.values()):
            self.release(session.request)

    def _judge(self, drafter: RemoteDrafter, waited: bool) -> None:
        """Tell its breaker how this round went."""
        now_s, watch = self.clock(), drafter.stopwatch
        unanswered = watch and not watch.count and now_s - watch.asked_s > self._cap_s
        has_drafts = any(session.drafts for session in drafter.sessions.values())
        if unanswered or drafter in self._late:
            drafter.stop_timing(now_s)
            drafter.stopwatch = None
            self.counts["timeouts"] += 1
            if drafter.breaker.miss(now_s):
                self.counts["breaker_trips"] += 1
                name = drafter.peer.name
                log.warning("drafter %r keeps missing its deadlines; going on without it", name)
                self._vacate(drafter)
        elif drafter.answered_s <= self._cap_s or (waited and has_drafts):
            drafter.breaker.hit()
        elif has_drafts:
            drafter.breaker.close_if_probing(now_s)
        drafter.answered_s = math.inf

    # Traffic.

    def _queue(
        self,
        sessions: list[TargetSession],
        reaches: list[int],
        verifying: Sequence[int] | None = None,
    ) -> None:
        counts: Sequence[int | None] = verifying or [None] * len(sessions)
        tree = self._wanted()
        for session, reach, count in zip(sessions, reaches, counts, strict=True):
            drafter = self._drafter_of.get(session)  # a session may end during a wait
            if drafter and (update := session.update(reach, count, tree)):
                drafter.updates.append(update)

    def _pass_tokens(self) -> int:
        """Of the pass that starts now, near enough, be it launched or not."""
        prompts = [r for r in self._running if len(r.tokens) == r.sampler.prompt_len]
        unread = sum([len(request.tokens) - (request.cached_tokens or 0) for request in prompts])
        drafts = sum([1 + len(request.proposal) for request in self._running])
        return min(self._max_tokens, unread + drafts)

    def _send(self, timed: bool = False, pass_s: float = 0.0) -> None:
        if timed:
            self._bottleneck = self.plan.drafting_is_bottleneck(self.measured)
        for drafter in self.drafters.values():
            if timed:
                drafter.start_timing(self.plan.num_drafts, self.clock())
            for message in drafter.messages(self._bottleneck, pass_s):
                self.link.send(drafter.peer, message)

    def _take(self, drafter: RemoteDrafter, reply: Reply, at_s: float) -> None:
        if not (session := drafter.sessions.get(reply.session)):
            self.link.counts["stale"] += 1
        elif reply.status in ("resync", "full"):  # the request starts a new session
            self.counts[reply.status] += 1
            self.release(session.request)
            if reply.status == "full":
                drafter.full_until_s = self.clock() + FULL_PAUSE_S
        elif not well_formed(reply, self._vocab_size):
            self.link.counts["malformed"] += 1
        else:
            if not session.take(reply):
                self.link.counts["stale"] += 1
            if drafter.stopwatch and drafter.stopwatch.session is session:
                drafter.time(drafter.stopwatch, reply, at_s)


def _is_like_a_repair(reply: Reply) -> bool:
    """Whether the step behind it neither read a prompt nor grew branches."""
    return reply.omitted + len(reply.guesses) > 1 and not reply.branches


def _trunk_drafts(request: Request) -> int:
    """How many of the drafter's first choices its proposal holds."""
    count = len(request.proposal)
    return trunk_length(request.parents[:count]) if request.parents else count
