"""Serves a worker over HTTP until a signal has drained it, or its engine has died."""

import asyncio
import logging
import signal
import socket
import sys
from types import FrameType

import uvicorn
from fastapi import FastAPI

from minispec.config import ServerConfig
from minispec.errors import ConfigError, MinispecError
from minispec.server.http.routes import create_app
from minispec.server.worker import Worker

log = logging.getLogger(__name__)

GOODBYE_S = 5  # for the last step to end, and the last errors to reach their clients


def claim_port(config: ServerConfig) -> socket.socket:
    """Bind before the model loads, so that a port in use is reported at once."""
    signal.signal(
        signal.SIGTERM, lambda *_: sys.exit(0)
    )  # from here on, there is cleaning up to do
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            config.host, config.port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot serve at {config.host}, port {config.port}: {error}") from error
    return listener


def serve(worker: Worker, listener: socket.socket, app: FastAPI | None = None) -> None:
    try:
        listener.listen(2048)
    except OSError as error:
        raise ConfigError(f"cannot serve at port {worker.config.port}: {error}") from error
    _Server(worker, app or create_app(worker, worker.config)).run([listener])
    if worker.died:
        raise MinispecError("the engine has died; the traceback above has the cause")


class _Server(uvicorn.Server):
    def __init__(self, worker: Worker, app: FastAPI) -> None:
        self.worker = worker
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            timeout_keep_alive=75,  # above most clients' own, so that they close first
            timeout_graceful_shutdown=int(worker.config.drain_timeout_s) + GOODBYE_S,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.worker.start()
        await super().startup(sockets)
        assert sockets
        host, port = sockets[0].getsockname()[:2]
        log.info("serving at http://%s:%d", f"[{host}]" if ":" in host else host, port)

    async def on_tick(self, counter: int) -> bool:
        return self.worker.died or await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal drains; a second stops waiting. Either way the exit status is 0."""
        if self.should_exit:
            self.worker.stop()
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        worker = self.worker
        log.info("draining")
        if worker.service:  # its targets' sessions move to other drafters at once
            worker.call(worker.service.close)
        asyncio.get_running_loop().call_later(worker.config.drain_timeout_s, worker.stop)
        await super().shutdown(sockets)
        worker.stop()
        await asyncio.to_thread(worker.ended.wait)
