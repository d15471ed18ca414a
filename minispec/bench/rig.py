"""A target and a drafter on pinned cores, and the contenders that can be made of them."""

import contextlib
import dataclasses
import json
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minispec.bench.client import Endpoint
from minispec.bench.methods import Method
from minispec.bench.processes import Server, usable_cores
from minispec.bench.relay import Relay
from minispec.cli.flags import to_flags
from minispec.config import EngineConfig, SpeculativeConfig


@dataclass
class Contender:
    """Something to measure. `prepare` runs before each of its turns, and `finish` after."""

    name: str
    endpoint: Endpoint
    devices: dict[str, int] = field(default_factory=dict)  # cores or GPUs, by role
    prepare: Callable[[], object] = lambda: None
    finish: Callable[[], dict[str, Any]] = dict  # returns counts, which add up over turns
    users: tuple[Endpoint, float] | None = None  # the drafter's own, and their requests a second
    simulated: bool = False  # its passes are a simulated device's, not a model's
    begin: Callable[[dict[str, Any]], object] = lambda labels: None  # the warm-up is over
    why_it_died: Callable[[], str | None] = lambda: None


class Rig(contextlib.ExitStack):
    """Servers start when a contender first needs them, and stop with the `with` block."""

    def __init__(
        self,
        config: EngineConfig,
        speculative: SpeculativeConfig,
        folder: Path,
        latency_s: float = 0.0,
        room_for: Sequence[dict[str, Any]] = (),
    ) -> None:
        """`room_for` has the settings of proposers whose memory the target's pool must spare."""
        super().__init__()
        self.config = config
        self.speculative = speculative
        self.folder = folder
        self.latency_s = latency_s
        self.room_for = room_for
        self.threads = (config.threads or 1) * config.tensor_parallel_size
        self.draft_threads = speculative.threads or config.threads or 1
        from minispec.engine.device.hardware import choose_device  # imports torch

        self.simulated = config.simulated
        self.on_gpu = not self.simulated and choose_device(config.device).type == "cuda"
        cores = [] if self.on_gpu else usable_cores()
        enough = len(cores) >= self.threads + self.draft_threads
        self.target_cores = cores[: self.threads] if len(cores) >= self.threads else []
        self.draft_cores = cores[self.threads :][: self.draft_threads] if enough else []
        self._sockets = self.enter_context(tempfile.TemporaryDirectory(prefix="minispec-"))
        self._target: Server | None = None
        self._drafters: dict[tuple[str, ...], tuple[Server, str]] = {}
        self._servers: list[Server] = []

    def start(self, name: str, command: Sequence[str], cores: Sequence[int]) -> Server:
        server = Server(command, self.folder / f"{name}.log", cores)
        self.callback(server.close)
        self._servers.append(server)
        return server

    def wait_until_healthy(self) -> None:
        for server in self._servers:
            server.wait_until_healthy()

    def stop(self, endpoint: Endpoint) -> None:
        """Stop a server early, to free its memory."""
        [server] = [server for server in self._servers if server.url == endpoint.url]
        self._servers.remove(server)
        server.close()

    @property
    def target(self) -> Server:
        if not self._target:
            command = [sys.executable, "-m", "minispec.bench.server", *to_flags(self.config)]
            command.append(f"--room-for={json.dumps(self.room_for)}")
            # `prepare` narrows the cores. OpenMP counts them once, at start-up, and its threads
            # would sleep between operations if they came to outnumber that count.
            self._target = self.start("target", command, self.target_cores + self.draft_cores)
        return self._target

    def drafter(self, *flags: str, model: str | None = None) -> tuple[Server, str]:
        """A drafter with these extra flags, and the address at which it looks for its target."""
        speculative = dataclasses.replace(self.speculative, model=model or self.speculative.model)
        key = (*flags, str(speculative.model))
        if key not in self._drafters:
            name = f"drafter-{len(self._drafters) + 1}"
            address = dialled = f"ipc://{self._sockets}/{name}"
            if self.latency_s:
                dialled += "-relay"
                self.callback(Relay(dialled[6:], address[6:], self.latency_s).close)
            command = [sys.executable, "-m", "minispec.draft"]
            command += to_flags(speculative.engine_config(self.config))
            command += [*to_flags(speculative.drafter_config()), f"--target={dialled}", *flags]
            self._drafters[key] = self.start(name, command, self.draft_cores), address
        return self._drafters[key]

    def contender(
        self,
        method: str,
        name: str | None = None,
        all_cores: bool = False,
        user_rate: float | None = None,
        drafter_flags: Sequence[str] = (),
        num_drafts: int | None = None,
        changes: Mapping[str, Any] | None = None,
        **switch: Any,
    ) -> Contender:
        """`method` is a name of `--methods`. `all_cores` adds the drafter's.

        `changes` are to the target's `speculative_config`.
        """
        target, name, parsed = self.target, name or method, Method.parse(method)
        threads = self.threads + (self.draft_threads if all_cores else 0)
        cores = self.target_cores + (self.draft_cores if all_cores else [])
        contender = Contender(
            name,
            Endpoint(target.url),
            {"target": self.config.tensor_parallel_size if self.on_gpu else threads},
            simulated=self.simulated,
            why_it_died=target.cause_of_death,
        )
        if settings := parsed.settings(self.config, self.speculative):
            settings["trace"] = str(self.folder / _trace_file(name))
            settings["num_speculative_tokens"] = num_drafts or settings["num_speculative_tokens"]
            settings |= changes or {}
        if parsed.kind == "remote":
            drafter, settings["listen"] = self.drafter(*drafter_flags, model=parsed.model)
            beside = self.speculative.shares_gpu(self.config)
            contender.devices["drafter"] = int(not beside) if self.on_gpu else self.draft_threads
            contender.users = (Endpoint(drafter.url), user_rate) if user_rate else None

        def prepare() -> None:
            each_rank = threads // self.config.tensor_parallel_size
            target.call("/bench/switch", {"speculative": settings, "threads": each_rank, **switch})
            target.pin(cores)
            if parsed.kind == "remote":
                target.wait_until_healthy(drafters=1)

        def finish() -> dict[str, Any]:
            modes = target.counters("minispec:rounds_total", "mode")
            counts = {f"mode/{mode}": count for mode, count in modes.items()}
            counts |= target.counters("minispec:events_total", "event")
            return counts | target.call("/bench/positions", {})

        contender.prepare, contender.finish = prepare, finish
        contender.begin = lambda labels: target.call("/bench/begin", {"labels": labels})
        return contender


def _trace_file(name: str) -> str:
    return "trace-{}.jsonl".format(re.sub(r"[ /]", "-", name))
