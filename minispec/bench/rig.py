"""A target and a drafter on pinned cores, and the contenders that can be made of them."""

import contextlib
import hashlib
import json
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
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
    """Something to measure. `prepare` runs before each of its turns."""

    name: str
    endpoint: Endpoint
    devices: dict[str, int] = field(default_factory=dict)  # cores or GPUs, by role
    prepare: Callable[[], object] = lambda: None
    counts: Callable[[], Counter[str]] = Counter  # the servers' running totals
    users: Endpoint | None = None  # where the drafter's own send their requests
    simulated: bool = False  # its passes are a simulated device's, not a model's
    begin: Callable[[dict[str, Any]], object] = lambda labels: None  # the warm-up is over
    preload: Callable[[list[list[int]]], object] = lambda prompts: None  # into the prefix cache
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

    def drafter(self, speculative: SpeculativeConfig) -> tuple[Server, str]:
        """A drafter, and the address at which it looks for its target."""
        if self.config.simulated_gpu and not speculative.gpu_memory_utilization:
            own_card = self.config.gpu_memory_utilization
            speculative = replace(speculative, gpu_memory_utilization=own_card)
        configs = speculative.engine_config(self.config), speculative.drafter_config()
        key = (*to_flags(configs[0]), *to_flags(configs[1]))
        if key not in self._drafters:
            name = f"drafter-{len(self._drafters) + 1}"
            address = dialled = f"ipc://{self._sockets}/{name}"
            if self.latency_s:
                dialled += "-relay"
                self.callback(Relay(dialled[6:], address[6:], self.latency_s).close)
            command = [sys.executable, "-m", "minispec.draft", *key, f"--target={dialled}"]
            self._drafters[key] = self.start(name, command, self.draft_cores), address
        return self._drafters[key]

    def contender(
        self,
        method: str,
        name: str | None = None,
        all_cores: bool = False,
        user_tokens: int | None = None,
        **switch: Any,
    ) -> Contender:
        """`method` is a name of `--methods`. `all_cores` adds the drafter's.

        With `user_tokens`, a drafter has users whose answers are that long, even if this method
        takes no drafts from it.
        """
        target, name = self.target, name or method
        parsed = Method.parse(method).placed(self.config, self.speculative)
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
        if parsed.kind == "remote" or user_tokens:
            drafting = parsed.drafting(self.speculative)
            drafter, address = self.drafter(drafting)
            settings |= {"listen": address} if parsed.kind == "remote" else {}
            beside = drafting.shares_gpu(self.config)
            contender.devices["drafter"] = int(not beside) if self.on_gpu else self.draft_threads
        if user_tokens:
            contender.users = Endpoint(drafter.url, {"max_tokens": user_tokens})

        def prepare() -> None:
            each_rank = threads // self.config.tensor_parallel_size
            target.call("/bench/switch", {"speculative": settings, "threads": each_rank, **switch})
            target.pin(cores)
            if parsed.kind == "remote":
                target.wait_until_healthy(drafters=1)

        def counts() -> Counter[str]:
            found = target.call("/bench/counts", {})
            if user_tokens:
                found["user_tokens"] = drafter.counters("vllm:generation_tokens_total", "")[""]
            modes = target.counters("minispec:rounds_total", "mode")
            found |= {f"mode/{mode}": count for mode, count in modes.items()}
            return Counter(found | target.counters("minispec:events_total", "event"))

        contender.prepare, contender.counts = prepare, counts
        contender.preload = lambda prompts: target.call("/bench/preload", {"prompts": prompts})
        contender.begin = lambda labels: target.call("/bench/begin", {"labels": labels})
        return contender


def _trace_file(name: str) -> str:
    stem = os.fsencode(re.sub(r"[\s/]", "-", name))
    if len(stem) > 200:  # a file's name has at most 255 bytes
        stem = stem[:180] + hashlib.sha256(stem).hexdigest()[:16].encode()
    return f"trace-{os.fsdecode(stem)}.jsonl"
