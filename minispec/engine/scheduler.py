"""Decides which tokens the next step computes, under a token budget and the free blocks."""

from collections import OrderedDict
from typing import NamedTuple

from minispec.engine.request import Request
from minispec.kvcache.blocks import BlockPool

SCORING_TOKENS = 256  # in a step: scoring a prompt takes a row of logits for each token
SHORT_CATCH_UP = 8  # up to this many uncomputed committed tokens count as decoding


class Work(NamedTuple):
    """Compute positions `start` to `end` of a request."""

    request: Request
    start: int
    end: int

    @property
    def num_picks(self) -> int:
        """How many of the last positions choose a next token."""
        request = self.request
        if self.end < request.length:
            return 0
        return 1 if request.drafting else 1 + len(request.proposal)


class Scheduler:
    """First come, first served. When blocks run out, the youngest request gives its own up."""

    def __init__(self, pool: BlockPool, max_seqs: int, max_tokens: int) -> None:
        self.pool = pool
        self.max_seqs = max_seqs
        self.max_tokens = max_tokens
        # Ordered sets, oldest first.
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # these own no blocks
        self.running: dict[Request, None] = {}
        self.paused: dict[Request, None] = {}  # these keep their KV until it is needed elsewhere
        self.rival: Scheduler | None = None  # shares the pool; each can claim half
        self.preemptions = 0

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def num_decoding(self) -> int:
        return sum(request.decoding for request in self.running)

    def add(self, request: Request) -> None:
        """Queue a new request, or resume a paused one."""
        self.paused.pop(request, None)
        if request.table.blocks:
            self.running[request] = None
        else:
            self.running.pop(request, None)
            self.waiting[request] = None

    def pause(self, request: Request) -> None:
        self._unlist(request)
        if request.table.blocks:
            self.paused[request] = None

    def remove(self, request: Request) -> None:
        self._unlist(request)
        request.table.rollback(0)

    def schedule(self, max_prefill_tokens: int | None = None) -> list[Work]:
        """Allocate blocks for the next step. Requests that are only catching up share a limit."""
        work: list[Work] = []
        budget = self.max_tokens
        prefill, scoring = max_prefill_tokens or budget, SCORING_TOKENS
        preemptions = self.preemptions
        queue = [request for request in reversed(self.running) if not request.held]
        while budget and len(work) < self.max_seqs:
            if queue:
                request = queue.pop()
                if request not in self.running:
                    continue
            elif prefill and self.preemptions == preemptions and self._admit():
                request = next(reversed(self.running))
            else:
                break
            catching_up = len(request.tokens) - request.table.computed > SHORT_CATCH_UP
            share = max(1, budget - len(queue))  # leave a token for each running request to come
            share = share if request.scored is None else min(share, scoring)
            if item := self._fit(request, min(share, prefill) if catching_up else share):
                work.append(item)
                count = item.end - item.start
                budget -= count
                prefill -= count if catching_up else 0
                scoring -= 0 if request.scored is None else count
        return work

    def _admit(self) -> bool:
        """Start the oldest waiting request if all that it has so far fits."""
        if not self.waiting or len(self.running) >= self.max_seqs:
            return False
        request = next(iter(self.waiting))
        # The last token is always computed, for its logits, and so is every token to be scored.
        limit = len(request.tokens) if request.scored is None else request.scored
        request.table.reuse_prefix(request.tokens, limit - 1)
        if not self._make_room(request, request.length):
            request.table.rollback(0)
            return False
        request.table.grow(request.length)
        if request.cached_tokens is None:
            request.cached_tokens = request.table.computed
        del self.waiting[request]
        self.running[request] = None
        return True

    def _fit(self, request: Request, budget: int) -> Work | None:
        start = request.table.computed
        end = min(request.length, start + budget)
        if not request.drafting:  # verify only the drafts that fit, and evict nobody for them
            capacity = (len(request.table.blocks) + self.pool.num_free) * self.pool.block_size
            del request.proposal[max(0, min(end, capacity) - len(request.tokens)) :]
            end = min(end, request.length)
        while not self._make_room(request, end):
            youngest = next(reversed(self.running))
            self._preempt(youngest)
            if youngest is request:
                return None
        request.table.grow(end)
        return Work(request, start, end) if end > start else None

    def _make_room(self, request: Request, length: int) -> bool:
        """Free blocks from a rival that holds more than its half, and from paused requests."""
        while (missing := request.table.missing(length)) > self.pool.num_free:
            # An oldest request that needs more than half may take the rest, or it would never end.
            oldest = next(iter(self.running), request) is request
            large = len(request.table.blocks) + missing > self.pool.num_blocks // 2
            if self.rival and self.rival._give_way(fully=oldest and large):
                continue
            if not self.paused:
                return False
            self.remove(next(iter(self.paused)))
        return True

    def _give_way(self, fully: bool) -> bool:
        held = sum(len(request.table.blocks) for request in (*self.running, *self.paused))
        if not fully and held <= self.pool.num_blocks // 2:
            return False
        if self.paused:
            self.remove(next(iter(self.paused)))
        elif len(self.running) > (0 if fully else 1):
            self._preempt(next(reversed(self.running)))
        else:
            return False
        return True

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        request.proposal, request.held = [], False
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
        self.preemptions += 1

    def _unlist(self, request: Request) -> None:
        for group in (self.waiting, self.running, self.paused):
            group.pop(request, None)
