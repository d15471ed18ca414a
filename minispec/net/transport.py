"""Moves frames over ZeroMQ: a ROUTER at the target, and a DEALER for each target at the drafter."""

import contextlib
import logging
import socket
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from minispec.api.errors import ConfigError
from minispec.net.addresses import has_name, is_local, is_own, listen_at, socket_file
from minispec.net.messages import MAX_MESSAGE_BYTES
from minispec.net.names import Name
from minispec.net.security import Keys, check_listen_address, default_keys, mismatch_advice

log = logging.getLogger(__name__)

# ZeroMQ's queues count messages, for each connection. Its receiving one can be short, since a
# full one loses nothing: the rest waits at the sender.
RECEIVE_MESSAGES = 4
SEND_MESSAGES = 256
LARGE_FRAME_BYTES = 2**18  # from here on, a frame's bytes are counted until it has left
SEND_LARGE_BYTES = 64 * 2**20
POLL_MESSAGES, POLL_BYTES = 256, 2**20  # a poll takes no more from a socket once it has either
MAX_TARGETS = 256  # each takes three of the 1,023 sockets that ZeroMQ allows
RECONNECT_MS = 100  # ZeroMQ's default
LINGER_MS = 200  # time for a goodbye to leave; ZeroMQ's default is for ever

REJECTED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
HUNG_UP = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
SUSPICIOUS_HANG_UPS = 3  # in a row; a target that is stopped causes one

Delivery = Literal["sent", "full", "unreachable"]


class Transport(Protocol):
    """May lose, delay or damage frames. One thread uses it; `wake` alone is for others."""

    counts: Counter[str]

    @property
    def routes(self) -> Sequence[bytes]:
        """Those that this side dials at present. A listener has none."""

    def send(self, route: bytes, frame: bytes) -> Delivery: ...

    def poll(self, timeout_s: float) -> list[tuple[bytes, bytes]]:
        """(route, frame) pairs, as soon as there are any, or nothing after the timeout."""

    def redial(self, route: bytes) -> None:
        """For a route on which nobody answers. It may be given up instead."""

    def wake(self) -> None:
        """Make `poll` return now."""

    def close(self) -> None: ...


class _Leaving(NamedTuple):
    """A large frame that ZeroMQ may still hold."""

    route: bytes
    size: int
    tracker: zmq.MessageTracker


