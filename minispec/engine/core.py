"""The main loop: propose, schedule, launch, verify, commit."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from minispec.api.drafts import MAX_TREE_NODES, BadProposalError, check_proposal
from minispec.api.errors import MinispecError, RequestError
from minispec.api.outputs import RequestOutput
from minispec.api.params import SamplingParams
from minispec.config import EngineConfig
from minispec.engine import flight
from minispec.engine.acceptance import AcceptanceRule, RuledVerification
from minispec.engine.batch import Move
from minispec.engine.choices import ChoiceMaker
from minispec.engine.completion import Completion
from minispec.engine.device import collector
from minispec.engine.flight import Flight
from minispec.engine.model import update
from minispec.engine.model.architecture import read_architecture, read_generation_defaults
from minispec.engine.model.files import ModelFiles
from minispec.engine.proposer import Proposer, Step
from minispec.engine.request import Outcome, Request
from minispec.engine.runner import simulated
from minispec.engine.runner.tails import Tails
from minispec.engine.runner.timing import PassCosts, time_passes
from minispec.engine.sampling import noise, picks, rows
from minispec.engine.scheduler import SCORING_TOKENS, Scheduler
from minispec.engine.states import States
from minispec.engine.stats import Stats
from minispec.engine.text.grammar import GrammarCompiler
from minispec.engine.text.prompts import Checked, Prompt, PromptChecker
from minispec.engine.text.tokenizer import Tokenizer
from minispec.engine.verify import Verdict, Verification
from minispec.engine.work import Work, batch_of
from minispec.kvcache.blocks import BlockPool

log = logging.getLogger(__name__)

Committed = tuple[Completion, Outcome, int, float]  # and how many tokens, and when


class Engine:
    """One model, its KV pool and its requests. Drive it from one thread."""

    def __init__(
        self,
        config: EngineConfig,
        clock: Callable[[], float] = time.monotonic,
        proposers: Sequence[Proposer] = (),
    ) -> None:
        """The pool leaves room for the memory of `proposers`, which are to be given to `use`."""
        files = ModelFiles.of(config)
        self.config = config
        self.clock = clock
        read_architecture(files)  # the first thing to report is a model that we cannot run
        self.tokenizer = Tokenizer.of(config, files)
        self.defaults = read_generation_defaults(files, self.tokenizer.eos_token_id)
        self.runner = runner = simulated.runner_class(config)(config, files, proposers=proposers)
        self.vocab_size = runner.arch.vocab_size
        self.max_model_len = runner.max_model_len
        if config.clip_model_len:
            self.max_model_len = min(self.max_model_len, runner.num_blocks * runner.block_size)
        self.pool = BlockPool(
            runner.num_blocks,
            runner.block_size,
            config.enable_prefix_caching,
            runs=not runner.asynchronous,
        )
        self.scheduler = Scheduler(
            self.pool, config.max_num_seqs, runner.max_batched_tokens, runner.max_picks
        )
        self.grammars = GrammarCompiler(
            self.tokenizer, self.vocab_size, self.defaults.eos_token_ids
        )
        self.checker = PromptChecker(
            self.tokenizer,
            self.vocab_size,
            self.max_model_len,
            runner.num_blocks,
            runner.block_size,
            self.grammars,
        )
        end_tokens = [token for token in self.defaults.eos_token_ids if token < self.vocab_size]
        self._choices = ChoiceMaker(self.pool, self.tokenizer, end_tokens, config.seed)
        self.proposer = Proposer()
        self.acceptance_rule: AcceptanceRule | None = None  # with one, the output is its author's
        self.stats = Stats()
        self._completions: dict[Request, Completion] = {}
        self._requests: dict[str, list[Request]] = {}  # the unfinished choices, by request id
        self._flying: Flight | None = None
        self._moves: list[Move] = []  # for the next pass, which may be the first to read them
        self._ended: list[Request] = []  # of which the proposer has not been told
        self._unwritten: list[Committed] = []
        self._urgent: list[Committed] = []  # unwritten too: first tokens, and last ones
        self.tails = Tails(self.vocab_size, runner.device, runner.recorder)
        for tail in () if config.drafts_only else picks.USUAL:
            self.tails.record(tail, rows.EXAMPLE)
        if runner.device.type == "cuda" and not config.drafts_only:
            noise.fused_race(runner.device)
        rules_process = runner.asynchronous and not config.drafts_only
        self._restore_collector = collector.calm() if rules_process else lambda: None

    @functools.cached_property
    def pass_costs(self) -> PassCosts:
        """Timed when first asked for, which takes seconds."""
        return time_passes(self.runner, self.pool, self.clock)

    def use(self, proposer: Proposer) -> None:
        """Take drafts from `proposer`, in place of the present one."""
        if self._flying:
            self._advance(None, meanwhile=lambda: None)
            for completion, *_ in self._urgent:  # no step may be coming to do it
                completion.write()
        self._ended += self._completions
        self._release_ended()
        self.proposer.close()
        self.proposer = Proposer()  # in case the new one is refused
        proposer.attach(self)
        self.runner.watch(proposer)
        self.proposer = proposer

    def close(self) -> None:
        """End the proposer and the other ranks."""
        self.runner.recorder = None  # no graphs are wanted any more, with or without taps
        try:
            self.use(Proposer())
        finally:
            self.grammars.close()
            self.runner.close()
            self._restore_collector()

    def add_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None = None
    ) -> RequestOutput:
        """Queue a request, or raise RequestError. The result fills in as the engine steps."""
        params = params or SamplingParams(**self.defaults.sampling)
        return self.add_checked(request_id, self.checker.check(prompt, params))

    def add_checked(self, request_id: str, prompt: Checked) -> RequestOutput:
        return self.add_choices(list(self.make_choices(request_id, prompt)))

    def make_choices(self, request_id: str, prompt: Checked) -> Iterator[Completion]:
        """One at a time, since each copies the prompt. The engine may step in between."""
        return self._choices.make(request_id, prompt, self.proposer.kv_lookahead, self.clock())

    def add_choices(self, choices: Sequence[Completion]) -> RequestOutput:
        """Queue all that `make_choices` made of one prompt."""
        result = choices[0].result
        if result.request_id in self._requests:
            raise RequestError(f"request id {result.request_id!r} is already in use")
        self._requests[result.request_id] = [choice.request for choice in choices]
        for choice in choices:
            self._completions[choice.request] = choice
            self.scheduler.add(choice.request)
        return result

    def abort(self, request_id: str) -> None:
        """End a request now and free its blocks. An id that is not running is ignored."""
        for request in list(self._requests.get(request_id, ())):
            completion = self._completions[request]
            completion.finish_reason = "abort"
            self._finish(completion)
            completion.write()
        if not self._requests:
            self._write()  # no pass is coming to do it
        self._release_ended()
        if not self._requests:
            self.proposer.idle()

    def update_weights(self, source: update.Source) -> None:
        update.refuse_unless_float(self.config, self.runner.arch)
        self._require_idle()
        checked = update.Update(self.runner.model, source)
        self.pool.forget_cached()
        self.runner.update_weights(checked)

    def reset_prefix_cache(self) -> None:
        self._require_idle()
        self.pool.forget_cached()

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def step(self, max_prefill_tokens: int | None = None) -> list[RequestOutput]:
        """Run one pass, and return the results that grew."""
        self._advance(max_prefill_tokens, meanwhile=lambda: None)
        return self._write()

    def step_overlapped(self, report: Callable[[list[RequestOutput]], None]) -> None:
        """Like `step`, but a GPU's next pass is launched before most results are reported.

        Without drafts it is launched even before they are read. Otherwise only a first token
        and the end of an output are not put off.
        """
        self._advance(None, meanwhile=lambda: report(self._write()), ahead=True)
        report(self._write(only_urgent=self.runner.asynchronous and not self._flying))

    def compute(
        self, work: Sequence[Work], num_logits: Sequence[int], fed: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Launch the forward pass, with logits for the last `num_logits` tokens of each item."""
        batch = batch_of(work, num_logits)
        batch.moves, self._moves = self._moves, []
        if fed is not None:
            batch.num_fed, batch.fed = len(fed), fed
        logits = self.runner.forward(batch)
        for item in work:
            request = item.request
            request.table.computed = item.end
            request.table.publish(request.tokens, request.settled)
        if logits.shape[1] < self.vocab_size:
            return simulated.widen_if_needed(logits, work, self.vocab_size)
        return logits

    def _require_idle(self) -> None:
        if self._requests:
            raise MinispecError("finish or abort the requests that were added to the engine first")

    def _advance(
        self, max_prefill_tokens: int | None, meanwhile: Callable[[], None], ahead: bool = False
    ) -> None:
        flying, self._flying = self._flying, None
        if flying := flying or self._launch_next(max_prefill_tokens):
            try:
                self._flying = self._launch_behind(flying) if ahead else None
                step = self._land(flying, meanwhile)
            except BaseException:
                self._flying = None  # it builds on tokens that are lost
                for item in flying.work:
                    item.request.table.rollback(len(item.request.tokens) - 1)
                raise
            self._release_ended()
            self.proposer.observe(step)
        if not self._requests:
            self.proposer.idle()

    def _launch_next(self, max_prefill_tokens: int | None) -> Flight | None:
        self._propose()
        if self.proposer.wants_logits:  # a row of them for each token of a prompt
            max_prefill_tokens = min(max_prefill_tokens or SCORING_TOKENS, SCORING_TOKENS)
        work = self.scheduler.schedule(max_prefill_tokens, self.proposer.sitting_out())
        self.proposer.begin([w.request for w in work if w.request.sampler.params.speculative])
        return self._launch(work) if work else None

    def _launch_behind(self, flying: Flight) -> Flight | None:
        """A request that turns out to have ended wastes one row."""
        if self.acceptance_rule is not None or not self.runner.asynchronous:
            return None
        row_of = flight.pick_rows(flying.work, self.scheduler.running, flying.void)
        if not (row_of and self.proposer.abstain()):
            return None
        with flight.placeholders(row_of):
            if not (work := self.scheduler.schedule()):
                return None
            return self._launch(work, flight.feed(work, row_of, flying.verification.picks))

    def _propose(self) -> None:
        for request in self.scheduler.running:
            request.proposal, request.parents = [], []
        offered = [r for r in self.scheduler.running if r.sampler.params.speculative and r.decoding]
        self.proposer.propose(offered)
        for request in () if self.proposer.checked else self.scheduler.running:
            if len(request.proposal):
                self._check_proposal(request)

    def _check_proposal(self, request: Request) -> None:
        try:
            if not request.decoding:
                raise BadProposalError("its request is still reading the prompt")
            drafts, request.parents = check_proposal(request.proposal, self.vocab_size)
        except BadProposalError as error:
            if not self.stats.dropped_proposals:
                log.warning("a proposal is dropped, and later ones will be silently: %s", error)
            self.stats.dropped_proposals += 1
            request.proposal = []
            return
        limit = request.room
        if request.parents and limit:  # a tree takes more slots than its deepest path
            limit = min(MAX_TREE_NODES, self.max_model_len - len(request.tokens))
        request.proposal = drafts[:limit]

    def _launch(self, work: list[Work], fed: torch.Tensor | None = None) -> Flight:
        started_s = self.clock()
        logits = self.compute(work, [item.num_logits for item in work], fed)
        self.proposer.launched()
        for completion in [self._completions[item.request] for item in work if not item.decodes]:
            completion.launched_s = min(completion.launched_s, started_s)
        download, rule = self.runner.download, self.acceptance_rule
        processed = self.config.logprobs_mode == "processed_logprobs"
        if rule is None:
            verification = Verification(logits, work, download, self.tails, processed)
        else:
            verification = RuledVerification(logits, work, download, rule, processed)
        states = None
        if self.runner.seen:
            states = States(self.runner.seen, [w.request for w in work], self.pool.block_size)
        return Flight(work, verification, started_s, states)

    def _land(self, flying: Flight, meanwhile: Callable[[], None]) -> Step:
        """Wait for a step's tokens, and commit them."""
        verification, states, started_s = flying.verification, flying.states, flying.started_s
        num_tokens = sum([len(item.tokens) for item in flying.work])
        prompt_tokens = sum([len(item.tokens) for item in flying.work if not item.decodes])
        meanwhile()
        self.proposer.meanwhile(verification.ready)
        verdicts, prompt_scores = verification.wait()
        for request, summary in prompt_scores:
            if request not in flying.void:
                self._completions[request].add_prompt_scores(summary)
        for request in verification.redrawn:
            if self._flying and request not in flying.void:
                self._flying.void.add(request)
                request.table.rollback(len(request.tokens))
        now_s = self.clock()
        if self._flying:  # the device starts on it only now
            self._flying.started_s = now_s
        outcomes = [self._commit(v, now_s) for v in verdicts if v.request not in flying.void]
        for request in verification.undecided:
            request.proposal = []
            request.table.rollback(len(request.tokens) - 1)
        if states:
            states.settle(outcomes)
        outcomes = [outcome for outcome in outcomes if outcome.request.sampler.params.speculative]
        duration_s = self.clock() - started_s
        prefill = prompt_tokens > 0
        return Step(outcomes, num_tokens, started_s, duration_s, prefill, prompt_tokens, states)

    def _commit(self, verdict: Verdict, now_s: float) -> Outcome:
        request, path = verdict.request, verdict.path
        completion, before = self._completions[request], len(request.tokens)
        completion.take(verdict)
        count = len(request.tokens) - before
        outcome = Outcome.of(request, path[:count])
        if request.parents and request.proposal:
            self._move_into_line(request, before, path[: max(0, count - 1)])
        urgent = completion.finish_reason or completion.last_token_s is None
        (self._urgent if urgent else self._unwritten).append((completion, outcome, count, now_s))
        if request.proposal:
            request.table.rollback(before + count - 1)
            request.proposal = []
        if completion.finish_reason:
            request.table.publish(request.tokens, request.settled)
            self._finish(completion)
        return outcome

    def _move_into_line(self, request: Request, first: int, path: Sequence[int]) -> None:
        """Have the next pass move the KV of a tree's accepted drafts to their positions."""
        table = request.table
        moves = [
            Move(table.slot(first + node), table.slot(first + depth))
            for depth, node in enumerate(path)
            if node != depth
        ]
        if moves and self._completions[request].finish_reason:
            table.rollback(first)  # its blocks are offered to the prefix cache before any pass
        else:
            self._moves += moves

    def _finish(self, completion: Completion) -> None:
        request, request_id = completion.request, completion.result.request_id
        del self._completions[request]
        if self._flying:
            self._flying.void.add(request)
            self._flying = self._flying if self._completions else None  # nobody will read it
        self.scheduler.remove(request)
        self._ended.append(request)
        self._requests[request_id].remove(request)
        if not self._requests[request_id]:
            del self._requests[request_id]
        self.stats.finish(completion, self.clock())

    def _release_ended(self) -> None:
        """Tell the proposer, now that the engine is in order whatever it may raise."""
        if self._ended:
            with contextlib.ExitStack() as releases:  # all are made, even if one raises
                while self._ended:
                    releases.callback(self.proposer.release, self._ended.pop())

    def _write(self, only_urgent: bool = False) -> list[RequestOutput]:
        """Give the committed tokens their text and their figures. Returns the results that grew."""
        unwritten, self._urgent = self._urgent, []
        if not only_urgent:
            unwritten, self._unwritten = self._unwritten + unwritten, []
        for completion, outcome, count, committed_s in unwritten:
            self.stats.record(completion, outcome, count, committed_s)
            completion.write()
        return list({id(each.result): each.result for each, *_ in unwritten}.values())
