"""Turns a checked prompt into its `n` choices: a request and a completion for each."""

from collections.abc import Collection, Iterator

import torch

from minispec.api.outputs import CompletionOutput, Logprobs, RequestOutput
from minispec.api.params import SamplingParams
from minispec.engine.completion import Completion
from minispec.engine.request import Request
from minispec.engine.sampling.sampler import KEY_BITS, Sampler, seeded_key
from minispec.engine.text.prompts import Checked
from minispec.engine.text.tokenizer import Tokenizer
from minispec.kvcache.blocks import BlockPool
from minispec.kvcache.table import BlockTable


class ChoiceMaker:
    def __init__(
        self, pool: BlockPool, tokenizer: Tokenizer, eos_tokens: Collection[int], seed: int | None
    ) -> None:
        self._pool = pool
        self._tokenizer = tokenizer
        self._eos_tokens = eos_tokens
        self._generator = torch.Generator()  # of the keys of requests without a seed
        self._generator.manual_seed(self._generator.seed() if seed is None else seed)

    def make(
        self, request_id: str, prompt: Checked, kv_lookahead: int, now_s: float
    ) -> Iterator[Completion]:
        params = prompt.params
        result = RequestOutput(request_id, prompt.text, prompt.tokens, [])
        eos = () if params.ignore_eos else self._eos_tokens
        end_tokens = {*eos, *(params.stop_token_ids or ())}
        seeded = params.seed is not None
        for index, key in enumerate(self._keys(params)):
            sampler = Sampler(params, len(prompt.tokens), end_tokens, key, seeded, prompt.grammar)
            table = BlockTable(self._pool, prompt.cache_salt, kv_lookahead)
            request = Request(list(prompt.tokens), prompt.max_len, sampler, table)
            request.request_id = request_id
            if index == 0 and params.prompt_logprobs is not None:
                result.prompt_logprobs, request.scored = [None], 1
            wanted: list[Logprobs] | None = None if params.logprobs is None else []
            result.outputs.append(CompletionOutput(index, logprobs=wanted))
            yield Completion(request, result, index, self._tokenizer, now_s)

    def _keys(self, params: SamplingParams) -> list[int]:
        if params.seed is not None:
            return [seeded_key(params.seed, index) for index in range(params.n)]
        return torch.randint(2**KEY_BITS - 1, (params.n,), generator=self._generator).tolist()
