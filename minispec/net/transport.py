"""Moves frames over ZeroMQ: a ROUTER at the target, and a DEALER for each target at the drafter."""

import contextlib
import logging
import socket
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Protocol

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from minispec.errors import ConfigError
from minispec.net.messages import MAX_MESSAGE_BYTES
from minispec.net.security import Keys, check_listen_address, is_local

log = logging.getLogger(__name__)

QUEUE_MESSAGES = 256
LINGER_MS = 200  # time for a goodbye to leave; ZeroMQ's default is for ever
HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)

Delivery = Literal["sent", "full", "unreachable"]


class Transport(Protocol):
    """May lose, delay or damage frames. One thread uses it; `wake` alone is for others."""

    routes: Sequence[bytes]  # those that this side dials; a listener has none
    counts: Counter[str]

    def send(self, route: bytes, frame: bytes) -> Delivery: ...

    def poll(self, timeout_s: float) -> list[tuple[bytes, bytes]]:
        """(route, frame) pairs, as soon as there are any, or nothing after the timeout."""

    def redial(self, route: bytes) -> None: ...

    def wake(self) -> None:
        """Make `poll` return now."""

    def close(self) -> None: ...


class _Sockets:
    """What the two ends share: options, polling, and word of failed handshakes."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._context = zmq.Context()
        self._poller = zmq.Poller()
        self._monitors: dict[zmq.Socket[bytes], str] = {}
        self._warned: set[str] = set()
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._poller.register(self._bell.fileno(), zmq.POLLIN)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # full, so that it rings already, or closed
            self._ringer.send(b"!")

    def close(self) -> None:
        for monitor in self._monitors:
            monitor.close(0)
        self._context.destroy(LINGER_MS)
        self._bell.close()
        self._ringer.close()

    def _open(self, kind: int, address: str) -> zmq.Socket[bytes]:
        opened: zmq.Socket[bytes] = self._context.socket(kind)
        opened.sndhwm = opened.rcvhwm = QUEUE_MESSAGES
        opened.linger = 0
        opened.ipv6 = "[" in address
        # Up to this size a frame is counted as malformed. Past it, ZeroMQ cuts the connection.
        opened.maxmsgsize = 2 * MAX_MESSAGE_BYTES
        monitor = opened.get_monitor_socket(HANDSHAKE_FAILED | zmq.EVENT_DISCONNECTED)
        self._monitors[monitor] = address
        self._poller.register(monitor, zmq.POLLIN)
        self._poller.register(opened, zmq.POLLIN)
        return opened

    def _wait(self, timeout_s: float) -> None:
        for ready, _ in self._poller.poll(int(timeout_s * 1000) + bool(timeout_s)):
            if ready == self._bell.fileno():
                self._bell.recv(4096)
            elif address := self._monitors.get(ready):
                failed = recv_monitor_message(ready)["event"] & HANDSHAKE_FAILED
                self.counts["handshake_failed" if failed else "disconnected"] += 1
                if failed and address not in self._warned:
                    self._warned.add(address)
                    log.warning(
                        "a handshake at %s failed; do both sides have the same cluster secret?",
                        address,
                    )

    @staticmethod
    def _drain(source: zmq.Socket[bytes]) -> list[list[bytes]]:
        received: list[list[bytes]] = []
        while len(received) < QUEUE_MESSAGES and source.getsockopt(zmq.EVENTS) in (1, 3):  # POLLIN
            received.append(source.recv_multipart())
        return received

    @staticmethod
    def _send(through: zmq.Socket[bytes], parts: list[bytes]) -> Delivery:
        try:
            through.send_multipart(parts, zmq.NOBLOCK)
        except zmq.Again:
            return "full"
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return "unreachable"
        return "sent"


class Listener(_Sockets):
    """The target's end."""

    routes: Sequence[bytes] = ()

    def __init__(self, address: str, keys: Keys | None = None, allow_insecure: bool = False):
        check_listen_address(address, secured=bool(keys) or allow_insecure)
        super().__init__()
        self._keys = keys
        self._router = self._open(zmq.ROUTER, address)
        self._router.router_mandatory = True  # else it drops silently
        if keys:
            self._gate = self._context.socket(zmq.REP)  # ZeroMQ asks here whom to let in
            self._gate.bind("inproc://zeromq.zap.01")
            self._poller.register(self._gate, zmq.POLLIN)
            self._router.curve_secretkey = keys.target_secret
            self._router.curve_server = True
        try:
            self._router.bind(address.replace("tcp://localhost:", "tcp://127.0.0.1:"))
        except zmq.ZMQError as error:
            super().close()
            raise ConfigError(f"cannot listen at {address}: {error}") from error
        self.address = self._router.getsockopt_string(zmq.LAST_ENDPOINT)
        log.info("drafters can connect at %s", self.address)

    def send(self, route: bytes, frame: bytes) -> Delivery:
        return self._send(self._router, [route, frame])

    def poll(self, timeout_s: float) -> list[tuple[bytes, bytes]]:
        self._wait(timeout_s)
        if self._keys and self._gate.poll(0):
            version, request_id, *_, client_key = self._gate.recv_multipart()
            known = len(client_key) == 32 and z85.encode(client_key) == self._keys.drafter_public
            self._gate.send_multipart(
                [version, request_id, b"200" if known else b"400", b"", b"", b""]
            )
        return [(route, b"".join(parts)) for route, *parts in self._drain(self._router)]

    def redial(self, route: bytes) -> None:
        raise AssertionError("a listener dials nobody")

    def close(self) -> None:
        super().close()
        if self.address.startswith("ipc://"):
            Path(self.address[6:]).unlink(missing_ok=True)


class Dialer(_Sockets):
    """The drafter's end. A route is a target's address."""

    def __init__(self, addresses: Sequence[str], keys: Keys | None = None) -> None:
        for address in addresses:
            if not is_local(address) and not keys:
                log.warning("the link to %s has no cluster secret, so it is in the clear", address)
        super().__init__()
        self.routes: Sequence[bytes] = [address.encode() for address in dict.fromkeys(addresses)]
        self._dealers = {route: self._open(zmq.DEALER, route.decode()) for route in self.routes}
        for route, dealer in self._dealers.items():
            dealer.immediate = True  # queue nothing for a target that is not there
            if keys:
                dealer.curve_serverkey = keys.target_public
                dealer.curve_secretkey = keys.drafter_secret
                dealer.curve_publickey = keys.drafter_public
            try:
                dealer.connect(route.decode())
            except zmq.ZMQError as error:
                self.close()
                raise ConfigError(f"cannot connect to {route.decode()}: {error}") from error

    def send(self, route: bytes, frame: bytes) -> Delivery:
        return self._send(self._dealers[route], [frame])

    def poll(self, timeout_s: float) -> list[tuple[bytes, bytes]]:
        self._wait(timeout_s)
        return [
            (route, b"".join(parts))
            for route, dealer in self._dealers.items()
            for parts in self._drain(dealer)
        ]

    def redial(self, route: bytes) -> None:
        """ZeroMQ neither notices a host that vanished, nor retries after a refused handshake."""
        with contextlib.suppress(zmq.ZMQError):  # it has given that connection up already
            self._dealers[route].disconnect(route.decode())
        self._dealers[route].connect(route.decode())
