"""The engine's thread as a server runs it: never blocked, and with an event loop as its caller."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, cast

from minispec.api.errors import UnavailableError
from minispec.api.grammar_effort import Terms
from minispec.api.params import SamplingParams
from minispec.config import ServerConfig
from minispec.engine.core import Engine
from minispec.engine.job import Job
from minispec.engine.stepper import Stepper
from minispec.engine.text.logprobs import Packed
from minispec.engine.text.prompts import Checked, CheckedParams
from minispec.server.http.backend import HttpJob
from minispec.server.metrics import Monitor
from minispec.server.watchdog import Watchdog, default_timeout_s
from minispec.spec.drafter.service import DraftService

log = logging.getLogger(__name__)

IDLE_S = 0.1


class Worker(Stepper):
    """The HTTP layer's `Backend`. With a `service`, the engine is a drafter's."""

    admission_s = 0.02

    def __init__(self, engine: Engine, config: ServerConfig, service: DraftService | None = None):
        super().__init__(engine)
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
        self.stuck = False  # its thread will never end
        self.ended = threading.Event()
        self._watchdog = Watchdog(config.step_timeout_s or default_timeout_s(engine.runner))
        self._wake = service.link.arrived if service else threading.Event()
        self._open: set[HttpJob] = set()  # the event loop's, which fails them without waiting
        engine.grammars.prepare_early()  # now, since it holds the GIL for up to a second

    def start(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        super().start()
        watching = self.ended, self._give_up
        threading.Thread(target=self._watchdog.watch, args=watching, daemon=True).start()

    def stop(self) -> None:
        """End the engine's thread after its present step. Open jobs fail now."""
        self._closing = True
        self._wake.set()
        self._on_loop(self._fail_open_jobs)

    def call(self, function: Callable[[], None]) -> None:
        super().call(function)
        self._wake.set()

    def check_params(self, params: SamplingParams, terms: Terms) -> CheckedParams:
        return self.engine.checker.check_params(params, terms)

    def check(self, prompt: Mapping[str, Any], params: SamplingParams | CheckedParams) -> Checked:
        return self.engine.checker.check(prompt, params)

    def open(self, job: HttpJob) -> None:
        self._require_alive()
        self._open.add(job)
        job.on_added, job.arrived_s = self._pack_logprobs, self.engine.clock()
        self.call(lambda: self._take(job))

    def release(self, job: HttpJob) -> None:
        self._open.discard(job)
        self.withdraw(job)

    def health(self) -> dict[str, Any]:
        self._require_alive()
        status = self.monitor.status()
        counts = {"drafters": 0} | {k: status[k] for k in ("drafters", "targets") if k in status}
        return {"status": "ok", **counts}

    def metrics(self) -> bytes:
        return self.monitor.exposition(self.config.model_names(self.model)[0])

    def _require_alive(self) -> None:
        if self.died or self._closing:
            raise self._end_error()

    def _end_error(self) -> UnavailableError:
        return UnavailableError(
            "the engine has died" if self.died else "the server is shutting down"
        )

    def _run(self) -> None:
        """A step that breaks off ends the server, so that its supervisor starts a sound one."""
        try:
            self._loop()
        except BaseException:
            log.exception("the engine has died")
            self.died = True
            self._on_loop(self._fail_open_jobs)
        self.ended.set()

    def _give_up(self, stack: str) -> None:
        problem = "a step has taken more than %g s (--step-timeout-s), so the server ends. It is at"
        log.error(problem + "\n%s", self._watchdog.timeout_s, stack)
        self.stuck = self.died = True
        self._on_loop(self._fail_open_jobs)

    def _turn(self) -> None:
        with self._watchdog:
            if self.service:
                self._report(self.service.step())
            else:
                self.engine.step_overlapped(self._report)
        self.monitor.log_now_and_then(self.config.log_interval_s)
        busy = self.service.busy if self.service else self.engine.has_unfinished_requests()
        if not (busy or self._tasks or self._done) and self._inbox.empty():
            self.engine.runner.check_ranks()
            self._wake.wait(IDLE_S)
            self._wake.clear()

    def _tell(self, grown: Collection[Job]) -> None:
        """Wakes the event loop once for all of them."""
        super()._tell(grown)
        jobs = cast(Collection[HttpJob], grown)
        if changed := [job for job in jobs if job.streaming or job.error or not job.unfinished]:
            self._on_loop(_notify, changed)

    def _pack_logprobs(self, result: Any, prompt: Checked) -> None:
        params = prompt.params
        if params.prompt_logprobs is not None:
            result.prompt_logprobs = Packed(params.prompt_logprobs, self.tokenizer, unscored=1)
        if params.logprobs is not None:
            for output in result.outputs:
                output.logprobs = Packed(params.logprobs, self.tokenizer)

    def _on_loop(self, function: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop may close during the last step
            self._event_loop.call_soon_threadsafe(function, *arguments)

    def _fail_open_jobs(self) -> None:
        for job in self._open:
            if not job.finished:
                job.error = self._end_error()
        _notify(self._open)


def _notify(jobs: Iterable[HttpJob]) -> None:
    for job in jobs:
        job.changed.set()
