"""Starts, pins and stops the servers that a benchmark measures."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from minispec.api.errors import MinispecError
from minispec.bench.report import writing
from minispec.cli.command import KEY_VARIABLES

START_S = 3600  # the first start may download a model
CAUSE = "cause: "  # starts a line of the log that says why an engine died


def usable_cores() -> list[int]:
    """Empty where processes cannot be pinned."""
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Server:
    """A child process that serves HTTP on loopback, at the port given to it with `--port`."""

    def __init__(self, command: Sequence[str], log: Path, cores: Sequence[int] = ()) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = log
        self.http = httpx.Client(base_url=self.url, timeout=START_S, trust_env=False)
        keyless = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
        with writing(log):
            file = log.open("wb")
        with file:
            self.process = subprocess.Popen(
                [*command, "--port", str(port)],
                stdin=subprocess.DEVNULL,
                env=keyless,
                stdout=file,
                stderr=file,
            )
        self.pin(cores)

    def pin(self, cores: Sequence[int]) -> None:
        if cores:
            for thread in psutil.Process(self.process.pid).threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cores)

    def wait_until_healthy(self, **expected: int) -> None:
        """`expected` are fields of `/health`, such as the number of drafters."""
        deadline = time.monotonic() + (60 if expected else START_S)
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                health = self.http.get("/health")
                if health.is_success and expected.items() <= health.json().items():
                    return
            time.sleep(0.05 if expected else 0.5)
        last_words = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise MinispecError(f"a server is not ready; {self.log} ends: {last_words}")

    def call(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        response = self.http.post(route, json=body)
        if response.is_error:
            raise MinispecError(response.json()["error"]["message"])
        return dict(response.json())

    def cause_of_death(self) -> str | None:
        for line in self.log.read_text(errors="replace").splitlines():
            if line.startswith(CAUSE):
                return f"{line.removeprefix(CAUSE)}; {self.log} has the traceback"
        return None

    def counters(self, name: str, label: str) -> dict[str, float]:
        """One Prometheus metric, by the value of one of its labels."""
        return {
            sample.labels.get(label, ""): sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == name
        }

    def close(self) -> None:
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
