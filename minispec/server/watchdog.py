"""Notices a step that never ends, as on a GPU that has hung."""

import sys
import threading
import traceback
from collections.abc import Callable

from minispec.engine.runner.roofline import Card, Roofline
from minispec.engine.runner.runner import Runner

TIMEOUT_S = 300.0
TICK_S = 0.25
# Below one core in a dtype that it has no instructions for, with weights that come from a disk.
SLOWEST_CPU = Card(0, bytes_per_s=1e8, flops_per_s=2e9, link_bytes_per_s=1e8)


def default_timeout_s(runner: Runner) -> float:
    """A CPU's largest step, a full chunk at the end of the longest context, can take far longer."""
    if runner.asynchronous:
        return TIMEOUT_S
    cpu, tokens = Roofline(runner.arch, SLOWEST_CPU), runner.max_batched_tokens
    longest = min(runner.max_model_len, runner.num_blocks * runner.block_size)
    return max(TIMEOUT_S, cpu.pass_s(tokens) + cpu.prefill_s(longest + tokens, longest))


class Watchdog:
    """A context manager around each step."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._step: list[int] | None = None  # a new list for each, with the id of its thread

    def __enter__(self) -> None:
        self._step = [threading.get_ident()]

    def __exit__(self, *_: object) -> None:
        self._step = None

    def watch(self, ended: threading.Event, on_stuck: Callable[[str], None]) -> None:
        """Until `ended`, or a call with the stuck thread's stack.

        It counts ticks, so the time that the whole process was frozen does not count.
        """
        seen, ticks = None, 0
        while not ended.wait(TICK_S):
            step = self._step
            seen, ticks = step, ticks + 1 if step and step is seen else 0
            if step and ticks * TICK_S >= self.timeout_s:
                on_stuck("".join(traceback.format_stack(sys._current_frames().get(step[0]))))
                return
