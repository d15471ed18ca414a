"""Drafting in the target's own process: draft, then verify, in turn."""

import itertools
from collections.abc import Sequence

from minispec.config import SpeculativeConfig
from minispec.engine.core import Engine
from minispec.engine.proposer import Proposer, Step
from minispec.engine.request import Request
from minispec.errors import ConfigError
from minispec.net.messages import Updates
from minispec.spec.drafter import Drafter
from minispec.spec.mirror import Mirror, well_formed
from minispec.spec.trace import Trace


class LocalProposer(Proposer):
    """The remote drafter's sessions, called directly instead of over a link."""

    def __init__(self, config: SpeculativeConfig, draft_engine: Engine) -> None:
        self.config = config
        self.drafter = Drafter(draft_engine, config.drafting(), shared=False)
        self.trace = Trace(config.trace)
        self._mirrors: dict[Request, Mirror] = {}
        self._sessions = itertools.count()
        self._drafter_steps: list[tuple[float, float]] = []

    def attach(self, engine: Engine) -> None:
        self.engine = engine
        if engine.tokenizer.fingerprint != self.drafter.engine.tokenizer.fingerprint:
            raise ConfigError(
                f"the tokenizers of {engine.config.model} and {self.config.model} differ"
            )

    def propose(self, requests: Sequence[Request]) -> None:
        clock, vocab_size = self.engine.clock, self.engine.vocab_size
        for request in requests:
            if request not in self._mirrors:
                self._mirrors[request] = Mirror(request, next(self._sessions))
        mirrors = {m.session: m for m in (self._mirrors[request] for request in requests)}
        ahead = self.config.num_speculative_tokens
        updates = [update for mirror in mirrors.values() if (update := mirror.update(ahead))]
        self.drafter.apply("", Updates(updates), vocab_size)
        self._drafter_steps, started_s = [], clock()
        while self.drafter.step():
            self._drafter_steps.append((clock(), clock() - started_s))
            started_s = clock()
        for reply in self.drafter.replies().get("", ()):
            if reply.status != "drafts":  # the drafter is full: try again next round
                self.release(mirrors[reply.session].request)
            elif well_formed(reply.guesses, vocab_size):
                mirrors[reply.session].offer(reply)
        for mirror in mirrors.values():
            mirror.request.proposal = mirror.drafts[:ahead]

    def observe(self, step: Step) -> None:
        for outcome in step.outcomes:
            if mirror := self._mirrors.get(outcome.request):
                mirror.advance()
        waited_s = sum(duration for _, duration in self._drafter_steps)
        self.trace.round(
            step, mode="standalone", wait_s=waited_s, drafter_steps=self._drafter_steps
        )

    def release(self, request: Request) -> None:
        if mirror := self._mirrors.pop(request, None):
            self.drafter.end(("", mirror.session))

    def close(self) -> None:
        self.trace.close()

    def status(self) -> dict[str, float | str]:
        return {"drafters": 1, "mode": "standalone"}
