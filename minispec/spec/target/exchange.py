"""The target's traffic with its drafters: updates out, replies in, and the time between them."""

from collections.abc import Callable

from minispec.config import SpeculativeConfig
from minispec.net.link import Link, Received
from minispec.net.messages import MAX_AHEAD, Replies, Reply
from minispec.spec.meter import Meter
from minispec.spec.target.mirror import Mirror, Repair
from minispec.spec.target.roster import Roster, Seat


class Exchange:
    def __init__(
        self,
        link: Link,
        config: SpeculativeConfig,
        meter: Meter,
        vocab_size: int,
        clock: Callable[[], float],
    ) -> None:
        self.link = link
        self.meter = meter
        self.roster = Roster(link, config, clock)
        self.drafter_steps: list[tuple[float, float]] = []  # (end, duration), for the trace
        self._timeout_ms = config.draft_timeout_ms
        self._vocab_size = vocab_size
        self.clock = clock

    @property
    def cap_s(self) -> float:
        return self._timeout_ms / 1000 if self._timeout_ms else self.meter.cap_s

    def update(
        self, seat: Seat, mirror: Mirror, ahead: int, timed: int = 0, verifying: int | None = None
    ) -> None:
        """Queue a session's news. If it is in rollback, the next `timed` drafts measure T_D."""
        if not (update := mirror.update(min(ahead, MAX_AHEAD), verifying)):
            return
        seat.updates.append(update)
        now, wanted = self.clock(), min(timed, update.ahead)
        if repair := mirror.repair:  # unanswered for a round: T_D is at least this
            if (so_far_s := (now - repair.asked_s) / repair.num_drafts) > self.meter.draft_s.value:
                self.meter.draft_s.add(so_far_s)
        elif wanted and mirror.rollback and mirror.heard and not mirror.reading:
            mirror.repair = Repair(mirror.round, now, wanted)

    def time_first_draft(self, seat: Seat, mirror: Mirror) -> None:
        """Watch for a draft in answer to the latest update, whether or not anyone waits for it."""
        now = self.clock()
        if not (seat.watched and seat.is_watched):
            seat.watched = (mirror, Repair(mirror.round, now, 1))
            return
        so_far_s = now - seat.watched[1].asked_s
        if so_far_s > self.meter.reply_s.value:
            self.meter.reply_s.add(so_far_s)
        if so_far_s > self.cap_s:
            seat.watched = (mirror, Repair(mirror.round, now, 1))
            self.roster.timed_out(seat)

    def collect(self, timeout_s: float = 0.0) -> None:
        """Take in the replies that have arrived, or else the first within the timeout."""
        received = self.link.receive(timeout_s)
        self.roster.refresh()
        for each in received:
            assert isinstance(each.message, Replies)
            replies, step_s = each.message.replies, each.message.step_s
            if step_s:
                self.drafter_steps.append((each.at_s, step_s))
                # Only a step that neither read a prompt nor grew branches is like a repair's.
                if all(len(reply.guesses) > 1 and not reply.branches for reply in replies):
                    self.meter.step_s.add(step_s)
            for reply in replies:
                self._take(reply, each)

    def _take(self, reply: Reply, received: Received) -> None:
        seat = self.roster.seats.get(received.peer)
        mirror = seat.mirrors.get(reply.session) if seat else None
        if not seat or not mirror:
            self.link.counts["stale"] += 1
            return
        if reply.status in ("resync", "full"):
            self.roster.turned_away(seat, mirror, reply.status)
            return
        had_read = mirror.heard and not mirror.reading
        if fault := mirror.take(reply, self._vocab_size):
            self.link.counts[fault] += 1
        if fault == "malformed":
            return
        if (repair := mirror.repair) and (mirror.reading or repair.answered_by(reply)):
            mirror.repair = None
            if not mirror.reading:
                self.meter.draft_s.add((received.at_s - repair.asked_s) / len(reply.guesses))
        if seat.watched and seat.watched[0] is mirror:
            question = seat.watched[1]
            if mirror.reading or question.answered_by(reply):
                seat.watched, seconds = None, received.at_s - question.asked_s
                if had_read and not mirror.reading:
                    self.meter.reply_s.add(seconds)
                if seconds <= self.cap_s:
                    seat.breaker.hit()
