"""Drafting in the target's own process: draft, then verify, in turn."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from minispec.config import SpeculativeConfig
from minispec.engine.core import Engine
from minispec.engine.proposer import Proposer, Step
from minispec.engine.request import Request
from minispec.engine.scheduler import SHORT_CATCH_UP
from minispec.errors import ConfigError
from minispec.net.messages import Updates
from minispec.spec.auto import Schedule
from minispec.spec.drafter.drafter import Drafter
from minispec.spec.meter import Meter
from minispec.spec.plan import Plan
from minispec.spec.policy import make_policy
from minispec.spec.target.mirror import Mirror
from minispec.spec.target.trace import Trace


class LocalProposer(Proposer):
    """The remote drafter's sessions, called directly instead of over a link.

    Nothing overlaps here, so of a policy only the choice of length applies.
    """

    def __init__(self, config: SpeculativeConfig, draft_engine: Engine) -> None:
        self.config = config
        self.drafter = Drafter(draft_engine, config.drafter_config(), shared=False)
        self.policy = make_policy(config.policy)
        self.meter = Meter(config.num_drafts)
        self.plan = Plan("plain", 0)
        self.trace = Trace(config.trace)
        self._mirrors: dict[Request, Mirror] = {}
        self._sessions = itertools.count()
        self._drafter_steps: list[tuple[float, float]] = []
        self._spent_s = 0.0  # on this round's drafts, apart from reading prompts

    def attach(self, engine: Engine) -> None:
        self.engine = engine
        if engine.tokenizer.fingerprint != self.drafter.engine.tokenizer.fingerprint:
            raise ConfigError(
                f"the tokenizers of {engine.config.model} and {self.config.model} differ"
            )

    def propose(self, requests: Sequence[Request]) -> None:
        self._drafter_steps, self._spent_s = [], 0.0
        if not requests:
            return
        started_s, others = self.engine.clock(), self.engine.scheduler.num_decoding - len(requests)
        self.plan = plan = self.policy.plan(self.meter.measurements(1.0, len(requests), others))
        for request in requests:
            if request not in self._mirrors:
                self._mirrors[request] = Mirror(request, next(self._sessions))
        mirrors = [self._mirrors[request] for request in requests]
        if isinstance(plan, Schedule):
            lengths = self._draft_while_it_pays(plan, mirrors)
        else:
            lengths = [plan.num_drafts] * len(mirrors)
            while plan.num_drafts and self._draft(mirrors):
                pass
        for mirror, length in zip(mirrors, lengths, strict=True):
            mirror.request.proposal = mirror.drafts[:length]
        self._spent_s += self.engine.clock() - started_s

    def observe(self, step: Step) -> None:
        for outcome in step.outcomes:
            if mirror := self._mirrors.get(outcome.request):
                mirror.advance(outcome, self.meter.calibration)
        waited_s = sum(duration for _, duration in self._drafter_steps)
        outcomes = [(outcome.drafted, outcome.accepted) for outcome in step.outcomes]
        self.meter.record(step.duration_s, outcomes, step.num_tokens, self._spent_s, step.prefill)
        self.trace.round(step, mode=self._mode, wait_s=waited_s, drafter_steps=self._drafter_steps)

    def release(self, request: Request) -> None:
        if mirror := self._mirrors.pop(request, None):
            self.drafter.end(("", mirror.session))

    def close(self) -> None:
        self.trace.close()

    def status(self) -> dict[str, float | str]:
        return {"drafters": 1, "mode": self._mode}

    @property
    def _mode(self) -> str:
        return "standalone" if self.plan.num_drafts else "plain"

    def _draft_while_it_pays(self, plan: Schedule, mirrors: list[Mirror]) -> list[int]:
        if plan.probe:  # only a step can show that steps have become cheaper
            self.meter.step_s.forget()
            plan = replace(plan, measured=replace(plan.measured, step_s=0.0))
        while True:
            offers = [
                m.offer(plan.num_drafts, self.meter.calibration, m.request in self._mirrors)
                for m in mirrors
            ]
            if not (plan.patience(offers, self.meter.step_s.value) and self._draft(mirrors)):
                return plan.lengths(offers)

    def _draft(self, mirrors: list[Mirror]) -> bool:
        """One step of the draft model. Returns whether it had anything to do."""
        clock, vocab_size = self.engine.clock, self.engine.vocab_size
        started_s, live = clock(), {m.session: m for m in mirrors if m.request in self._mirrors}
        updates = [update for m in live.values() if (update := m.update(self.plan.num_drafts))]
        self.drafter.apply("", Updates(updates), vocab_size)
        reading = any(session.unread > SHORT_CATCH_UP for session in self.drafter.sessions.values())
        if stepped := self.drafter.step():
            self._drafter_steps.append((clock(), clock() - started_s))
            if reading:
                self._spent_s -= clock() - started_s
            else:
                self.meter.step_s.add(clock() - started_s)
        for reply in self.drafter.replies().get("", ()):
            if not (mirror := live.get(reply.session)):
                continue
            if reply.status in ("resync", "full"):  # try again next round
                self.release(mirror.request)
            else:
                mirror.take(reply, vocab_size)
        return stepped
