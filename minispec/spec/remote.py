"""The target's side of a round with remote drafters: plan, update, wait, propose."""

from collections import Counter
from collections.abc import Sequence

from minispec.config import SpeculativeConfig
from minispec.engine.core import Engine
from minispec.engine.proposer import Proposer, Step
from minispec.engine.request import Request
from minispec.errors import ConfigError
from minispec.net.link import Link, Received
from minispec.net.messages import MAX_AHEAD, Hello, Replies, Reply
from minispec.net.transport import Transport
from minispec.spec.meter import Meter
from minispec.spec.mirror import Mirror, Repair, well_formed
from minispec.spec.plan import Plan
from minispec.spec.policy import make_policy
from minispec.spec.roster import Roster, Seat
from minispec.spec.trace import Trace

SHORT_CONTEXT = 256  # tokens that a drafter reads soon enough for its first drafts to be awaited


class RemoteProposer(Proposer):
    """`threaded=False` leaves the link without a thread, for simulations."""

    def __init__(self, config: SpeculativeConfig, transport: Transport, threaded: bool = True):
        self.config = config
        self.transport = transport
        try:
            self.policy = make_policy(config.policy)
            self.trace = Trace(config.trace)
        except ConfigError:
            transport.close()
            raise
        self.meter = Meter(config.num_speculative_tokens)
        self.measured = self.meter.measurements(0.0, 0)
        self.plan = Plan("plain", 0)
        self.modes: Counter[str] = Counter()
        self._threaded = threaded
        self._waited_s = 0.0
        self._drafter_steps: list[tuple[float, float]] = []  # (end, duration), for the trace

    def attach(self, engine: Engine) -> None:
        self.clock = engine.clock
        self.vocab_size = engine.vocab_size
        hello = Hello(engine.tokenizer.fingerprint, engine.vocab_size, engine.max_model_len)
        self.link = Link(self.transport, lambda _: hello, self.clock)
        self.roster = Roster(self.link, self.config, self.clock)
        if self._threaded:
            self.link.start()

    def propose(self, requests: Sequence[Request]) -> None:
        self._collect()
        self.roster.place(requests)
        placed = [self.roster.placed[r] for r in requests if r in self.roster.placed]
        self.plan, self._waited_s = Plan("plain", 0), 0.0
        if not placed:
            return
        rollbacks = sum(mirror.rollback for _, mirror in placed)
        self.roster.counts.update(requests=len(placed), rollbacks=rollbacks)
        self.measured = self.meter.measurements(rollbacks / len(placed), len(placed))
        self.plan = plan = self.policy.plan(self.measured)
        for seat, mirror in placed:
            self._update(seat, mirror, plan.ahead(mirror.rollback and not mirror.drafts))
            mirror.request.held = True
        self.roster.send(self.measured.drafting_is_bottleneck)
        verified = plan.verified(sorted(placed, key=lambda pair: pair[1].verified_s))
        self._wait([(seat, mirror) for seat, mirror in verified if self._awaited(seat, mirror)])
        for seat, mirror in verified:
            mirror.request.proposal, mirror.request.held = mirror.drafts[: plan.num_drafts], False
            mirror.verified_s = self.clock()
            if mirror.drafts and not plan.waits(mirror.rollback):
                seat.breaker.close_if_probing(self.clock())

    def begin(self, requests: Sequence[Request]) -> None:
        """Send new prompts now, so that both sides read them at once."""
        for seat, mirror in self.roster.place(requests):
            self._update(seat, mirror, self.config.num_speculative_tokens + 1)
        self.roster.send(self.measured.drafting_is_bottleneck)

    def observe(self, step: Step) -> None:
        outcomes = [(outcome.drafted, outcome.accepted) for outcome in step.outcomes]
        self.meter.record(step.duration_s, outcomes, step.prefill)
        for outcome in step.outcomes:
            if outcome.request in self.roster.placed:
                self.roster.placed[outcome.request][1].advance()
        self._collect()
        self.modes[self.plan.mode] += 1
        self.trace.round(
            step,
            mode=self.plan.mode,
            wait_s=self._waited_s,
            rollback_ratio=self.measured.rollback_ratio,
            critical_ratio=self.measured.critical_ratio,
            drafter_steps=self._drafter_steps,
        )
        self._drafter_steps = []

    def release(self, request: Request) -> None:
        self.roster.release(request)

    def idle(self) -> None:
        self._collect()
        self._drafter_steps = []
        self.roster.send(False)

    def close(self) -> None:
        self.trace.close()
        (self.link if hasattr(self, "link") else self.transport).close()

    def status(self) -> dict[str, float | str]:
        states = [seat.breaker.state(self.clock()) for seat in list(self.roster.seats.values())]
        return {
            "drafters": len(self.link.peers),
            "mode": self.plan.mode,
            "rollback_ratio": self.measured.rollback_ratio,
            "critical_rollback_ratio": self.measured.critical_ratio,
            "target_step_seconds": self.measured.verify_s,
            "draft_step_seconds": self.measured.draft_s,
            "breaker_open": len(states) - states.count("closed"),
            **{f"rounds/{mode}": count for mode, count in dict(self.modes).items()},
            **{f"events/{name}": count for name, count in dict(self.roster.counts).items()},
            **{f"dropped/{cause}": count for cause, count in dict(self.link.counts).items()},
        }

    def _update(self, seat: Seat, mirror: Mirror, ahead: int) -> None:
        if not (update := mirror.update(min(ahead, MAX_AHEAD))):
            return
        seat.updates.append(update)
        now, wanted = self.clock(), min(self.plan.num_drafts, update.ahead)
        if repair := mirror.repair:  # unanswered for a round: T_D is at least this
            if (so_far_s := (now - repair.asked_s) / repair.num_drafts) > self.meter.draft_s.value:
                self.meter.draft_s.add(so_far_s)
        elif wanted and mirror.rollback and mirror.heard and not mirror.reading:
            mirror.repair = Repair(mirror.round, now, wanted)

    def _awaited(self, seat: Seat, mirror: Mirror) -> bool:
        """Whether the plan holds the round for this request's drafts."""
        if mirror.reading or mirror.session not in seat.mirrors:
            return False
        if not mirror.heard and (
            len(mirror.request.tokens) > SHORT_CONTEXT
            or seat.breaker.state(self.clock()) != "closed"
        ):
            return False
        return self.plan.waits(mirror.rollback)

    def _wait(self, awaited: list[tuple[Seat, Mirror]]) -> None:
        started = self.clock()
        timeout_ms = self.config.draft_timeout_ms
        deadline = started + (timeout_ms / 1000 if timeout_ms else self.meter.cap_s)
        seats = dict.fromkeys(seat for seat, _ in awaited)
        while awaited := [
            (seat, mirror)
            for seat, mirror in awaited
            if len(mirror.drafts) < min(self.plan.num_drafts, mirror.request.room)
            and self._awaited(seat, mirror)
        ]:
            if (left_s := deadline - self.clock()) <= 0:
                break
            self._collect(left_s)
        late = {seat for seat, _ in awaited}
        for seat in seats:
            if seat in late:
                self.roster.timed_out(seat)
            elif any(mirror.drafts for mirror in seat.mirrors.values()):
                seat.breaker.hit()
        self._waited_s = self.clock() - started

    def _collect(self, timeout_s: float = 0.0) -> None:
        received = self.link.receive(timeout_s)
        self.roster.refresh()
        for each in received:
            assert isinstance(each.message, Replies)
            if each.message.step_s:
                self._drafter_steps.append((each.at_s, each.message.step_s))
            for reply in each.message.replies:
                self._take(reply, each)

    def _take(self, reply: Reply, received: Received) -> None:
        seat = self.roster.seats.get(received.peer)
        mirror = seat.mirrors.get(reply.session) if seat else None
        if not seat or not mirror:
            self.link.counts["stale"] += 1
        elif reply.status in ("resync", "full"):
            self.roster.turned_away(seat, mirror, reply.status)
        elif not well_formed(reply.guesses, self.vocab_size):
            self.link.counts["malformed"] += 1
        else:
            self.link.counts["stale"] += not mirror.offer(reply)
            repair = mirror.repair
            if mirror.reading:
                mirror.repair = None
            elif repair and reply.round >= repair.round and len(reply.guesses) >= repair.num_drafts:
                self.meter.draft_s.add((received.at_s - repair.asked_s) / len(reply.guesses))
                mirror.repair = None
