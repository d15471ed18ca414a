"""The drafters that a target can use, and which of them drafts for which request."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from minispec.config import SpeculativeConfig
from minispec.engine.request import Request
from minispec.net.link import Link, Peer
from minispec.net.messages import Update, Updates
from minispec.spec.target.breaker import Breaker
from minispec.spec.target.mirror import Mirror, Repair

log = logging.getLogger(__name__)

FULL_PAUSE_S = 1.0  # before a full drafter is offered another session
MESSAGE_TOKENS = 1_000_000  # at most 5 bytes each, which keeps a message within its limit


@dataclass(eq=False)
class Seat:
    """One drafter."""

    peer: Peer
    breaker: Breaker
    mirrors: dict[int, Mirror] = field(default_factory=dict)  # by session
    updates: list[Update] = field(default_factory=list)  # not sent yet
    released: list[int] = field(default_factory=list)
    full_until_s: float = -math.inf
    watched: tuple[Mirror, Repair] | None = None  # an update whose first draft is being timed

    @property
    def is_watched(self) -> bool:
        return bool(self.watched and self.watched[0].session in self.mirrors)


class Roster:
    def __init__(self, link: Link, config: SpeculativeConfig, clock: Callable[[], float]) -> None:
        self.seats: dict[Peer, Seat] = {}
        self.placed: dict[Request, tuple[Seat, Mirror]] = {}
        self.counts: Counter[str] = Counter()
        self.bottleneck = False  # told to the drafters: drafting takes longer than verifying
        self._link = link
        self._config = config
        self._clock = clock
        self._sessions = itertools.count()

    def refresh(self) -> None:
        """Follow the link's registry. The requests of a drafter that left are placed anew."""
        for seat in [seat for seat in self.seats.values() if not self._link.knows(seat.peer)]:
            self._vacate(seat)
            del self.seats[seat.peer]
        for peer in self._link.peers.values():
            if peer not in self.seats:
                breaker = Breaker(self._config.breaker_failures, self._config.breaker_cooldown)
                self.seats[peer] = Seat(peer, breaker)

    def place(self, requests: Sequence[Request]) -> list[tuple[Seat, Mirror]]:
        """Open a session at the least loaded drafter for each request that lacks one."""
        now = self._clock()
        usable = [
            seat
            for seat in self.seats.values()
            if seat.breaker.state(now) != "open" and now >= seat.full_until_s
        ]
        opened = []
        for request in requests:
            if usable and request not in self.placed and request.room > 0:
                seat = min(usable, key=lambda seat: seat.peer.hello.load + len(seat.mirrors))
                mirror = Mirror(request, next(self._sessions) % 2**31)
                seat.mirrors[mirror.session] = mirror
                self.placed[request] = (seat, mirror)
                opened.append((seat, mirror))
        return opened

    def release(self, request: Request) -> None:
        if request in self.placed:
            seat, mirror = self.placed.pop(request)
            del seat.mirrors[mirror.session]
            seat.released.append(mirror.session)

    def turned_away(self, seat: Seat, mirror: Mirror, status: str) -> None:
        """The drafter is full, or cannot apply an update. The request starts a new session."""
        self.counts[status] += 1
        self.release(mirror.request)
        if status == "full":
            seat.full_until_s = self._clock() + FULL_PAUSE_S

    def timed_out(self, seat: Seat) -> None:
        self.counts["timeouts"] += 1
        if seat.breaker.miss(self._clock()):
            self.counts["breaker_trips"] += 1
            log.warning("drafter %r keeps missing its deadlines; going on without it", seat.peer.id)
            self._vacate(seat)

    def send(self) -> None:
        """One message to each drafter with news, unless prompts make that too large."""
        for seat in self.seats.values():
            message, size = Updates([], seat.released, self.bottleneck), 0
            for update in seat.updates:
                weight = len(update.append) + 3 * len(
                    update.settings.logit_bias if update.settings else ()
                )
                if size and size + weight > MESSAGE_TOKENS:
                    self._link.send(seat.peer, message)
                    message, size = Updates([], [], self.bottleneck), 0
                message.updates.append(update)
                size += weight
            if message.updates or message.release:
                self._link.send(seat.peer, message)
            seat.updates, seat.released = [], []

    def _vacate(self, seat: Seat) -> None:
        for mirror in list(seat.mirrors.values()):
            self.release(mirror.request)
