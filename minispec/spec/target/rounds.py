"""The two kinds of round with remote drafters. Each updates, may wait, and sets the proposals."""

from collections.abc import Callable

from minispec.spec.auto import Offer, Schedule
from minispec.spec.plan import Plan
from minispec.spec.target.exchange import Exchange
from minispec.spec.target.mirror import Mirror
from minispec.spec.target.roster import Seat

Placed = list[tuple[Seat, Mirror]]


def follow_plan(plan: Plan, placed: Placed, exchange: Exchange) -> None:
    """Everything is decided in advance, as in the paper."""
    for seat, mirror in placed:
        ahead = plan.ahead(mirror.rollback and not mirror.drafts)
        exchange.update(seat, mirror, ahead, timed=plan.num_drafts)
        mirror.request.held = True
    exchange.roster.send()
    verified = plan.verified(sorted(placed, key=lambda pair: pair[1].verified_s))
    _wait_for_whole_drafts(plan, verified, exchange)
    for seat, mirror in verified:
        mirror.request.proposal, mirror.request.held = mirror.drafts[: plan.num_drafts], False
        mirror.verified_s = exchange.clock()
        if mirror.drafts and not plan.waits(mirror.rollback):
            seat.breaker.close_if_probing(exchange.clock())


def follow_schedule(plan: Schedule, placed: Placed, exchange: Exchange) -> None:
    """Wait while that pays, choose the lengths, and tell the drafters what is being verified."""
    behind = {seat for seat, _ in placed if seat.is_watched}  # a whole pass brought no answer

    def look() -> list[Offer]:
        calibration, now = exchange.meter.calibration, exchange.clock()
        near = (seat not in behind and _drafts_are_near(seat, m, now) for seat, m in placed)
        pairs = zip(placed, near, strict=True)
        return [mirror.offer(plan.num_drafts, calibration, more) for (_, mirror), more in pairs]

    offers = look()
    waits = plan.patience(offers, plan.measured.reply_s) > 0
    if waits:
        _ask(placed, [(plan.num_drafts + 1, None)] * len(placed), exchange, timed=True)
        offers = _wait_while_it_pays(plan, look, exchange)
    lengths = plan.lengths(offers)
    _ask(placed, [(n + 1 + plan.num_drafts, n) for n in lengths], exchange, timed=not waits)
    for (_, mirror), length in zip(placed, lengths, strict=True):
        mirror.request.proposal = mirror.drafts[:length]


def _wait_for_whole_drafts(plan: Plan, placed: Placed, exchange: Exchange) -> None:
    def awaited(seat: Seat, mirror: Mirror) -> bool:
        return _drafts_are_near(seat, mirror, exchange.clock()) and plan.waits(mirror.rollback)

    deadline = exchange.clock() + exchange.cap_s
    placed = [pair for pair in placed if awaited(*pair)]
    seats = dict.fromkeys(seat for seat, _ in placed)
    while placed := [
        (seat, mirror)
        for seat, mirror in placed
        if len(mirror.drafts) < min(plan.num_drafts, mirror.request.room) and awaited(seat, mirror)
    ]:
        if (left_s := deadline - exchange.clock()) <= 0:
            break
        exchange.collect(left_s)
    late = {seat for seat, _ in placed}
    for seat in seats:
        if seat in late:
            exchange.roster.timed_out(seat)
        elif any(mirror.drafts for mirror in seat.mirrors.values()):
            seat.breaker.hit()


def _wait_while_it_pays(
    plan: Schedule, look: Callable[[], list[Offer]], exchange: Exchange
) -> list[Offer]:
    offers, now = look(), exchange.clock()
    deadline, due_s = now + exchange.cap_s, now + plan.measured.reply_s
    while patience_s := plan.patience(offers, abs(due_s - now)):  # if late, as late again
        if (left_s := min(deadline, due_s + plan.measured.verify_s) - now) <= 0:
            break
        exchange.collect(min(patience_s, left_s))
        before, offers, now = offers, look(), exchange.clock()
        if sum(offer.coming for offer in offers) < sum(offer.coming for offer in before):
            due_s = now + plan.measured.step_s
    return offers


def _ask(
    placed: Placed, wishes: list[tuple[int, int | None]], exchange: Exchange, timed: bool
) -> None:
    """Send each session how far to guess and, if it is known, how much is being verified."""
    for (seat, mirror), (ahead, verifying) in zip(placed, wishes, strict=True):
        if mirror.session in seat.mirrors:
            exchange.update(seat, mirror, ahead, verifying=verifying)
    empty = {
        seat: mirror
        for seat, mirror in placed
        if not mirror.drafts and mirror.request.room > 0 and mirror.has_read
    }
    for seat, mirror in empty.items() if timed else ():
        exchange.time_first_draft(seat, mirror)
    exchange.roster.send()


def _drafts_are_near(seat: Seat, mirror: Mirror, now_s: float) -> bool:
    trusted = mirror.heard or seat.breaker.state(now_s) == "closed"
    return mirror.session in seat.mirrors and mirror.has_read and trusted
