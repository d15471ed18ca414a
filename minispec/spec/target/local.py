"""Rounds with a draft model in the target's own process: draft, then verify, in turn."""

import math
from collections.abc import Sequence
from typing import Any

from minispec.api.errors import ConfigError
from minispec.config import SpeculativeConfig
from minispec.engine.core import Engine
from minispec.engine.proposer import Step
from minispec.engine.request import Request
from minispec.engine.scheduler import SHORT_CATCH_UP
from minispec.net.messages import Hello, Updates
from minispec.spec.drafter.drafter import Drafter
from minispec.spec.policy.plan import Offer, Plan
from minispec.spec.target.round import Round
from minispec.spec.target.session import TargetSession

HICCUP = 3  # a step counts as at most this many usual ones


class LocalProposer(Round):
    """The remote drafter's sessions, called directly. A wait is a step of the draft model."""

    on_demand = True

    def __init__(self, config: SpeculativeConfig, draft_engine: Engine) -> None:
        super().__init__(config)
        self.drafter = Drafter(draft_engine, config.drafter_config(), shared=False)
        self._asked: dict[int, TargetSession] = {}  # in this round, by id
        self._reading_s = 0.0  # in this round

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        self._hello = Hello("", engine.vocab_size, engine.max_model_len, increments=True)
        self._size_ratio = _size(self.drafter.engine) / _size(engine)
        if engine.tokenizer.fingerprint != self.drafter.engine.tokenizer.fingerprint:
            raise ConfigError(
                f"the tokenizers of {engine.config.model} and {self.config.model} differ"
            )

    def receive(self, timeout_s: float) -> None:
        """Step until there are new drafts or, for a plan of endless patience, until all are."""
        stepped, enough, counts = True, False, self.drafter.counts
        while stepped and not enough:
            started_s, guesses = self.clock(), counts["guesses"]
            if stepped := self.drafter.step(ahead=timeout_s == math.inf):
                self._record_step(started_s)
            enough = timeout_s < math.inf and counts["guesses"] > guesses
        self._take_replies()
        if not stepped:  # it can guess no further, as at the end of its context
            for session in self._asked.values():
                session.live = False

    def observe(self, step: Step) -> None:
        super().observe(step)
        if step.prompt_tokens > SHORT_CATCH_UP:
            self.meter.prompt_token_s.add(step.duration_s / step.num_tokens)
        if self.plan.resting:  # only a step can show that steps have become cheaper
            self.meter.step_s.forget()

    def release(self, request: Request) -> None:
        self.meter.answer_tokens.add(len(request.tokens) - request.sampler.prompt_len)
        self._end_session(request)

    def _end_session(self, request: Request) -> None:
        if session := self.sessions.pop(request, None):
            session.live = False
            self.drafter.end(("", session.id))

    def close(self) -> None:
        self.drafter.engine.grammars.close()
        super().close()

    def status(self) -> dict[str, float | str]:
        return {"drafters": 1, **super().status()}

    @property
    def mode(self) -> str:
        return "standalone" if self.plan.num_drafts else "plain"

    def _place(self, requests: Sequence[Request]) -> list[TargetSession]:
        self._asked, self._reading_s = {}, 0.0
        sessions = [self.sessions.get(request) or self._open(request) for request in requests]
        for session in sessions:
            session.live = True
        return sessions

    def _make_plan(self, sessions: list[TargetSession]) -> Plan:
        """Reading a context stops the target, so the plan says whether the answer repays it."""
        plan = super()._make_plan(sessions)
        for session in sessions:
            if not session.heard:
                session.has_read = plan.repays(*self._prospects(session.request))
        return plan

    def _prospects(self, request: Request) -> tuple[float, float]:
        """The time to read its context, and the tokens that its answer is expected still to have.

        An answer that outlasts the usual length is expected to go on for as long again. A prefix
        that the target had cached counts as free: further answers are likely to share it.
        """
        unread = len(request.tokens) - (request.cached_tokens or 0)
        written = len(request.tokens) - request.sampler.prompt_len
        params = request.sampler.params
        least = request.room if params.ignore_eos else params.min_tokens - written
        expected = min(request.room, max(least, written, self.meter.answer_tokens.value - written))
        return unread * self.meter.prompt_token_s.value * self._size_ratio, expected

    def _ask(self, sessions: list[TargetSession], offers: list[Offer]) -> None:
        """Only for this round's drafts: continuations would overlap with nothing."""
        sessions = [session for session in sessions if session.has_read]
        self._asked = {session.id: session for session in sessions}
        reach, tree = self.plan.num_drafts, self._wanted()
        updates = [update for session in sessions if (update := session.update(reach, None, tree))]
        self.drafter.apply("", Updates(updates), self._hello)

    @property
    def _first_draft_s(self) -> float:
        return self.meter.step_s.value

    @property
    def _cap_s(self) -> float:
        return math.inf

    def _spent_s(self, step: Step) -> float:
        return max(0.0, self._waited_s - self._reading_s)

    def _traced(self) -> dict[str, Any]:
        return {"wait_s": sum(duration_s for _, duration_s in self._drafter_steps)}

    def _take_replies(self) -> None:
        for reply in self.drafter.replies().get("", ()):
            if not (session := self._asked.get(reply.session)):
                continue
            if reply.status in ("resync", "full"):  # try again next round
                self._end_session(session.request)
            else:
                session.take(reply)
                session.has_read = True  # a wait is what reads it

    def _record_step(self, started_s: float) -> None:
        duration_s = self.clock() - started_s
        self._drafter_steps.append((started_s + duration_s, duration_s))
        if self.drafter.read_prompts:
            self._reading_s += duration_s
            return
        # If one hiccup made steps look too dear to take, no later step could correct that.
        most_s = HICCUP * self.meter.step_s.value or math.inf
        self.meter.step_s.add(min(most_s, duration_s))


def _size(engine: Engine) -> int:
    """In proportion to the arithmetic for one token."""
    arch = engine.runner.arch
    return arch.num_layers * arch.hidden_size**2
