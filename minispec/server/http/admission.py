"""Turns a request into a job, and claims what each step costs before taking it. In a thread."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from minispec.api.errors import RequestError
from minispec.api.grammar_effort import UNLIMITED, Effort, Terms
from minispec.api.params import SamplingParams
from minispec.server.http import costs, limits
from minispec.server.http.backend import Backend, CheckedPrompt, HttpJob
from minispec.server.http.body import Json
from minispec.server.http.budget import Claim
from minispec.server.http.failures import naming_fields
from minispec.server.http.responses import AnswerWriter

TOKENS_AHEAD = 256  # of each sequence; a GPU makes fewer between two calls of `claim_output`


class Client(NamedTuple):
    tenant: str  # stands for its API key; empty unless the server has several
    address: str


@dataclass(frozen=True)
class GenerationRequest:
    """What a route asks of the engine. `Backend.check` has yet to tokenize its prompts."""

    prompts: Sequence[Json]
    params: SamplingParams
    writer: AnswerWriter
    stream: bool
    prompt_field: str  # of the body, from which the prompts come
    form_field: str  # and `params.structured_outputs`

    def naming_fields(self) -> AbstractContextManager[None]:
        """For the backend's checks."""
        return naming_fields(self.prompt_field, self.form_field)


@dataclass(frozen=True)
class Admitted:
    job: HttpJob
    writer: AnswerWriter
    claim: Claim
    fixed_bytes: int
    params: SamplingParams
    max_new_tokens: int

    def claim_output(self, under_way: bool = True) -> None:
        """Few answers reach `max_tokens`, so their memory is claimed a little ahead of them."""
        job = self.job
        made = sum(len(output.token_ids) for result in job.results for output in result.outputs)
        tokens = min(self.max_new_tokens, made + TOKENS_AHEAD * job.num_sequences)
        self.claim.resize(self.fixed_bytes + costs.output(tokens, self.params), under_way)


def check_params(request: GenerationRequest, backend: Backend, terms: Terms = UNLIMITED) -> Any:
    """Once for all prompts."""
    with request.naming_fields():
        return backend.check_params(request.params, terms)


def check_grammar(
    request: GenerationRequest, tenant: str, effort: Effort, backend: Backend, claim: Claim
) -> Any:
    """`check_params` for a request with a grammar. Raises MoreEffortError."""
    held, started_s = claim.bytes, time.thread_time()
    salt = _salt_within(tenant, request.prompts[0].get("cache_salt") or "")
    share = claim.room // (len(Effort) + 1)  # in a small budget too, each pool has room
    claim.resize(held + min(costs.compiling(effort), share))
    try:
        shared = check_params(request, backend, Terms(salt, effort))
    finally:
        claim.resize(held)
    claim.resize(held + costs.grammar(time.thread_time() - started_s), under_way=True)
    return shared


def admit(
    request: GenerationRequest, shared: Any, tenant: str, backend: Backend, claim: Claim
) -> Admitted:
    """`shared` is what `check_params` returned."""
    params, held = request.params, claim.bytes
    prompts = []
    for prompt in request.prompts:
        with request.naming_fields():
            text_bytes = limits.check_text(prompt.get("prompt", ""), backend.max_model_len)
        claim.resize(held + costs.TOKENIZING_BYTE * text_bytes)
        with request.naming_fields():
            checked = backend.check(prompt, shared)
        if tenant:  # a lone tenant needs no salt, and so can use drafters that know none
            checked = replace(checked, cache_salt=_salt_within(tenant, checked.cache_salt))
        prompts.append(checked)
        held += costs.prompt(checked.tokens, params)
    new = _count_new_tokens(prompts, params)
    if params.ignore_eos:
        claim.check(held + costs.output(new, params))
    job = HttpJob(prompts, params.n * len(prompts), request.stream)
    admitted = Admitted(job, request.writer, claim, held, params, new)
    admitted.claim_output(under_way=False)
    return admitted


def _salt_within(tenant: str, salt: str) -> str:
    """Whatever salt a client chooses, it stays within its own key's caches."""
    return hashlib.sha256(f"{tenant} {salt}".encode(errors="surrogatepass")).hexdigest()


def _count_new_tokens(prompts: Sequence[CheckedPrompt], params: SamplingParams) -> int:
    """At most. The answer takes time in proportion, so the product of the limits has one too."""
    given = sum(len(prompt.tokens) for prompt in prompts)
    new = params.n * (sum(prompt.max_len for prompt in prompts) - given)
    scored = ((params.n * given, params.prompt_logprobs), (new, params.logprobs))
    logprobs = sum(count * (top + 1) for count, top in scored if top is not None)
    for name, count, limit in (
        ("tokens", params.n * given + new, limits.MAX_TOTAL_TOKENS),
        ("logprobs", logprobs, limits.MAX_TOTAL_LOGPROBS),
    ):
        if count > limit:
            raise RequestError(
                f"this request could reach {count} {name}, and the limit is {limit}; lower "
                "max_tokens, n or the number of prompts"
            )
    return new
