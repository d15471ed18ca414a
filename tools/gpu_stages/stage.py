"""What the stages share: their rows of the table, and timing against the device's own limits."""

import contextlib
import functools
import json
import logging
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from minispec.api.errors import first_line
from minispec.cli.flags import run_command
from minispec.engine.device.hardware import choose_device

CONFIGS = Path(__file__).parents[1] / "configs"


class Stage:
    def __init__(self, device: torch.device, rows_file: Path) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        self._rows_file = rows_file

    def report(self, check: str, result: str, verdict: str = "") -> None:
        row = json.dumps({"check": check, "verdict": verdict, "result": result})
        print(row)
        with self._rows_file.open("a") as file:
            print(row, file=file)

    def require(self, check: str, holds: bool, result: str) -> None:
        self.report(check, result, "ok" if holds else "FAILED")

    def aim(self, check: str, reached: bool, result: str) -> None:
        """A goal for speed, which says nothing on a CPU."""
        self.report(check, result, ("ok" if reached else "MISSED") if self.on_gpu else "")

    @contextlib.contextmanager
    def attempt(self, check: str) -> Iterator[None]:
        """An error becomes a row, and the next check still runs."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.report(check, f"{type(error).__name__}: {first_line(error):.100}", "FAILED")

    def seconds(self, run: Callable[[], object], calls: int = 1) -> float:
        """The median time of a call, once warm, of `calls` that follow each other unawaited."""
        times = []
        for _ in range(6 if self.on_gpu else 1):
            started = self.now()
            for _ in range(calls if self.on_gpu else 1):
                run()
            times.append((self.now() - started) / (calls if self.on_gpu else 1))
        return statistics.median(times[-5:])

    def now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    @functools.cached_property
    def bytes_per_s(self) -> float:
        """Of a large copy, counting what is read and what is written."""
        source = torch.rand(2**28 if self.on_gpu else 2**20, device=self.device)
        copy = functools.partial(torch.empty_like(source).copy_, source)
        return 2 * source.nbytes / self.seconds(copy, 10)

    @functools.cached_property
    def flops_per_s(self) -> float:
        size = 8192 if self.on_gpu else 64
        square = torch.randn(size, size, dtype=torch.bfloat16, device=self.device)
        return 2 * size**3 / self.seconds(lambda: square @ square, 3)


def run_jobs(job: Callable[[Stage, str], None]) -> None:
    """A stage's program. Its arguments are the device, the file for its rows, and its jobs."""

    def main() -> None:
        device, rows_file, *names = sys.argv[1:]
        stage = Stage(choose_device(device), Path(rows_file))
        for name in names:
            logging.getLogger("minispec").info("job %s", name)
            with stage.attempt(name):
                job(stage, name)

    run_command(main)
