"""The thread that steps an engine, and the hand-over of jobs between it and the event loop."""

import asyncio
import contextlib
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from minispec.config import ServerConfig
from minispec.engine.core import Engine
from minispec.engine.text.completion import Completion
from minispec.engine.text.logprobs import Packed
from minispec.engine.text.prompts import Checked, CheckedParams
from minispec.errors import UnavailableError
from minispec.outputs import RequestOutput
from minispec.params import SamplingParams
from minispec.server.http.backend import Job
from minispec.server.metrics import Monitor
from minispec.spec.drafter.service import DraftService

log = logging.getLogger(__name__)

IDLE_S = 0.1
CHORES_S = 0.02  # between two steps, for adding and aborting prompts


class Worker:
    """The HTTP layer's `Backend`. With a `service`, the engine is a drafter's."""

    def __init__(self, engine: Engine, config: ServerConfig, service: DraftService | None = None):
        self.engine = engine
        self.config = config
        self.service = service
        self.model = engine.config.model
        self.tokenizer = engine.tokenizer
        pool_tokens = engine.pool.num_blocks * engine.pool.block_size
        self.max_model_len = min(engine.max_model_len, pool_tokens)  # clients size prompts by it
        self.vocab_size = engine.vocab_size
        self.sampling_defaults: Mapping[str, Any] = engine.defaults.sampling
        self.monitor = Monitor(engine, lambda: (service or engine.proposer).status())
        self.died = False
        self.ended = threading.Event()
        self._stopping = False
        self._wake = service.link.arrived if service else threading.Event()
        self._calls: deque[Callable[[], None]] = deque()  # for the engine's thread
        self._chores: deque[Iterator[None]] = deque()  # the same, but they pause now and then
        self._jobs: dict[str, Job] = {}  # the engine's thread's, by request id
        self._open: dict[Job, list[RequestOutput]] = {}  # and what is added; the loop sets the keys
        self._numbers = itertools.count()
        self._thread = threading.Thread(target=self._run, name="minispec-engine", daemon=True)
        engine.grammars.prepare_early()  # now, since it holds the GIL for up to a second

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        """End the engine's thread after its present step. Open jobs fail now."""
        self._stopping = True
        self._wake.set()
        self._on_loop(self._fail_open_jobs)

    def call(self, function: Callable[[], None]) -> None:
        """Run `function` on the engine's thread, between two steps."""
        self._calls.append(function)
        self._wake.set()

    def check_params(self, params: SamplingParams) -> CheckedParams:
        return self.engine.checker.check_params(params)

    def check(self, prompt: Mapping[str, Any], params: SamplingParams | CheckedParams) -> Checked:
        return self.engine.checker.check(prompt, params)

    def submit(self, job: Job) -> None:
        self._require_alive()
        self._open[job] = []
        self._chores.append(self._add(job, self._open[job]))
        self._wake.set()

    def release(self, job: Job) -> None:
        if (added := self._open.pop(job, None)) is None:
            return
        if job.finished:
            job.on_dropped()
        else:
            self._chores.append(self._abort(job, added))
            self._wake.set()

    def health(self) -> dict[str, Any]:
        self._require_alive()
        status = self.monitor.status()
        counts = {"drafters": 0} | {k: status[k] for k in ("drafters", "targets") if k in status}
        return {"status": "ok", **counts}

    def metrics(self) -> bytes:
        return self.monitor.exposition(self.config.model_names(self.model)[0])

    def _require_alive(self) -> None:
        if self.died or self._stopping:
            raise self._end_error()

    def _end_error(self) -> UnavailableError:
        return UnavailableError(
            "the engine has died" if self.died else "the server is shutting down"
        )

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._turn()
            self._run_calls()  # a drafter's goodbye may be among them
        except BaseException:
            log.exception("the engine has died")
            self.died = True
            self._on_loop(self._fail_open_jobs)
        self.ended.set()

    def _on_loop(self, function: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop may close during the last step
            self._loop.call_soon_threadsafe(function, *arguments)

    def _run_calls(self) -> None:
        for _ in range(len(self._calls)):
            self._calls.popleft()()

    def _turn(self) -> None:
        self._run_calls()
        if self._chores:
            self._do_chores()
        if self.service:
            self._report(self.service.step())
        else:
            self.engine.step_overlapped(self._report)
        self.monitor.log_now_and_then(self.config.log_interval_s)
        busy = self.service.busy if self.service else self.engine.has_unfinished_requests()
        if not busy and not self._calls and not self._chores:
            self.engine.runner.check_ranks()
            self._wake.wait(IDLE_S)
            self._wake.clear()

    def _report(self, results: Iterable[RequestOutput]) -> None:
        changed = set()
        for result in results:
            if job := self._jobs.get(result.request_id):  # else it was aborted since
                if finished := result.finished:
                    del self._jobs[result.request_id]
                if job.results and (finished or job.streaming):
                    changed.add(job)
        if changed:
            self._on_loop(_notify, changed)

    def _do_chores(self) -> None:
        """Jobs take turns, so that one with a single prompt waits for none with thousands."""
        deadline_s = time.thread_time() + CHORES_S
        while self._chores:
            chore = self._chores.popleft()
            with contextlib.suppress(StopIteration):
                next(chore)
                self._chores.append(chore)
            if time.thread_time() > deadline_s:
                return

    def _add(self, job: Job, added: list[RequestOutput]) -> Iterator[None]:
        for prompt in job.prompts:
            choices: list[Completion] = []
            for choice in self.engine.make_choices(f"http-{next(self._numbers)}", prompt):
                if added or choices:
                    yield
                if job not in self._open:
                    return
                choices.append(choice)
            result = self.engine.add_choices(choices)
            self._pack_logprobs(result, prompt.params)
            self._jobs[result.request_id] = job
            added.append(result)
        job.results = added
        if len(added) > 1:  # the first may have grown, or ended, in the steps since
            self._on_loop(_notify, [job])

    def _pack_logprobs(self, result: Any, params: SamplingParams) -> None:
        if params.prompt_logprobs is not None:
            result.prompt_logprobs = Packed(params.prompt_logprobs, self.tokenizer, unscored=1)
        if params.logprobs is not None:
            for output in result.outputs:
                output.logprobs = Packed(params.logprobs, self.tokenizer)

    def _abort(self, job: Job, added: list[RequestOutput]) -> Iterator[None]:
        for result in reversed(added):  # or the waiting ones would start as the running ones end
            self._jobs.pop(result.request_id, None)
            self.engine.abort(result.request_id)
            yield
        job.on_dropped()

    def _fail_open_jobs(self) -> None:
        for job in self._open:
            if not job.finished:
                job.error = self._end_error()
        _notify(self._open)


def _notify(jobs: Iterable[Job]) -> None:
    for job in jobs:
        job.changed.set()
