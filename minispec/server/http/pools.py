"""Thread pools for the work on requests, so that a large one keeps nobody else waiting.

The engine gives the GIL up at each of a pass's hundreds of operators. A busy Python thread then
keeps it for a whole switch interval each time, which would stretch one pass to seconds.
"""

import asyncio
import ctypes
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

from minispec.api.grammar_effort import Effort
from minispec.server.http.budget import Claim

T = TypeVar("T")
Pool = Literal["small", "large", "huge"] | Effort

THREADS: dict[Pool, int] = {"small": 2, "large": 2, "huge": 1}
THREADS.update(dict.fromkeys(Effort, 1))  # for grammars
SMALL_BODY_BYTES = 2**15
LARGE_BODY_BYTES = 2**20
SWITCH_S = 1e-4  # while slow work runs in a thread; Python's own is 5 ms
SLICE_S = 0.005
SLICE_BYTES = 2**18
LONGEST_REST_S = 0.05
TRIM_BYTES = 2**25
TRIM_AFTER_S = 0.3


class ThreadPools:
    """Belongs to the event loop. Each pool has its own queue, so none waits for another."""

    def __init__(self) -> None:
        self._executors = {
            pool: ThreadPoolExecutor(count, f"minispec-{pool}") for pool, count in THREADS.items()
        }
        self._places = weakref.WeakValueDictionary[tuple[Pool, Hashable], asyncio.Semaphore]()
        self._slow_tasks = 0
        self._usual_switch_s = sys.getswitchinterval()
        self._turn = asyncio.Lock()
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's
        self._trim_is_due = False

    async def run(self, pool: Pool, client: Hashable, claim: Claim, work: Callable[[], T]) -> T:
        """If this is cancelled, waiting work never starts; running work ends at its next claim.

        A client has one place for each thread in a slow pool's queue, so clients take turns.
        """
        if pool == "small":
            return await self._submit(pool, claim, work)
        async with self._places.setdefault((pool, client), asyncio.Semaphore(THREADS[pool])):
            return await self._submit(pool, claim, work)

    async def _submit(self, pool: Pool, claim: Claim, work: Callable[[], T]) -> T:
        claim.hold()
        future = self._executors[pool].submit(_run, work, LONGEST_REST_S * (pool == "huge"))
        future.add_done_callback(lambda _: claim.let_go())
        if pool != "small":
            loop = asyncio.get_running_loop()
            self._count_slow_task(1)
            future.add_done_callback(lambda _: _call_soon(loop, self._count_slow_task, -1))
        return await asyncio.wrap_future(future)

    async def take_turn(self, pieces: Iterator[bytes]) -> tuple[bytes, bool]:
        """The next slice of a long answer. Together, such answers get half of the time at most."""
        async with self._turn:
            started_s = time.thread_time()
            taken = take_slice(pieces)
            await asyncio.sleep(min(time.thread_time() - started_s, LONGEST_REST_S))
        return taken

    def give_back(self, claim: Claim) -> None:
        """Return a large request's memory, which the allocator would keep for its thread."""
        if self._trim and claim.peak_bytes > TRIM_BYTES and not self._trim_is_due:
            self._trim_is_due = True
            asyncio.get_running_loop().call_later(TRIM_AFTER_S, self._start_trim, self._trim)

    def _start_trim(self, trim: Callable[[int], int]) -> None:
        self._trim_is_due = False
        self._executors["large"].submit(trim, 0)

    def _count_slow_task(self, change: int) -> None:
        self._slow_tasks += change
        sys.setswitchinterval(SWITCH_S if self._slow_tasks else self._usual_switch_s)


def pool_for(body_bytes: int) -> Pool:
    if body_bytes <= SMALL_BODY_BYTES:
        return "small"
    return "large" if body_bytes <= LARGE_BODY_BYTES else "huge"


def take_slice(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """A few milliseconds' worth of pieces, and whether there may be more."""
    taken, size, deadline_s = [], 0, time.monotonic() + SLICE_S
    for piece in pieces:
        taken.append(piece)
        size += len(piece)
        # The clock also runs while the engine has the GIL, so two pieces are always taken.
        if size > SLICE_BYTES or (len(taken) > 1 and time.monotonic() > deadline_s):
            return b"".join(taken), True
    return b"".join(taken), False


def _run(work: Callable[[], T], rest_s: float) -> T:
    if rest_s:  # a huge body is parsed in a few long calls, and the engine needs a gap between two
        time.sleep(rest_s)
    try:
        return work()
    except Exception as error:
        # Frames would keep a refused request's data until the next full collection.
        traceback.clear_frames(error.__traceback__)
        if error.__suppress_context__:
            error.__context__ = None
        raise


def _call_soon(loop: asyncio.AbstractEventLoop, function: Callable[[int], None], n: int) -> None:
    if not loop.is_closed():
        loop.call_soon_threadsafe(function, n)
