"""The target's side of drafting over a link: plan a round, run it, and measure it."""

from collections import Counter
from collections.abc import Sequence

from minispec.config import SpeculativeConfig
from minispec.engine.core import Engine
from minispec.engine.proposer import Proposer, Step
from minispec.engine.request import Request
from minispec.errors import ConfigError
from minispec.net.link import Link
from minispec.net.messages import Hello
from minispec.net.transport import Transport
from minispec.spec.auto import Schedule
from minispec.spec.meter import Meter
from minispec.spec.plan import Plan
from minispec.spec.policy import make_policy
from minispec.spec.target.exchange import Exchange
from minispec.spec.target.rounds import follow_plan, follow_schedule
from minispec.spec.target.trace import Trace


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
        self.meter = Meter(config.num_drafts)
        self.measured = self.meter.measurements(0.0, 0)
        self.plan = Plan("plain", 0)
        self.modes: Counter[str] = Counter()
        self._threaded = threaded
        self._waited_s = 0.0

    def attach(self, engine: Engine) -> None:
        self.clock, self._scheduler = engine.clock, engine.scheduler
        hello = Hello(engine.tokenizer.fingerprint, engine.vocab_size, engine.max_model_len)
        self.link = Link(self.transport, lambda _: hello, self.clock)
        self.exchange = Exchange(self.link, self.config, self.meter, engine.vocab_size, self.clock)
        self.roster = self.exchange.roster
        if self._threaded:
            self.link.start()

    def propose(self, requests: Sequence[Request]) -> None:
        self.exchange.collect()
        self.roster.place(requests)
        placed = [self.roster.placed[r] for r in requests if r in self.roster.placed]
        self.plan, self._waited_s = Plan("plain", 0), 0.0
        if not placed:
            return
        rollbacks = sum(mirror.rollback for _, mirror in placed)
        self.measured = self.meter.measurements(
            rollbacks / len(placed),
            len(placed),
            self._scheduler.num_decoding - len(placed),
            reading=not any(mirror.has_read for _, mirror in placed),
        )
        self.plan = plan = self.policy.plan(self.measured)
        if plan.resting:
            return
        self.roster.counts.update(requests=len(placed), rollbacks=rollbacks)
        self.roster.bottleneck = plan.drafting_is_bottleneck(self.measured)
        started_s = self.clock()
        if isinstance(plan, Schedule):
            follow_schedule(plan, placed, self.exchange)
        else:
            follow_plan(plan, placed, self.exchange)
        self._waited_s = self.clock() - started_s

    def begin(self, requests: Sequence[Request]) -> None:
        """Send new prompts now, so that both sides read them at once."""
        for seat, mirror in () if self.plan.resting else self.roster.place(requests):
            self.exchange.update(seat, mirror, self.config.num_drafts + 1)
        self.roster.send()

    def observe(self, step: Step) -> None:
        for outcome in step.outcomes:
            if outcome.request in self.roster.placed:
                self.roster.placed[outcome.request][1].advance(outcome, self.meter.calibration)
        outcomes = [(outcome.drafted, outcome.accepted) for outcome in step.outcomes]
        self.exchange.collect()
        spent_s = self._waited_s + max(0, self.clock() - step.started_s - step.duration_s)
        self.meter.record(step.duration_s, outcomes, step.num_tokens, spent_s, step.prefill)
        self.modes[self.plan.mode] += 1
        self.trace.round(
            step,
            mode=self.plan.mode,
            wait_s=self._waited_s,
            rollback_ratio=self.measured.rollback_ratio,
            critical_ratio=self.measured.critical_ratio,
            drafter_steps=self.exchange.drafter_steps,
        )
        self.exchange.drafter_steps = []

    def release(self, request: Request) -> None:
        self.roster.release(request)

    def idle(self) -> None:
        self.exchange.collect()
        self.exchange.drafter_steps = []
        self.roster.send()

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
