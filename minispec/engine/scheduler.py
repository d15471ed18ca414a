"""Decides which tokens the next step computes, under a token budget and the free blocks."""

from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass

from minispec.engine.request import Request
from minispec.engine.work import Work, verifying
from minispec.kvcache.blocks import BlockPool

SCORING_TOKENS = 256  # in a step: scoring a prompt takes a row of logits for each token
CACHED_TOKENS = 2**17  # found in a step: they cost no pass, but each block is hashed and looked up
SHORT_CATCH_UP = 8  # up to this many uncomputed committed tokens count as decoding


@dataclass(slots=True)
class StepBudget:
    """What is left of a step."""

    tokens: int
    prefill: int  # of those, for requests that have much to catch up with
    drafts: int
    scoring: int = SCORING_TOKENS
    cached: int = CACHED_TOKENS

    @property
    def admits(self) -> bool:
        return self.tokens > 0 and self.prefill > 0 and self.cached > 0


class Scheduler:
    """First come, first served. When blocks run out, the youngest request gives its own up."""

    def __init__(
        self,
        pool: BlockPool,
        max_seqs: int,
        max_tokens: int,
        max_picks: int | None = None,
        rival: "Scheduler | None" = None,
    ) -> None:
        """A `rival` is another queue over the same pool. Each of the two can claim half of it."""
        self.pool = pool
        self.max_seqs = max_seqs
        self.max_tokens = max_tokens
        self.max_picks = max_picks or max_tokens
        # Ordered sets, oldest first.
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # these own no blocks
        self.running: dict[Request, None] = {}
        self.paused: dict[Request, None] = {}  # these keep their KV until it is needed elsewhere
        self.preemptions = 0
        self._rival = rival
        if rival:
            rival._rival = self

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def max_drafts(self) -> int:
        return self.max_picks - self.max_seqs

    @property
    def num_decoding(self) -> int:
        return sum([request.decoding for request in self.running])

    def add(self, request: Request) -> None:
        """Queue a new request, or resume a paused one."""
        self.paused.pop(request, None)
        if request.table.blocks:
            self.running[request] = None
        else:
            self.running.pop(request, None)
            self.waiting[request] = None

    def pause(self, request: Request) -> None:
        if request.table.capacity:
            self.running.pop(request, None)
            self.paused[request] = None
        else:
            self._unlist(request)

    def remove(self, request: Request) -> None:
        self._unlist(request)
        request.table.rollback(0)

    def schedule(
        self, max_prefill_tokens: int | None = None, without: Container[Request] = ()
    ) -> list[Work]:
        """The next step: the running requests in order, then as many waiting ones as fit."""
        crowded = self._reserve_committed()
        ready = [request for request in self.running if request not in without]
        prefill = max_prefill_tokens or self.max_tokens
        budget = StepBudget(self.max_tokens, prefill, self.max_drafts)
        work = []
        for index, request in enumerate(ready[: budget.tokens], 1):
            # Leave a token for each request to come.
            if item := self._spend(budget, request, budget.tokens - (len(ready) - index)):
                work.append(item)
        while not crowded and budget.admits and (admitted := self._admit()):
            budget.cached -= admitted.table.computed
            if item := self._spend(budget, admitted, budget.tokens):
                work.append(item)
        return work

    def _reserve_committed(self) -> bool:
        """Get blocks for the committed tokens, before any draft. Returns whether that preempted."""
        preemptions = self.preemptions
        for request in [r for r in self.running if len(r.tokens) > r.table.capacity]:
            while request in self.running and not self._make_room(request):
                self._preempt(next(reversed(self.running)))
            if request in self.running:
                request.table.grow(len(request.tokens))
        return self.preemptions > preemptions

    def _spend(self, budget: StepBudget, request: Request, share: int) -> Work | None:
        """Give a request up to `share` tokens, and at least one unless it is reading a prompt."""
        start, length = request.table.computed, len(request.tokens)
        if request.proposal:
            count = len(request.proposal)
            if count >= share or count > budget.drafts or length + count > request.table.capacity:
                self._fit_drafts(request, min(share - 1, budget.drafts))
            budget.drafts -= len(request.proposal)
            budget.tokens -= len(request.proposal) + 1
            return verifying(request)
        if length - start == 1 and request.scored is None:
            budget.tokens -= 1
            return Work(request, start, length, request.tokens[start:], 1)
        count = min(length - start, max(1, share))
        if request.scored is not None:
            count = min(count, budget.scoring)
        if length - start > SHORT_CATCH_UP:
            count = min(count, budget.prefill)
            budget.prefill -= count
        if request.scored is not None:
            budget.scoring -= count
        budget.tokens -= count
        end = start + count
        return (
            Work(request, start, end, request.tokens[start:end], int(end == length))
            if count
            else None
        )

    def _fit_drafts(self, request: Request, limit: int) -> None:
        """Cut a proposal to the limit and the free blocks. Nobody is evicted for drafts."""
        table, length = request.table, len(request.tokens)
        capacity = table.capacity + self.pool.num_free * self.pool.block_size
        del request.proposal[max(0, min(limit, capacity - length)) :]
        table.grow(length + len(request.proposal))

    def _admit(self) -> Request | None:
        """Start the oldest waiting request if all that it has so far fits."""
        if not self.waiting or len(self.running) >= self.max_seqs:
            return None
        request = next(iter(self.waiting))
        request.proposal, request.parents = [], []  # whatever a proposer did while it waited
        # The last token is always computed, for its logits, and so is every token to be scored.
        limit = len(request.tokens) if request.scored is None else request.scored
        request.table.reuse_prefix(request.tokens, min(limit - 1, request.settled))
        if not self._make_room(request):
            request.table.rollback(0)
            return None
        request.table.grow(len(request.tokens))
        if request.cached_tokens is None:
            request.cached_tokens = request.table.computed
        del self.waiting[request]
        self.running[request] = None
        return request

    def _make_room(self, request: Request) -> bool:
        """Free blocks from a rival that holds more than its half, and from paused requests."""
        while (missing := request.table.missing(len(request.tokens))) > self.pool.num_free:
            # An oldest request that needs more than half may take the rest, or it would never end.
            oldest = next(iter(self.running), request) is request
            large = len(request.table.blocks) + missing > self.pool.num_blocks // 2
            if self._rival and self._rival._give_way(fully=oldest and large):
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
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
        self.preemptions += 1

    def _unlist(self, request: Request) -> None:
        for group in (self.waiting, self.running, self.paused):
            group.pop(request, None)
