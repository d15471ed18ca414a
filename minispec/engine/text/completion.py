"""Builds one choice of a request's output, token by token, and decides when it ends."""

from minispec.engine.request import Request
from minispec.engine.text.detokenize import Detokenizer
from minispec.engine.text.tokenizer import Tokenizer
from minispec.outputs import CompletionOutput, Logprobs, RequestOutput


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
        self.arrived_s = self.last_token_s = now_s
        self._text = Detokenizer(tokenizer, request.tokens, request.sampler.params)

    def add(self, token: int, logprobs: Logprobs | None) -> str | None:
        """Commit a token. If it is the last, return the finish reason."""
        request, output, params = self.request, self.output, self.request.sampler.params
        request.tokens.append(token)
        reason, piece = None, ""
        if token in request.sampler.end_tokens:
            reason = "stop"
            output.stop_reason = token if token in (params.stop_token_ids or ()) else None
        else:
            piece = self._text.add(token, may_stop=len(output.token_ids) >= params.min_tokens)
            if self._text.stop_string:
                reason, output.stop_reason = "stop", self._text.stop_string
            elif len(request.tokens) >= request.max_len:
                reason = "length"
        if output.logprobs is not None and logprobs is not None:
            output.logprobs.append(logprobs)
        output.pieces.append(piece + self._text.flush() if reason else piece)
        output.token_ids.append(token)
        return reason
