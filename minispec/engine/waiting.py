"""The jobs of an `LLM`'s callers: how each waits for the engine's thread, and reads its output."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import torch
from tqdm.auto import tqdm

from minispec.api.outputs import OutputPiece, RequestOutput
from minispec.engine.device import openmp
from minispec.engine.job import Job
from minispec.engine.stats import Stats
from minispec.engine.text.prompts import Checked

# Python handles a signal that reached another thread, or a notebook's interrupt on Windows, only
# between waits.
LONGEST_WAIT_S = 0.2


class CallerJob(Job):
    """Runs as if its caller ran it, with what Python and PyTorch keep for each thread."""

    def __init__(self, prompts: Sequence[Checked]) -> None:
        super().__init__(prompts)
        self._context = contextvars.copy_context()  # a notebook finds the cell to print in by it
        self._threads = torch.get_num_threads()
        self._inference = torch.is_inference_mode_enabled()
        self._gradients = torch.is_grad_enabled()
        openmp.dismiss_team()

    def run(self, work: Callable[[], None]) -> None:
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        with torch.inference_mode(self._inference), torch.set_grad_enabled(self._gradients):
            self._context.run(work)

    def ending(self, last: bool) -> None:
        if last:
            openmp.dismiss_team()


class BlockingJob(CallerJob):
    """Its caller sleeps through it. Waking for each token would take the GIL from the step."""

    def __init__(self, prompts: Sequence[Checked]) -> None:
        super().__init__(prompts)
        self._calls: SimpleQueue[None] = SimpleQueue()

    def wake(self) -> None:
        if self._calls.empty():
            self._calls.put(None)

    def wait(self) -> None:
        with contextlib.suppress(Empty):
            self._calls.get(timeout=LONGEST_WAIT_S)


class ProgressJob(BlockingJob):
    """Has the engine's thread draw a bar. Ctrl-C inside tqdm can leave its global lock held."""

    def __init__(self, prompts: Sequence[Checked], stats: Stats) -> None:
        super().__init__(prompts)
        self._stats = stats
        self._started_s, self._tokens_before = time.perf_counter(), stats.generation_tokens
        self._bar: Any = None

    def added(self, result: RequestOutput, prompt: Checked) -> None:
        if self._bar is None:
            self._bar = tqdm(total=len(self.prompts), unit="prompt", miniters=0)

    def grew(self) -> None:
        if self._bar is not None:
            tokens = self._stats.generation_tokens - self._tokens_before
            speed = tokens / (time.perf_counter() - self._started_s)
            self._bar.set_postfix_str(f"{speed:.1f} tokens/s", refresh=False)
            self._bar.update(len(self.prompts) - self.unfinished - self._bar.n)

    def ending(self, last: bool) -> None:
        super().ending(last)
        if self._bar is not None:
            self._bar.close()


class StreamJob(BlockingJob):
    def grew(self) -> None:
        self.wake()


class AsyncStreamJob(CallerJob):
    """A stream in the running event loop."""

    def __init__(self, prompts: Sequence[Checked]) -> None:
        super().__init__(prompts)
        self._loop = asyncio.get_running_loop()
        self._called = asyncio.Event()

    def grew(self) -> None:
        self._loop.call_soon_threadsafe(self._called.set)  # a closed loop raises, and ends the job

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):
            self.grew()

    async def wait(self) -> None:
        await self._called.wait()
        self._called.clear()


class PieceReader:
    """Follows a job of one prompt by index, so that nothing queues up behind a slow reader."""

    def __init__(self) -> None:
        self._read: dict[int, int] = {}  # how many tokens of each choice
        self._finished: set[int] = set()

    def read(self, job: Job) -> Iterator[OutputPiece]:
        for output in job.results[0].outputs if job.results else ():
            reason = output.finish_reason  # first, as it is written last
            start, end = self._read.get(output.index, 0), len(output.token_ids)
            if output.index in self._finished or not (reason or start < end):
                continue
            self._read[output.index] = end
            if reason:
                self._finished.add(output.index)
            yield OutputPiece(
                output.index,
                "".join(output.pieces[start:end]),
                output.token_ids[start:end],
                reason,
                output.stop_reason if reason else None,
                None if output.logprobs is None else output.logprobs[start:end],
            )
