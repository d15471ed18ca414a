"""The one thread that steps an engine, for `LLM` and for both servers.

The requests of all callers share batches, and Ctrl-C hits a caller that waits, never a step. As
it may hit anywhere, callers share no lock with this thread: only a `SimpleQueue`, whose methods
are atomic.
"""

import contextlib
import functools
import itertools
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from queue import SimpleQueue

from minispec.api.errors import MinispecError
from minispec.api.outputs import RequestOutput
from minispec.engine.completion import Completion
from minispec.engine.core import Engine
from minispec.engine.job import Job

log = logging.getLogger(__name__)

CLOSED = "this LLM is closed"


class Stepper:
    """Leaves the engine alone while it has no job, so that it may be driven by hand then."""

    admission_s = math.inf  # the longest that adding and aborting prompts may hold up a step

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._numbers = itertools.count()
        self._jobs: dict[Job, list[RequestOutput]] = {}  # with what the engine has of each so far
        self._held: deque[Job] = deque()  # one that must be alone, and all that came after it
        self._job_of: dict[str, Job] = {}  # by the ids of unfinished requests
        self._tasks: deque[tuple[Job, Iterator[None]]] = deque()  # each adds or aborts in pieces
        self._done: list[Job] = []  # to end once the step is over
        self._closing = False
        self._close_error: BaseException | None = None
        self._owner_pid = os.getpid()

    def start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="minispec-engine", daemon=True)
        self._thread.start()
        self._thread_pid = os.getpid()

    def call(self, function: Callable[[], None]) -> None:
        """Run `function` on the engine's thread, between two steps."""
        self._inbox.put(function)

    def submit(self, job: Job) -> None:
        """Whatever this raises, `withdraw` the job."""
        if os.getpid() != self._thread_pid:  # a fork copies no other thread
            if self._jobs:
                raise MinispecError("this process was forked while its LLM was at work")
            self._inbox = SimpleQueue()
            self.start()
        if threading.current_thread() is self._thread:
            raise MinispecError("a proposer or a policy cannot call the LLM that it serves")
        self.call(functools.partial(self._take, job))
        if self._closing:  # checked last: the inbox may have been emptied for the last time
            raise MinispecError(CLOSED)

    def withdraw(self, job: Job) -> None:
        """Have what is unfinished of a job aborted, after the present step."""
        job.withdrawn = True
        if not job.ended:
            self.call(functools.partial(self._end, job))

    def will_end(self, job: Job) -> bool:
        """Whether a withdrawn job's end is still to come, and this thread can wait for it."""
        return self._is_beside() and not job.ended and not self._closing

    def close(self) -> None:
        """Fail the open jobs, and close the engine."""
        self._closing = True
        self.call(lambda: None)
        if self._is_beside():
            self._thread.join()
            if self._close_error:
                raise self._close_error

    def _is_beside(self) -> bool:
        """The garbage collector may close a forgotten stream on any thread, even the engine's."""
        return os.getpid() == self._thread_pid and threading.current_thread() is not self._thread

    def _run(self) -> None:
        self._loop()
        while self._held:
            self._jobs[self._held.popleft()] = []
        self._fail_all(MinispecError(CLOSED))
        self._do_tasks()
        try:
            if os.getpid() == self._owner_pid:  # a fork leaves the drafter and the ranks to it
                self.engine.close()
        except BaseException as error:
            self._close_error = error

    def _loop(self) -> None:
        # No variable here holds a job: through its error, that would keep an unused LLM alive.
        while not self._closing:
            self._read_inbox()
            self._do_tasks()
            if not self._closing:  # or its wake-up call may have been read already
                self._turn()
        self._read_inbox()

    def _turn(self) -> None:
        """Step once, or wait for something to do."""
        if not self._jobs:
            self._inbox.get()()
            return
        try:
            next(iter(self._jobs)).run(lambda: self.engine.step_overlapped(self._report))
        except BaseException as error:  # a proposer's, say. A step that breaks off spoils them all.
            self._fail_all(error)

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _do_tasks(self) -> None:
        """Jobs take turns, so that one with a single prompt waits for none with thousands."""
        deadline_s = time.thread_time() + self.admission_s
        while self._done or self._tasks:
            if self._done:
                self._end(self._done.pop())
                continue
            job, task = self._tasks.popleft()
            job.run(functools.partial(self._resume, job, task))
            if time.thread_time() > deadline_s:
                return

    def _resume(self, job: Job, task: Iterator[None]) -> None:
        with contextlib.suppress(StopIteration):
            next(task)
            self._tasks.append((job, task))

    def _take(self, job: Job) -> None:
        self._held.append(job)
        self._admit()

    def _admit(self) -> None:
        while self._held and not (self._held[0].alone and (self._jobs or self._tasks)):
            job = self._held.popleft()
            self._jobs[job] = []
            self._tasks.append((job, self._add(job, self._jobs[job])))
            if job.alone:
                with _blaming(job):
                    job.run(job.alone)

    def _add(self, job: Job, added: list[RequestOutput]) -> Iterator[None]:
        with _blaming(job):
            for prompt in job.prompts:
                choices: list[Completion] = []
                for choice in self.engine.make_choices(f"{job.name}-{next(self._numbers)}", prompt):
                    if added or choices:
                        yield
                    if job.dropped:
                        return
                    choice.arrived_s = job.arrived_s or choice.arrived_s
                    choices.append(choice)
                added.append(result := self.engine.add_choices(choices))
                self._job_of[result.request_id] = job
                job.added(result, prompt)
            job.results = added
        if len(added) != 1 or job.error:  # the first of several may have grown, or ended, meanwhile
            self._tell([job])

    def _report(self, results: Iterable[RequestOutput]) -> None:
        grown: dict[Job, None] = {}  # an ordered set
        for result in results:
            job = self._job_of.get(result.request_id)
            if job is None:  # it was aborted since, or added by hand
                continue
            if job.results:
                grown[job] = None
            if result.finished:
                del self._job_of[result.request_id]
                job.unfinished -= 1
        self._tell(grown)

    def _tell(self, grown: Collection[Job]) -> None:
        for job in grown:
            if job.error is None:
                with _blaming(job):
                    job.grew()
            if job.error is not None or not job.unfinished:
                self._done.append(job)

    def _fail_all(self, error: BaseException) -> None:
        for job in self._jobs:
            job.error = error
        self._done += self._jobs

    def _end(self, job: Job) -> None:
        if not job.dropped:
            job.dropped = True
            if job in self._held:
                self._held.remove(job)
            self._tasks.append((job, self._abort(job, self._jobs.pop(job, []))))

    def _abort(self, job: Job, added: list[RequestOutput]) -> Iterator[None]:
        """The engine is in order before the caller learns of the end."""
        for result in reversed(added):  # or the waiting ones would start as the running ones end
            if self._job_of.pop(result.request_id, None):
                with _blaming(job):
                    self.engine.abort(result.request_id)
                yield
        with _blaming(job):
            job.ending(last=not self._jobs)
        job.ended = True
        job.wake()
        if self._held:
            self.call(self._admit)


@contextlib.contextmanager
def _blaming(job: Job) -> Iterator[None]:
    """A job's caller is given the first error that concerns it, and the thread goes on."""
    try:
        yield
    except BaseException as error:
        if job.error is None:
            job.error = error
            if job.withdrawn:
                log.exception("an error came after its caller had left")
