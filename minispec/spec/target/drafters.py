"""One remote drafter as its target knows it: its sessions, its health and its timing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from minispec.engine.request import Outcome
from minispec.net.link import Peer
from minispec.net.messages import Reply, Update, Updates
from minispec.spec.policy.meter import Average, Meter
from minispec.spec.policy.placement import Record, Sample
from minispec.spec.target.breaker import Breaker
from minispec.spec.target.session import TargetSession

MESSAGE_TOKENS = 1_000_000  # at most 5 bytes each, which keeps a message within its limit


@dataclass
class Stopwatch:
    """Times the answer to one update of a session that has no drafts, waited for or not."""

    session: TargetSession
    round: int
    asked_s: float
    wanted: int  # drafts
    had_read: bool  # else the time is that of reading the context
    repair: bool  # the drafter starts from scratch; else its guesses may be under way
    count: int = 0  # of drafts so far
    elapsed_s: float = 0.0  # until they came


@dataclass(eq=False)
class RemoteDrafter:
    peer: Peer
    breaker: Breaker
    meter: Meter
    sessions: dict[int, TargetSession] = field(default_factory=dict)  # by id
    updates: list[Update] = field(default_factory=list)  # not sent yet
    released: list[int] = field(default_factory=list)
    full_until_s: float = -math.inf
    stopwatch: Stopwatch | None = None
    answered_s: float = math.inf  # the last timed answer's time for all its drafts, until judged
    overdue: bool = False
    leads: bool = True  # it has the most sessions, so rounds are planned by its times alone
    record: Record = field(default_factory=Record)
    waited_s: float = 0.0  # for it, in this round
    judged: int = 0  # of its own drafts; those after a rejection never are
    accepted: int = 0
    reply_s: Average = field(default_factory=lambda: Average(0.2))

    @property
    def load(self) -> int:
        return self.peer.hello.load + len(self.sessions)

    def credit(self, session: TargetSession, outcome: Outcome) -> int:
        """Judge its guesses for a round's tokens. Returns the tokens that they added.

        A tree may also hold the target's own matches, which do not count. If nothing was verified,
        the target's token still judges the first guess.
        """
        if session.tree is None:
            if outcome.drafted:
                self.accepted += outcome.accepted
                self.judged += outcome.accepted + (outcome.accepted < outcome.depth)
            elif session.drafts:
                self.accepted += session.drafts[0].token == session.request.tokens[-1]
                self.judged += 1
            return outcome.accepted
        committed, added = session.request.tokens[session.tree.position :], 0
        for guess, token in zip(session.tree.along(committed), committed, strict=False):
            self.accepted += guess.token == token
            self.judged += 1
            added += guess.token == token or token in dict(guess.alternatives)
        return min(added, outcome.accepted)

    def messages(self, bottleneck: bool, pass_s: float) -> Iterator[Updates]:
        """Its news: one message, unless prompts make that too large."""
        message, size = Updates([], self.released, bottleneck, pass_s), 0
        for update in self.updates:
            weight = len(update.append)
            if update.settings:
                weight += 3 * len(update.settings.logit_bias) + len(update.settings.grammar)
            if size and size + weight > MESSAGE_TOKENS:
                yield message
                message, size = Updates([], [], bottleneck, pass_s), 0
            message.updates.append(update)
            size += weight
        if message.updates or message.release:
            yield message
        self.updates, self.released = [], []

    def release(self, session: TargetSession) -> None:
        if not session.has_read:  # or one that reads too slowly would be on trial for ever
            self.record.add(Sample(1, 0, 0.0))
        session.live = False
        del self.sessions[session.id]
        self.released.append(session.id)
        if self.stopwatch and self.stopwatch.session is session:
            self.stopwatch = None

    def start_timing(self, wanted: int, now_s: float) -> None:
        """Time one of the updates that are about to be sent, a repair if there is one."""
        asked = (self.sessions.get(update.session) for update in self.updates if update.ahead)
        empty = [m for m in asked if m and not m.drafts and m.has_read]
        if self.stopwatch or not empty or not wanted:
            return
        session = next((m for m in empty if m.rollback and m.heard), empty[0])
        wanted, repair = min(wanted, session.request.room), session.rollback and session.heard
        self.stopwatch = Stopwatch(session, session.round, now_s, wanted, session.heard, repair)

    def time(self, watch: Stopwatch, reply: Reply, at_s: float) -> None:
        """Take a reply for the session that is being timed."""
        count = reply.omitted + len(reply.guesses)
        if reply.status == "reading":
            self.stopwatch, self.answered_s = None, at_s - watch.asked_s
        elif reply.round >= watch.round and count > watch.count:
            if watch.had_read and not watch.count:
                self.reply_s.add(at_s - watch.asked_s)
                if self.leads:
                    self.meter.reply_s.add(at_s - watch.asked_s)
            watch.count, watch.elapsed_s = count, at_s - watch.asked_s
            if count >= watch.wanted:
                self.stop_timing(at_s)

    def stop_timing(self, now_s: float) -> None:
        """Record what the stopwatch has seen. One that has seen nothing yet runs on."""
        if not (watch := self.stopwatch):
            return
        if watch.count:
            self.stopwatch = None
            missing = max(0, watch.wanted - watch.count)  # each would have taken another step
            self.answered_s = watch.elapsed_s + missing * self.meter.step_s.value
            if watch.repair and self.leads:
                self.meter.draft_s.add(self.answered_s / (watch.count + missing))
            return
        so_far_s = now_s - watch.asked_s  # both times are at least what has passed
        if so_far_s > self.reply_s.value:
            self.reply_s.add(so_far_s)
        if not self.leads:
            return
        if so_far_s > self.meter.reply_s.value:
            self.meter.reply_s.add(so_far_s)
        if watch.repair and so_far_s / watch.wanted > self.meter.draft_s.value:
            self.meter.draft_s.add(so_far_s / watch.wanted)

    def note_overdue(self) -> None:
        """Call between passes. A stopwatch that still runs has had no answer for a whole one."""
        if self.stopwatch or self.overdue:
            self.overdue = bool(self.stopwatch)
            for session in self.sessions.values():
                session.overdue = self.overdue


def figures_by_name(drafters: Sequence[RemoteDrafter]) -> dict[str, float]:
    """For `status`. Drafters that share a name are added up. What is not measured is left out."""
    figures: dict[str, float] = {}
    for name in {drafter.peer.name for drafter in drafters}:
        own = [drafter for drafter in drafters if drafter.peer.name == name]
        figures[f"drafter_judged_tokens/{name}"] = sum(drafter.judged for drafter in own)
        figures[f"drafter_accepted_tokens/{name}"] = sum(drafter.accepted for drafter in own)
        figures[f"drafter_sessions/{name}"] = sum(len(drafter.sessions) for drafter in own)
        if timed := [drafter.reply_s.value for drafter in own if drafter.reply_s.samples]:
            figures[f"drafter_reply_seconds/{name}"] = max(timed)
        if (worth := max(drafter.record.worth for drafter in own)) > -math.inf:
            figures[f"drafter_worth/{name}"] = worth
    return figures
