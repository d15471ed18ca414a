"""The main loop: propose, schedule, run, verify, commit."""

import time
from collections.abc import Callable, Sequence

import torch

from minispec.config import EngineConfig
from minispec.engine import verify
from minispec.engine.batch import Batch
from minispec.engine.device.simulated import SimulatedRunner
from minispec.engine.model.architecture import read_architecture, read_generation_defaults
from minispec.engine.model.files import ModelFiles
from minispec.engine.proposer import Outcome, Proposer, Step
from minispec.engine.request import Request
from minispec.engine.runner import Runner, to_host
from minispec.engine.sampling import Sampler, noise_key
from minispec.engine.scheduler import Scheduler, Work
from minispec.engine.stats import Stats
from minispec.engine.text import logprobs
from minispec.engine.text.completion import Completion
from minispec.engine.text.prompts import Checked, Prompt, PromptChecker
from minispec.engine.text.tokenizer import Tokenizer
from minispec.errors import RequestError
from minispec.kvcache.blocks import BlockPool
from minispec.kvcache.table import BlockTable
from minispec.outputs import CompletionOutput, Logprobs, RequestOutput
from minispec.params import SamplingParams


class Engine:
    """One model, its KV pool and its requests. Drive it from one thread."""

    def __init__(self, config: EngineConfig, clock: Callable[[], float] = time.monotonic) -> None:
        files = ModelFiles(config.model)
        self.config = config
        self.clock = clock
        read_architecture(files)  # the first thing to report is a model that we cannot run
        self.tokenizer = Tokenizer(files)
        self.defaults = read_generation_defaults(files)
        self.runner = runner = (SimulatedRunner if config.simulated_pass_ms else Runner)(
            config, files
        )
        self.vocab_size = runner.arch.vocab_size
        self.max_model_len = runner.max_model_len
        self.pool = BlockPool(
            runner.num_blocks,
            runner.block_size,
            config.enable_prefix_caching,
            runner.device.type == "cpu",
        )
        self.scheduler = Scheduler(self.pool, config.max_num_seqs, runner.max_batched_tokens)
        self.checker = PromptChecker(
            self.tokenizer,
            self.vocab_size,
            self.max_model_len,
            runner.num_blocks,
            runner.block_size,
        )
        self.generator = torch.Generator(runner.device)  # for requests without a seed
        self.generator.seed()
        self.proposer = Proposer()
        self.stats = Stats()
        self._completions: dict[Request, Completion] = {}
        self._requests: dict[str, list[Request]] = {}  # the unfinished choices, by request id

    def use(self, proposer: Proposer) -> None:
        """Take drafts from `proposer`, in place of the present one."""
        for request in self._completions:
            self.proposer.release(request)
        self.proposer.close()
        proposer.attach(self)
        self.proposer = proposer

    def close(self) -> None:
        """End the proposer and the other ranks."""
        self.use(Proposer())
        self.runner.close()

    def add_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None = None
    ) -> RequestOutput:
        """Queue a request, or raise RequestError. The result fills in as the engine steps."""
        params = params or SamplingParams(**self.defaults.sampling)
        return self.add_checked(request_id, self.checker.check(prompt, params))

    def add_checked(self, request_id: str, prompt: Checked) -> RequestOutput:
        if request_id in self._requests:
            raise RequestError(f"request id {request_id!r} is already in use")
        params = prompt.params
        result = RequestOutput(request_id, prompt.text, prompt.tokens, [])
        eos = () if params.ignore_eos else self.defaults.eos_token_ids
        end_tokens = {t for t in (*eos, *(params.stop_token_ids or ())) if t < self.vocab_size}
        self._requests[request_id] = []
        for index in range(params.n):
            key = None if params.seed is None else noise_key(params.seed, index)
            sampler = Sampler(params, len(prompt.tokens), end_tokens, key)
            request = Request(list(prompt.tokens), prompt.max_len, sampler, BlockTable(self.pool))
            if index == 0 and params.prompt_logprobs is not None:
                result.prompt_logprobs, request.scored = [None], 1
            wanted: list[Logprobs] | None = None if params.logprobs is None else []
            result.outputs.append(CompletionOutput(index, logprobs=wanted))
            completion = Completion(request, result, index, self.tokenizer, self.clock())
            self._completions[request] = completion
            self._requests[request_id].append(request)
            self.scheduler.add(request)
        return result

    def abort(self, request_id: str) -> None:
        """End a request now and free its blocks. An id that is not running is ignored."""
        for request in list(self._requests.get(request_id, ())):
            self._finish(request, "abort")
        if not self._requests:
            self.proposer.idle()

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def step(self, max_prefill_tokens: int | None = None) -> list[RequestOutput]:
        """Run one pass, and return the results that grew."""
        running = list(self.scheduler.running)
        for request in running:
            request.proposal, request.held = [], False
        self.proposer.propose([r for r in running if r.decoding and r.sampler.params.speculative])
        for request in running:
            del request.proposal[max(0, request.room) :]
        work = self.scheduler.schedule(max_prefill_tokens)
        self.proposer.begin([w.request for w in work if w.request.sampler.params.speculative])
        started_s = self.clock()
        prefill = any(not item.request.decoding for item in work)
        picked = self._run(work) if work else []
        results = {id(r): r for r in (self._completions[request].result for request, *_ in picked)}
        outcomes = [self._commit(*each) for each in picked]
        if work:
            outcomes = [o for o in outcomes if o.request.sampler.params.speculative]
            num_tokens = sum(item.end - item.start for item in work)
            duration_s = self.clock() - started_s
            self.proposer.observe(Step(outcomes, num_tokens, started_s, duration_s, prefill))
        if not self._requests:
            self.proposer.idle()
        return list(results.values())

    def compute(self, work: Sequence[Work], num_logits: Sequence[int]) -> torch.Tensor:
        """The forward pass, with logits for the last `num_logits` positions of each item."""
        batch = Batch()
        for (request, start, end), count in zip(work, num_logits, strict=True):
            batch.add(request.slice(start, end), start, request.table.blocks, count)
        logits = self.runner.forward(batch)
        for request, _, end in work:
            request.table.computed = end
            request.table.publish(request.tokens)
        return logits

    @torch.inference_mode()
    def _run(self, work: list[Work]) -> list[tuple[Request, list[int], list[Logprobs]]]:
        """For each request that has caught up: a pick at each position, and its logprobs."""
        counts = [w.num_picks if w.request.scored is None else w.end - w.start for w in work]
        logits = self.compute(work, counts)
        sizes = [item.num_picks for item in work if item.num_picks]
        requests = [item.request for item in work if item.num_picks]
        if any(item.request.scored is not None for item in work):
            parts = list(zip(work, logits.split(counts), strict=True))
            for item, rows in parts:
                self._score_prompt(item, rows)
            logits = torch.cat([rows[len(rows) - item.num_picks :] for item, rows in parts])
        if not requests:
            return []
        raw = {  # copied, because picking applies the penalties in place
            index: (rows.clone(), top)
            for index, rows in enumerate(logits.split(sizes))
            if (top := requests[index].sampler.params.logprobs) is not None
        }
        picks = verify.pick_tokens(logits, requests, self.generator)
        own = picks.split(sizes) if raw else ()
        summaries = [
            logprobs.summarise(rows, own[index], top) for index, (rows, top) in raw.items()
        ]
        picks, *summaries = to_host([picks, *summaries])
        found = dict(zip(raw, (logprobs.unpack(s, self.tokenizer) for s in summaries), strict=True))
        tokens = iter(picks.long().tolist())
        return [
            (request, [next(tokens) for _ in range(size)], found.get(index, []))
            for index, (request, size) in enumerate(zip(requests, sizes, strict=True))
        ]

    def _score_prompt(self, item: Work, logits: torch.Tensor) -> None:
        request = item.request
        scores = self._completions[request].result.prompt_logprobs
        if request.scored is None or scores is None:
            return
        if tokens := request.tokens[request.scored : item.end + 1]:
            rows = logits[request.scored - 1 - item.start :][: len(tokens)]
            ids = torch.tensor(tokens, device=rows.device)
            top = request.sampler.params.prompt_logprobs or 0
            scores += logprobs.unpack(logprobs.summarise(rows, ids, top), self.tokenizer)
        request.scored = len(scores) if len(scores) < len(request.tokens) else None

    def _commit(self, request: Request, picks: list[int], scores: list[Logprobs]) -> Outcome:
        completion, before = self._completions[request], len(request.tokens)
        run, drafted = verify.accepted_run(picks, request.drafts), len(request.proposal)
        request.proposal = []
        reason = "length" if before == request.max_len else None  # the prompt was only scored
        for offset, token in enumerate(run):
            reason = reason or completion.add(token, scores[offset] if scores else None)
        request.table.rollback(max(before, len(request.tokens) - 1))
        request.table.publish(request.tokens)
        outcome = Outcome(request, drafted, min(len(run) - 1, len(request.tokens) - before))
        self.stats.record(completion, outcome, len(request.tokens) - before, self.clock())
        if reason:
            self._finish(request, reason)
        return outcome

    def _finish(self, request: Request, reason: str) -> None:
        completion = self._completions.pop(request)
        self.scheduler.remove(request)
        self.proposer.release(request)
        choices = self._requests[completion.result.request_id]
        choices.remove(request)
        if not choices:
            del self._requests[completion.result.request_id]
        self.stats.finished[reason] += 1
        self.stats.end_to_end.observe(self.clock() - completion.arrived_s)
        completion.output.finish_reason = reason
