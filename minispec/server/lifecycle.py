"""A server's life: it loads, serves until a signal or its engine's death, and drains.

HTTP has a thread of its own from the start, so `/health` answers through all of that.
"""

import asyncio
import contextlib
import gc
import logging
import resource
import socket
import threading
import time
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from minispec.api.errors import ConfigError, MinispecError
from minispec.config import ServerConfig
from minispec.engine.device import openmp
from minispec.server.http import limits
from minispec.server.http.connections import Connection
from minispec.server.http.gate import Gate, with_cors
from minispec.server.http.traffic import Traffic
from minispec.server.routes.app import create_app, handler_of
from minispec.server.signals import Signals, exit_now
from minispec.server.worker import Worker

log = logging.getLogger(__name__)

GOODBYE_S = 5  # for the last errors to reach their clients, and again for the last step to end
POLL_S = 0.05
BACKLOG = 2048
OPEN_FILES = 2 * limits.MAX_CONNECTIONS


class Port(socket.socket):
    """A listening socket, and the thread that answers at it."""

    def __init__(self, bound: socket.socket, config: ServerConfig) -> None:
        super().__init__(fileno=bound.detach())
        try:
            self.listen(BACKLOG)
        except OSError as error:
            raise ConfigError(f"cannot serve at port {config.port}: {error}") from error
        _allow_open_files()
        self.signals = Signals()
        if threading.current_thread() is threading.main_thread():
            self.signals.watch()
        self.gate = Gate()
        guarded = with_cors(self.gate, config.allowed_origins)
        settings = uvicorn.Config(
            Traffic(guarded, handler_of, config.enable_access_log),
            http=Connection,
            ws="none",
            interface="asgi3",
            backlog=BACKLOG,
            log_config=None,
            log_level="error",  # a client could fill the log with warnings of invalid HTTP
            access_log=False,
            lifespan="off",
            timeout_keep_alive=limits.IDLE_S,
        )
        self._server = _Server(settings)
        self._thread = threading.Thread(
            target=self._server.run, args=[[self]], name="minispec-http", daemon=True
        )
        self._thread.start()

    @property
    def url(self) -> str:
        host, port = self.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run_on_loop(self, function: Callable[[], None]) -> None:
        async def run() -> None:
            function()

        while not self._server.started:
            if not self._thread.is_alive():
                raise MinispecError("HTTP did not start; the traceback above has the cause")
            time.sleep(POLL_S)
        asyncio.run_coroutine_threadsafe(run(), self._server.loop).result()

    def hang_up(self) -> Callable[[], bool]:
        """Close each connection once its answer is sent. Returns a test of whether all are."""
        self._server.should_exit = True
        return lambda: not self._thread.is_alive()


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.loop = asyncio.get_running_loop()
        await super().startup(sockets)


def claim_port(config: ServerConfig) -> Port:
    """Call before the model loads: a port in use is reported at once, and probes get an answer."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            config.host, config.port, type=socket.SOCK_STREAM
        )[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot serve at {config.host}, port {config.port}: {error}") from error
    return Port(bound, config)


def serve(worker: Worker, listener: socket.socket, app: FastAPI | None = None) -> None:
    port = listener if isinstance(listener, Port) else Port(listener, worker.config)
    gc.freeze()  # or a request that makes many objects has the collector walk all of PyTorch's
    openmp.dismiss_team()  # that of loading; the engine's thread gets its own
    port.run_on_loop(worker.start)
    port.signals.can_drain = True
    port.gate.open(app or create_app(worker, worker.config))
    log.info("serving at %s", port.url)
    while not (worker.died or port.signals.first.wait(2 * POLL_S)):
        pass
    _drain(worker, port)
    port.signals.can_drain = False
    if worker.died:
        raise MinispecError("the engine has died; the traceback above has the cause")


def _drain(worker: Worker, port: Port) -> None:
    gate, hurried = port.gate, port.signals.second
    gate.state = "dead" if worker.died else "draining"
    log.info("draining")
    if worker.service:  # its targets' sessions move to other drafters at once
        worker.call(worker.service.close)
    _wait(
        lambda: not gate.open_requests or worker.died or hurried.is_set(),
        worker.config.drain_timeout_s,
    )
    worker.stop()
    _wait(port.hang_up(), GOODBYE_S)
    if hurried.is_set() or worker.stuck:
        exit_now(int(worker.died))
    if not worker.ended.wait(GOODBYE_S):
        log.warning("the engine's last step has not ended; exiting without it")
        exit_now(int(worker.died))


def _wait(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(POLL_S)


def _allow_open_files() -> None:
    """Each connection is a file, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