class _Sockets:
    """What the two ends share: options, polling, and word of failed handshakes."""

    def __init__(self, keys: dict[str, Keys | None]) -> None:
        self.counts: Counter[str] = Counter()
        self._keys = keys  # by address
        self._context = zmq.Context()
        self._poller = zmq.Poller()
        self._monitors: dict[zmq.Socket[bytes], str] = {}
        self._warned: set[str] = set()
        self._leaving: list[_Leaving] = []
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
        opened.sndhwm, opened.rcvhwm = SEND_MESSAGES, RECEIVE_MESSAGES
        opened.linger = 0
        # Up to this size a frame is counted as malformed. Past it, ZeroMQ cuts the connection.
        opened.maxmsgsize = 2 * MAX_MESSAGE_BYTES
        monitor = opened.get_monitor_socket(
            REJECTED | HUNG_UP | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        self._monitors[monitor] = address
        self._poller.register(monitor, zmq.POLLIN)
        self._poller.register(opened, zmq.POLLIN)
        return opened

    def _wait(self, timeout_s: float) -> None:
        for ready, _ in self._poller.poll(int(timeout_s * 1000) + bool(timeout_s)):
            if ready == self._bell.fileno():
                self._bell.recv(4096)
            elif address := self._monitors.get(ready):
                self._note(address, recv_monitor_message(ready)["event"])

    def _note(self, address: str, event: int) -> None:
        """Hang-ups alone say nothing of secrets: a port probe causes one too."""
        if event == zmq.EVENT_DISCONNECTED:
            self.counts["disconnected"] += 1
        elif event & REJECTED:
            self._handshake_failed(address, "do both sides have the same cluster secret?")

    def _handshake_failed(self, address: str, hint: str) -> None:
        self.counts["handshake_failed"] += 1
        if address not in self._warned:
            self._warned.add(address)
            advice = mismatch_advice(self._keys[address])
            log.warning("a handshake at %s failed; %s %s", address, hint, advice)

    def _drain(self, source: zmq.Socket[bytes], route: bytes | None) -> list[tuple[bytes, bytes]]:
        """Without a `route`, each message starts with its own."""
        received, size = [], 0
        for _ in range(POLL_MESSAGES):
            if size >= POLL_BYTES or source.getsockopt(zmq.EVENTS) not in (1, 3):  # POLLIN
                break
            sender = route or source.recv()
            frame = source.recv()
            size += len(frame)
            if not source.getsockopt(zmq.RCVMORE):
                received.append((sender, frame))
                continue
            self.counts["malformed"] += 1
            while source.getsockopt(zmq.RCVMORE):
                size += len(source.recv(copy=False))
        return received

    def _send(
        self, through: zmq.Socket[bytes], route: bytes, frame: bytes, routed: bool
    ) -> Delivery:
        large = len(frame) >= LARGE_FRAME_BYTES
        if large and self._bytes_leaving(route) + len(frame) > SEND_LARGE_BYTES:
            return "full"
        try:
            if routed:
                through.send(route, zmq.NOBLOCK | zmq.SNDMORE)
            if tracker := through.send(frame, zmq.NOBLOCK, copy=not large, track=large):
                self._leaving.append(_Leaving(route, len(frame), tracker))
        except zmq.Again:
            return "full"
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return "unreachable"
        return "sent"

    def _bytes_leaving(self, route: bytes) -> int:
        self._leaving = [each for each in self._leaving if not each.tracker.done]
        return sum(each.size for each in self._leaving if each.route == route)


class Listener(_Sockets):
    """The target's end. It holds its address at once, and accepts drafters from the first poll.

    So those that dial while the model loads leave no messages or half-made handshakes behind.
    """

    routes: Sequence[bytes] = ()

    def __init__(self, address: str, keys: Keys | None = None, allow_insecure: bool = False):
        check_listen_address(address, secured=bool(keys) or allow_insecure)
        keys = keys or default_keys(address, allow_insecure)
        super().__init__({address: keys})
        self._admitted = keys.drafter_public if keys else None
        self._accepting = False
        self._router = self._open(zmq.ROUTER, address)
        self._router.router_mandatory = True  # else it drops silently
        if keys:
            self._gate = self._context.socket(zmq.REP)  # ZeroMQ asks here whom to let in
            self._gate.bind("inproc://zeromq.zap.01")
            self._poller.register(self._gate, zmq.POLLIN)
            self._router.zap_domain = b"minispec"  # without one, it need not ask
            self._router.curve_secretkey = keys.target_secret
            self._router.curve_server = True
        try:
            self._listening, self.address = listen_at(address)
        except ConfigError:
            super().close()
            raise
        guard = f" with the secret in {keys.file}" if keys else ""
        log.info("drafters can connect at %s%s", self.address, guard)

    def send(self, route: bytes, frame: bytes) -> Delivery:
        return self._send(self._router, route, frame, routed=True)

    def poll(self, timeout_s: float) -> list[tuple[bytes, bytes]]:
        if not self._accepting:
            self._accepting = True
            self._router.use_fd = self._listening.detach()
            self._router.bind(self.address)
        self._wait(timeout_s)
        if self._admitted and self._gate.poll(0):
            version, request_id, *_, client_key = self._gate.recv_multipart()
            known = len(client_key) == 32 and z85.encode(client_key) == self._admitted
            self._gate.send_multipart(
                [version, request_id, b"200" if known else b"400", b"", b"", b""]
            )
        return self._drain(self._router, None)

    def redial(self, route: bytes) -> None:
        raise AssertionError("a listener dials nobody")

    def close(self) -> None:
        super().close()
        self._listening.close()
        if path := socket_file(self.address):
            path.unlink(missing_ok=True)


class Dialer(_Sockets):
    """The drafter's end. A route is a target's address, with a number in place of a host name.

    Where a local target turns down the user's own secret, it tries once in the clear, provided
    that the listener is this user's too: an open target, or a tunnel. It serves no other user's.
    """

    def __init__(
        self, addresses: Sequence[str], keys: Keys | None = None, allow_insecure: bool = False
    ) -> None:
        for address in addresses:
            if not is_local(address) and not keys and not allow_insecure:
                log.warning("the link to %s has no cluster secret, so it is in the clear", address)
        super().__init__({each: keys or default_keys(each, allow_insecure) for each in addresses})
        self._dealers: dict[bytes, zmq.Socket[bytes]] = {}
        self._hang_ups: Counter[str] = Counter()  # since the last handshake that succeeded
        self._secret_given = bool(keys)
        self._may_fall_back: set[str] = set()  # once for each dial
        self._names = [Name(each, self.wake) for each in self._keys if has_name(each)]
        self._fixed = [each for each in self._keys if not has_name(each)]
        for address in self._fixed:
            try:
                self._add(address)
            except zmq.ZMQError as error:
                self.close()
                raise ConfigError(f"cannot connect to {address}: {error}") from error

    @property
    def routes(self) -> Sequence[bytes]:
        return list(self._dealers)

    def send(self, route: bytes, frame: bytes) -> Delivery:
        return self._send(self._dealers[route], route, frame, routed=False)

    def poll(self, timeout_s: float) -> list[tuple[bytes, bytes]]:
        self._wait(timeout_s)
        for name in self._names:
            self._dial_new(name)
        return [
            received
            for route, dealer in self._dealers.items()
            for received in self._drain(dealer, route)
        ]

    def redial(self, route: bytes) -> None:
        """ZeroMQ neither notices a host that vanished, nor retries after a refused handshake.

        An address that has left its name is given up only here, once it is silent too: a target
        leaves DNS as it starts to drain, and still needs drafts then.
        """
        address = route.decode()
        if address in self._fixed or any(address in name.numeric for name in self._names):
            self._hang_up(route)
            self._dial(route)
        else:
            self._remove(address)

    def close(self) -> None:
        for name in self._names:
            name.close()
        super().close()

    def _dial_new(self, name: Name) -> None:
        for address in name.numeric:
            if address.encode() in self._dealers:
                continue
            if len(self._dealers) < MAX_TARGETS:
                self._keys[address] = self._keys[name.address]
                self._add(address)
            elif name.address not in self._warned:
                self._warned.add(name.address)
                log.warning("%s has more targets than the limit of %d", name.address, MAX_TARGETS)

    def _add(self, address: str) -> None:
        dealer = self._dealers[address.encode()] = self._open(zmq.DEALER, address)
        dealer.immediate = True  # queue nothing for a target that is not there
        dealer.ipv6 = "[" in address
        self._dial(address.encode())

    def _remove(self, address: str) -> None:
        dealer, monitor = self._dealers.pop(address.encode()), self._monitor_of(address)
        dealer.disable_monitor()
        for opened in (monitor, dealer):
            self._poller.unregister(opened)
            opened.close(0)
        del self._monitors[monitor], self._keys[address], self._hang_ups[address]
        self._warned.discard(address)
        self._may_fall_back.discard(address)

    def _monitor_of(self, address: str) -> zmq.Socket[bytes]:
        return next(each for each, watched in self._monitors.items() if watched == address)

    def _hang_up(self, route: bytes) -> None:
        with contextlib.suppress(zmq.ZMQError):  # it has given that connection up already
            self._dealers[route].disconnect(route.decode())

    def _dial(self, route: bytes) -> None:
        address, dealer = route.decode(), self._dealers[route]
        if keys := self._keys[address]:
            dealer.curve_serverkey = keys.target_public
            dealer.curve_secretkey = keys.drafter_secret
            dealer.curve_publickey = keys.drafter_public
            if not self._secret_given:
                self._may_fall_back.add(address)
        dealer.reconnect_ivl = RECONNECT_MS
        dealer.connect(address)

    def _handshake_failed(self, address: str, hint: str) -> None:
        if address in self._may_fall_back:
            self._may_fall_back.remove(address)
            route = address.encode()
            self._hang_up(route)
            self._forget_events(address)
            if is_own(address):
                dealer = self._dealers[route]
                dealer.curve_server = False  # which turns CURVE off
                dealer.reconnect_ivl = -1  # the next to listen there may be another user
                dealer.connect(address)
                return
        super()._handshake_failed(address, hint)

    def _forget_events(self, address: str) -> None:
        """ZeroMQ may have tried many times before anyone looked. That is all one failure."""
        self._hang_ups[address] = 0
        monitor = self._monitor_of(address)
        while monitor.poll(0):
            monitor.recv_multipart()

    def _note(self, address: str, event: int) -> None:
        """A target with another secret cannot read the greeting, and only hangs up."""
        super()._note(address, event)
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._hang_ups[address] = 0
        elif event == HUNG_UP:
            self._hang_ups[address] += 1
            if self._hang_ups[address] >= SUSPICIOUS_HANG_UPS:
                hint = "it keeps hanging up: is a target there, with the same cluster secret?"
                self._handshake_failed(address, hint)
