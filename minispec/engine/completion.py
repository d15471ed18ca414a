"""One choice of a request's output: when it ends, and its text.

Committing tokens is all that the next pass needs. Their text can be written later.
"""

import logging
import math
from collections.abc import Sequence

import numpy as np

from minispec.api.outputs import CompletionOutput, RequestOutput
from minispec.engine.request import Request
from minispec.engine.text import logprobs
from minispec.engine.text.detokenize import Detokenizer
from minispec.engine.text.tokenizer import Tokenizer
from minispec.engine.verify import NOT_NUMBERS, Verdict

log = logging.getLogger(__name__)


class Completion:
    def __init__(
        self,
        request: Request,
        result: RequestOutput,
        index: int,
        tokenizer: Tokenizer,
        now_s: float,
    ) -> None:
        self.request = request
        self.result = result
        self.output: CompletionOutput = result.outputs[index]
        self.finish_reason: str | None = None  # the output shows it once all is written
        self.arrived_s = now_s
        self.launched_s = self.first_token_s = math.inf  # of its first pass, and of that token
        self.last_token_s: float | None = None
        self._params = request.sampler.params
        self._tokenizer = tokenizer
        self._text = Detokenizer(tokenizer, request.tokens, self._params)
        self._pieces: list[str] = []  # of unwritten tokens, if stop strings needed them early
        self._summaries: list[np.ndarray] = []  # of unwritten tokens' logprobs

    def take(self, verdict: Verdict) -> None:
        """Commit a step's tokens, or end with the cause of its failure."""
        request = self.request
        if not request.error and verdict.tokens[-1] != NOT_NUMBERS:
            self.commit(verdict.tokens, verdict.logprobs)
            return
        if not request.error and verdict.path:  # plain decoding would have got this far, or ended
            self.commit(verdict.tokens[:-1], verdict.logprobs)
            if self.finish_reason:
                return
        cause = request.error or (
            f"the model's logits after token {len(request.tokens)} are not finite numbers; "
            "its weights may be damaged, or overflow in this dtype"
        )
        log.warning("request %s failed: %s", request.request_id, cause)
        self.fail(cause)

    def commit(self, tokens: Sequence[int], summary: np.ndarray | None = None) -> None:
        """Append tokens until one of them ends the output."""
        request, params = self.request, self._params
        if len(request.tokens) == request.max_len:  # the prompt was only scored
            self.finish_reason = "length"
            return
        if summary is not None:
            self._summaries.append(summary)
        goes_on = len(request.tokens) + len(tokens) < request.max_len and not params.stop
        if goes_on and request.sampler.end_tokens.isdisjoint(tokens):
            request.tokens += tokens
            return
        for token in tokens:
            request.tokens.append(token)
            if token in request.sampler.end_tokens:
                self._stop(token if token in (params.stop_token_ids or ()) else None)
            elif params.stop and self._reaches_stop_string(token):
                self._stop(self._text.stop_string)
            elif len(request.tokens) == request.max_len:
                self.finish_reason = "length"
            if self.finish_reason:
                return

    def fail(self, cause: str) -> None:
        """End the output with the tokens that it has."""
        self.finish_reason, self.output.error = "error", cause
        constraint = self.request.sampler.constraint
        self.output.grammar_failed = bool(constraint and constraint.failure)

    def add_prompt_scores(self, summary: np.ndarray) -> None:
        scores, request = self.result.prompt_logprobs, self.request
        assert scores is not None
        logprobs.extend(scores, summary, self._params.prompt_logprobs or 0, self._tokenizer)
        request.scored = len(scores) if len(scores) < len(request.tokens) else None

    def write(self) -> None:
        """Bring the output up to the committed tokens, in the order that `outputs` promises."""
        output, sampler = self.output, self.request.sampler
        tokens = self.request.tokens[sampler.prompt_len + len(output.token_ids) :]
        pieces, self._pieces = self._pieces, []
        for token in tokens[len(pieces) :]:
            shown = token not in sampler.end_tokens or self._params.include_stop_str_in_output
            pieces.append(self._text.add(token, may_stop=False) if shown else "")
        if pieces and self.finish_reason in ("stop", "length"):
            pieces[-1] += self._text.flush()
        if self._summaries and output.logprobs is not None:
            summary, self._summaries = np.concatenate(self._summaries)[: len(tokens)], []
            logprobs.extend(output.logprobs, summary, self._params.logprobs or 0, self._tokenizer)
        output.pieces += pieces
        output.token_ids += tokens
        output.finish_reason = self.finish_reason

    def _stop(self, reason: str | int | None) -> None:
        self.finish_reason, self.output.stop_reason = "stop", reason

    def _reaches_stop_string(self, token: int) -> bool:
        written = len(self.request.tokens) - self.request.sampler.prompt_len
        self._pieces.append(self._text.add(token, may_stop=written > self._params.min_tokens))
        return self._text.stop_string is not None
