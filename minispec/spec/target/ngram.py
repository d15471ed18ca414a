"""Prompt lookup: propose what followed the last few tokens when they occurred before."""

from collections.abc import Sequence

from minispec.api.drafts import Draft
from minispec.config import SpeculativeConfig
from minispec.config.speculative import DRAFTS
from minispec.engine.core import Engine
from minispec.engine.proposer import Proposer, Step
from minispec.engine.request import Request
from minispec.spec.policy.matches import Context
from minispec.spec.target.trace import Trace


class NgramProposer(Proposer):
    def __init__(self, config: SpeculativeConfig) -> None:
        self.count = config.num_speculative_tokens or DRAFTS
        self.sizes = config.ngram_sizes
        self.trace = Trace(config.trace)
        self._contexts: dict[Request, Context] = {}

    def attach(self, engine: Engine) -> None:
        self.trace.attach(engine)

    def propose(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request not in self._contexts:
                self._contexts[request] = Context(self.sizes, window=request.max_len)
            match = self._contexts[request].match(request.tokens, self.count)
            request.proposal = list(map(Draft, match.tokens))

    def observe(self, step: Step) -> None:
        self.trace.round(step, mode="ngram", wait_s=0.0, drafter_steps=[])

    def release(self, request: Request) -> None:
        self._contexts.pop(request, None)

    def close(self) -> None:
        self.trace.close()

    def status(self) -> dict[str, float | str]:
        return {"mode": "ngram"}
