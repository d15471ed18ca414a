"""The target's view of one session: what the drafter has been told, and what it has guessed."""

import math

from minispec.api.drafts import MAX_TREE_NODES, Draft, common_prefix
from minispec.engine.request import Request
from minispec.net.messages import (
    MAX_AHEAD,
    MAX_GRAMMAR_CHARACTERS,
    TRUNK,
    Branch,
    Reply,
    Settings,
    Update,
    Wanted,
)
from minispec.spec.policy.calibration import Calibration, JudgedTree
from minispec.spec.policy.matches import NO_MATCH, Context, MatchRecord
from minispec.spec.policy.plan import Offer, Plan
from minispec.spec.target.guesses import Guesses
from minispec.spec.target.paths import Chooser

SHORT_CONTEXT = 256  # tokens that a drafter reads soon enough for its first drafts to be awaited


class TargetSession:
    def __init__(self, request: Request, session_id: int, calibration: Calibration) -> None:
        self.request = request
        self.id = session_id
        self.calibration = calibration  # its drafter's
        self.round = 0
        self.drafts: list[Draft] = []  # guesses at what follows the committed tokens
        self.tree: Guesses | None = None  # those and all the others, while trees are verified
        self.rollback = True  # the drafter's last guesses were wrong, or it has made none
        self.heard = False  # the drafter has replied at least once
        self.has_read = len(request.tokens) <= SHORT_CONTEXT  # the context, or soon will have
        self.live = True  # more drafts may come
        self.overdue = False  # its drafter has left a whole pass unanswered
        self.verified_s = -math.inf
        self._told = 0  # how many committed tokens were sent
        self._ahead = 0
        self._context, self._match = Context(), NO_MATCH
        self._matched = 0  # the number of committed tokens that `_match` was sought for
        self._wanted: Wanted | None = None
        self._growing = False  # the newest reply's tree
        self._base = len(request.tokens)  # the position of drafts[0]
        self._newest = (0, False, -1, -1)  # the newest reply's round, and how far it had got
        self._trunk: list[Draft] = []  # that reply's guesses, with those that it omitted
        self._branched: Reply | None = None  # that reply, if it had branches

    def update(
        self, ahead: int, verifying: int | None = None, tree: Wanted | None = None
    ) -> Update | None:
        """What is new since the last update, if anything is."""
        tokens, told = self.request.tokens, self._told
        ahead = max(0, min(int(ahead), self.request.room, MAX_AHEAD))
        is_old = told == len(tokens) and ahead <= self._ahead and verifying is None
        if is_old and (self._wanted or not tree):
            return None
        self.round += 1
        self._told, self._ahead, self._wanted = len(tokens), ahead, tree
        settings = None if told else describe(self.request)
        new = tokens[told:]
        return Update(self.id, self.round, told, new, ahead, settings, verifying, tree)

    def offer(self, limit: int, on_demand: bool) -> Offer:
        """Up to `limit` drafts at hand.

        Under rejection sampling, a plan that saw the drafts could favour some tokens over others.
        """
        exact, room, self.tree = self.request.sampler.exact, self.request.room, None
        self._match = NO_MATCH
        limit = limit if limit < room else room
        drafts = self.drafts[:limit]
        coming = limit - len(drafts) if self.live and self.has_read else 0
        if exact:
            chances = self.calibration.chances(drafts) if drafts else []
        else:
            chances, drafts = [self.calibration.acceptance] * len(drafts), []
        return Offer(chances, coming, exact, drafts, self.rollback, self.overdue, on_demand)

    def offer_tree(self, plan: Plan, matches: MatchRecord, on_demand: bool) -> Offer:
        """The likeliest drafts at hand, as many and as deep as the plan allows."""
        request, size = self.request, min(plan.tree_nodes or 0, MAX_TREE_NODES)
        depth = max(0, min(size, int(plan.num_drafts), request.room))
        if not request.sampler.exact:
            return self.offer(depth, on_demand)
        if self.tree is None:
            self.tree = Guesses(len(request.tokens))
            self.tree.add((), self.drafts, ())
        if plan.matches and self._matched < len(request.tokens):
            self._match = self._context.match(request.tokens, depth)
            self._matched = len(request.tokens)
        chooser = Chooser(self.calibration, matches)
        drafts, parents, chances, frontier = chooser.best(self.tree, size, depth, self._match)
        reached = self.tree.trunk_depth
        unanswered = self._told < len(request.tokens) or self._newest[0] < self.round
        side_paths = frontier > 0 and (self._growing or unanswered)
        coming = max(depth - reached, int(side_paths)) if self.live and self.has_read else 0
        late = self.overdue
        return Offer(
            chances, coming, True, drafts, self.rollback, late, on_demand, parents, frontier
        )

    def judge(self, matches: MatchRecord) -> JudgedTree:
        """Before `advance`: what the newly committed tokens say of the tree."""
        assert self.tree is not None
        committed = self.request.tokens[self.tree.position :]
        return Chooser(self.calibration, matches).judge(self.tree, self._match, committed)

    def advance(self) -> None:
        """Tokens were committed. Keep the drafts that follow them, if they were guessed right."""
        reply, taken = self._branched, None
        if reply and (taken := self._branch_taken(reply)):
            fits = self._align(reply.start, self._trunk[: taken.at] + taken.guesses)
        else:
            fits = self._align(self._base, self.drafts)
        if self.tree is not None:
            self.tree.advance(self.request.tokens)
            if reply and reply.fan and taken:
                self.tree.add(self.request.tokens[reply.start :], self._trunk, [taken])
            self._match = NO_MATCH
            fits = fits or bool(self.tree)
        self.rollback = not (fits and self.heard)

    def take(self, reply: Reply) -> bool:
        """Take a reply in. False means stale: a duplicate, or overtaken by events."""
        trunk = reply.guesses
        if reply.omitted:
            if reply.round != self._newest[0] or reply.omitted > len(self._trunk):
                return False  # the reply that it builds on is lost
            trunk = self._trunk[: reply.omitted] + trunk
        size = len(reply.fan.tokens) if reply.fan else 0
        for branch in reply.branches:
            size += len(branch.guesses)
        order = (reply.round, reply.tree == "grown", len(trunk), size)
        if order <= self._newest or reply.round > self.round or reply.start > self._told:
            return False
        self._newest, self._trunk = order, trunk
        self._branched = reply if reply.branches or reply.fan else None
        self.heard = self.live = True
        self.has_read = reply.status != "reading"

        at_hand = self.drafts
        taken = self._branch_taken(reply) if self._branched else None
        fits = self._align(reply.start, trunk[: taken.at] + taken.guesses if taken else trunk)
        self._growing = reply.tree == "growing"
        if self.tree is not None:
            branches = [*reply.branches, taken] if reply.fan and taken else reply.branches
            self.tree.add(self.request.tokens[reply.start :], trunk, branches)
            fits = fits or bool(self.tree)
        # Until the drafter is told of a commit, its newest guesses decide whether it erred. After
        # that, guesses that fit are only the repair.
        if not fits or self._told < len(self.request.tokens):
            self.rollback = not fits
        if at_hand and not self.request.sampler.exact:
            self._keep(at_hand)
        return fits

    def _branch_taken(self, reply: Reply) -> Branch | None:
        """The one that the committed tokens turn into from the trunk, if there is one."""
        if not (committed := self.request.tokens[reply.start :]):
            return None
        at = common_prefix(committed, [guess.token for guess in self._trunk])
        if at == len(committed):
            return None
        if reply.fan and (at, committed[at]) in reply.fan.turns:
            return reply.fan.branch(reply.fan.turns.index((at, committed[at])))
        for branch in reply.branches:
            if (branch.base, branch.at, branch.guesses[0].token) == (TRUNK, at, committed[at]):
                return branch
        return None

    def _align(self, start: int, guesses: list[Draft]) -> bool:
        """Make the drafts what follows the committed tokens, of guesses that begin at `start`."""
        tokens = self.request.tokens
        self._base, decided = len(tokens), len(tokens) - start
        if decided and [g.token for g in guesses[:decided]] != tokens[start : start + len(guesses)]:
            self.drafts = []
            return False
        self.drafts = guesses[decided:]
        return True

    def _keep(self, at_hand: list[Draft]) -> None:
        """A drafter that lost its guesses draws anew. Those at hand stand all the same.

        Otherwise it could choose between two draws, and so bias rejection sampling.
        """
        same = [d.token for d in self.drafts[: len(at_hand)]] == [d.token for d in at_hand]
        self.drafts = at_hand + (self.drafts[len(at_hand) :] if same else [])


def describe(request: Request) -> Settings:
    sampler, params = request.sampler, request.sampler.params
    grammar = sampler.constraint.grammar.source if sampler.constraint else ""
    return Settings(
        sampler.prompt_len,
        params.temperature,
        params.top_k,
        params.top_p,
        params.min_p,
        params.presence_penalty,
        params.frequency_penalty,
        params.repetition_penalty,
        dict(params.logit_bias or {}),
        params.min_tokens,
        sorted(sampler.end_tokens) if params.min_tokens or grammar else [],
        sampler.noise_key,
        grammar if len(grammar) <= MAX_GRAMMAR_CHARACTERS else "",
        request.table.salt,
    )
