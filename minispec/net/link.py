"""One end of the draft link: who is on the other side, and queues of messages to and from them."""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from minispec.net import messages
from minispec.net.inbox import QUEUE_MESSAGES, Inbox, decoded_bytes, too_large_to_decode
from minispec.net.logbook import Logbook
from minispec.net.messages import Goodbye, Hello, Message, Replies, Updates
from minispec.net.transport import Transport

log = logging.getLogger(__name__)

HEARTBEAT_S = 0.5
GREETING_S = 0.1  # between hellos to a target that has not answered yet
SILENCE_S = 5.0  # a peer that says nothing for this long has gone
QUEUE_AGE_S = 30.0
MAX_DRAFTERS = 64  # at one target


@dataclass(eq=False)
class Peer:
    """One unbroken acquaintance. A process that returns after a silence is a new Peer."""

    id: str
    route: bytes
    hello: Hello
    heard_s: float
    other_routes: set[bytes] = field(default_factory=set)  # of a target with several addresses

    @property
    def name(self) -> str:
        """The peer chose it, so log its `repr`."""
        return self.hello.name or self.id


class Received(NamedTuple):
    peer: Peer
    message: Updates | Replies
    at_s: float


class Link:
    """After `start`, a thread of its own keeps the heartbeats going through long forward passes.

    Without `start`, `receive` does that thread's work, which lets a simulation control time.
    """

    def __init__(
        self,
        transport: Transport,
        hello: Callable[[str | None], Hello],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.id = secrets.token_hex(8)
        self.peers: dict[str, Peer] = {}  # replaced, never changed: any thread may read it
        self.counts = transport.counts  # of what was dropped, by cause
        self.arrived = threading.Event()
        self._transport = transport
        self._hello = hello  # for the peer with this id
        self._clock = clock
        self._inbox: Inbox[Received] = Inbox()
        self._outbox: deque[tuple[Peer, Message]] = deque(maxlen=QUEUE_MESSAGES)
        self._beat_s = self._dialled_s = clock()
        self._log = Logbook(log, clock)
        self._thread: threading.Thread | None = None
        self._closed = False

    @property
    def _other(self) -> str:
        return "target" if self._transport.routes else "drafter"

    def start(self) -> None:
        self._thread = threading.Thread(target=self._serve, name="minispec-link", daemon=True)
        self._thread.start()

    def send(self, peer: Peer, message: Updates | Replies) -> None:
        """Never blocks. A message that cannot leave is dropped and counted."""
        self.counts["queue_full"] += len(self._outbox) == QUEUE_MESSAGES
        self._outbox.append((peer, message))
        if self._thread:
            self._transport.wake()
        else:
            self._flush()

    def receive(self, timeout_s: float = 0.0) -> list[Received]:
        """What has arrived; if nothing has, what arrives first within the timeout."""
        if self._closed:
            return []
        if not self._thread:
            self._pump(0 if self._inbox else timeout_s)
        elif timeout_s and not self._inbox:
            self.arrived.wait(timeout_s)
        self.arrived.clear()
        received = self._inbox.take_all()
        fresh = [each for each in received if self._clock() - each.at_s < QUEUE_AGE_S]
        self.counts["expired"] += len(received) - len(fresh)
        return fresh

    def knows(self, peer: Peer) -> bool:
        return self.peers.get(peer.id) is peer

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._thread:
            self._transport.wake()
            self._thread.join()
        for peer in self.peers.values():
            self._post(peer.route, Goodbye())
        self.peers = {}
        self._transport.close()

    def _serve(self) -> None:
        while not self._closed:
            self._pump(HEARTBEAT_S)

    def _pump(self, timeout_s: float) -> None:
        self._flush()
        timeout_s = max(0, min(timeout_s, self._beat_s - self._clock()))
        for route, frame in self._transport.poll(timeout_s):
            self._handle(route, frame)
        if self._clock() >= self._beat_s:
            self._beat()

    def _flush(self) -> None:
        while self._outbox:
            peer, message = self._outbox.popleft()
            if self.knows(peer):
                self._tell(peer, message)

    def _beat(self) -> None:
        now = self._clock()
        for peer in self.peers.values():
            if now - peer.heard_s > SILENCE_S:
                self._forget(peer, "fell silent")
            else:
                self._tell(peer, self._hello(peer.id))
        answered = {r for peer in self.peers.values() for r in (peer.route, *peer.other_routes)}
        if now - self._dialled_s > SILENCE_S:
            self._dialled_s = now
            for route in set(self._transport.routes) - answered:
                self._transport.redial(route)
        unanswered = [route for route in self._transport.routes if route not in answered]
        for route in unanswered:
            self._post(route, self._hello(None))
        if not unanswered:
            self._dialled_s = now
        self._beat_s = now + (GREETING_S if unanswered else HEARTBEAT_S)

    def _handle(self, route: bytes, frame: bytes) -> None:
        if too_large_to_decode(frame):
            self.counts["malformed"] += 1
            return
        try:
            sender, message = messages.decode(frame)
        except messages.MalformedError as error:
            self.counts["malformed"] += 1
            if isinstance(error, messages.VersionError):
                self._refuse(route, str(error))
            return
        if peer := self.peers.get(sender):
            peer.heard_s = self._clock()
            if route != peer.route:
                self._reroute(peer, route)
        if isinstance(message, Hello):
            self._meet(sender, route, message)
        elif isinstance(message, Goodbye):
            if message.refusal:
                self._log.warn_once(f"refused by a {self._other}: {message.refusal!r}")
            if peer:
                self._forget(peer, "left")
        elif isinstance(message, Updates) != (self._other == "target"):
            self.counts["malformed"] += 1
        elif not peer:
            self.counts["unknown_sender"] += 1
        else:
            received = Received(peer, message, self._clock())
            size = decoded_bytes(message, len(frame))
            self.counts["queue_full"] += self._inbox.put(received, size)
            self.arrived.set()

    def _reroute(self, peer: Peer, route: bytes) -> None:
        """A drafter keeps to one of a target's addresses, or messages would overtake each other."""
        if self._transport.routes:
            peer.other_routes.add(route)
        else:  # the answer tells a drafter that it knows this target already
            peer.route = route
            self._post(route, self._hello(peer.id))

    def _meet(self, sender: str, route: bytes, hello: Hello) -> None:
        mine = self._hello(sender)
        if hello.tokenizer != mine.tokenizer:
            reason = f"the tokenizers differ ({hello.tokenizer!r}, {mine.tokenizer!r})"
            self._refuse(route, reason, hello.name)
            return
        if peer := self.peers.get(sender):
            peer.hello = hello
            return
        for old in self.peers.values():
            if route in (old.route, *old.other_routes):
                self._forget(old, "restarted")
        if self._other == "drafter" and len(self.peers) >= MAX_DRAFTERS:
            self._refuse(route, f"the target has its limit of {MAX_DRAFTERS} drafters", hello.name)
            return
        peer = Peer(sender, route, hello, self._clock())
        self.peers = {**self.peers, sender: peer}
        self._post(route, mine)
        self._log.info(f"{self._other} {peer.name!r} connected")

    def _refuse(self, route: bytes, reason: str, name: str | None = None) -> None:
        self.counts["refused"] += 1
        whom = f"{self._other} {name!r}" if name else f"a {self._other}"
        self._log.warn_once(f"refused {whom}: {reason}")
        if not self._transport.routes:  # if both ends answered refusals, they would never stop
            self._post(route, Goodbye(reason))

    def _forget(self, peer: Peer, why: str) -> None:
        self.peers = {key: other for key, other in self.peers.items() if other is not peer}
        self.arrived.set()
        self._log.info(f"{self._other} {peer.name!r} {why}")

    def _tell(self, peer: Peer, message: Message) -> None:
        delivery = self._post(peer.route, message)
        self.counts["queue_full"] += delivery == "full"
        if delivery == "unreachable":
            self._forget(peer, "disconnected")

    def _post(self, route: bytes, message: Message) -> str:
        return self._transport.send(route, messages.encode(self.id, message))
