"""The target's view of one session: what the drafter has been told, and what it has guessed."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from minispec.engine.proposer import Outcome
from minispec.engine.request import Draft, Request
from minispec.net.messages import Guess, Reply, Settings, Update
from minispec.spec.auto import Offer
from minispec.spec.calibration import Calibration

Q_TOLERANCE = 1e-4
SHORT_CONTEXT = 256  # tokens that a drafter reads soon enough for its first drafts to be awaited


class Repair(NamedTuple):
    """Drafts asked for from scratch. The time until they arrive is measured."""

    round: int
    asked_s: float
    num_drafts: int

    def answered_by(self, reply: Reply) -> bool:
        return reply.round >= self.round and len(reply.guesses) >= self.num_drafts


class Mirror:
    def __init__(self, request: Request, session: int) -> None:
        self.request = request
        self.session = session
        self.round = 0
        self.drafts: list[Draft] = []  # guesses at what follows the committed tokens
        self.rollback = True  # the drafter's last guesses were wrong, or it has made none
        self.heard = False  # the drafter has replied at least once
        self.reading = False  # it is still catching up with the context
        self.verified_s = -math.inf
        self.repair: Repair | None = None  # being timed
        self._told = 0  # how many committed tokens were sent
        self._ahead = 0
        self._base = len(request.tokens)  # the position of drafts[0]
        self._newest = (0, -1)  # round and size of the newest reply

    @property
    def has_read(self) -> bool:
        """Whether the drafter has read the context, or soon will have."""
        return not self.reading and (self.heard or len(self.request.tokens) <= SHORT_CONTEXT)

    def update(self, ahead: int, verifying: int | None = None) -> Update | None:
        """What is new since the last update, if anything is."""
        tokens, ahead = self.request.tokens, max(0, min(ahead, self.request.room))
        if self._told == len(tokens) and ahead <= self._ahead and verifying is None:
            return None
        self.round += 1
        settings = None if self._told else describe(self.request)
        update = Update(
            self.session, self.round, self._told, tokens[self._told :], ahead, settings, verifying
        )
        self._told, self._ahead = len(tokens), ahead
        return update

    def offer(self, num_drafts: int, calibration: Calibration, more: bool) -> Offer:
        """The drafts at hand, as a schedule sees them. `more`: whether a wait could add any."""
        exact, limit = self.request.sampler.exact, max(0, min(num_drafts, self.request.room))
        chances = [calibration.chance(draft, exact) for draft in self.drafts[:limit]]
        return Offer(chances, limit - len(chances) if more else 0, exact)

    def advance(self, outcome: Outcome, calibration: Calibration) -> None:
        """Tokens were committed: learn from the verdict, and keep the guesses that follow them."""
        exact = self.request.sampler.exact
        calibration.record(self.drafts, outcome.drafted, outcome.accepted, exact)
        self.rollback = not self.heard
        self._align(self._base, self.drafts)

    def take(self, reply: Reply, vocab_size: int) -> Literal["stale", "malformed"] | None:
        """Take a reply in, or say why not. A duplicate, or one overtaken by events, is stale."""
        guesses = _way_taken(reply, self.request.tokens)
        if not well_formed(guesses, vocab_size):
            return "malformed"
        order = (reply.round, len(reply.guesses) + sum(len(b.guesses) for b in reply.branches))
        if order <= self._newest or reply.round > self.round or reply.start > self._told:
            return "stale"
        self._newest, self.heard, self.reading = order, True, reply.status == "reading"
        drafts = [Draft(g.token, g.q_ids, g.q_probs, g.confidence) for g in guesses]
        pending, fits = self.drafts, self._align(reply.start, drafts)
        if pending and not self.request.sampler.exact:
            # A drafter that lost its guesses draws anew. Whether we waited to hear of that may
            # depend on the drafts at hand, so dropping them would bias rejection sampling.
            same = [d.token for d in self.drafts[: len(pending)]] == [d.token for d in pending]
            self.drafts = pending + (self.drafts[len(pending) :] if same else [])
        return None if fits else "stale"

    def _align(self, start: int, drafts: list[Draft]) -> bool:
        tokens = self.request.tokens
        decided = tokens[start : start + len(drafts)]
        fits = all(draft.token == token for draft, token in zip(drafts, decided, strict=False))
        self.drafts = drafts[len(decided) :] if fits else []
        # Until the drafter is told of the commit, its newest guesses decide; after that, a reply
        # that fits is only the repair.
        self.rollback = not fits or (
            self.rollback and not (self.heard and self._told < len(tokens))
        )
        self._base = len(tokens)
        return fits


def _way_taken(reply: Reply, tokens: list[int]) -> list[Guess]:
    """The guesses along the branch that the committed tokens turn into, or else the trunk's."""
    for branch in reply.branches:
        way = [guess.token for guess in (*reply.guesses[: branch.at], branch.guesses[0])]
        if tokens[reply.start : reply.start + len(way)] == way:
            return reply.guesses[: branch.at] + branch.guesses
    return reply.guesses


def describe(request: Request) -> Settings:
    sampler, params = request.sampler, request.sampler.params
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
        sorted(sampler.end_tokens) if params.min_tokens else [],
        sampler.noise_key,
    )


def well_formed(guesses: Sequence[Guess], vocab_size: int) -> bool:
    """Every id is in the vocabulary, and every q is a distribution that allows its token."""
    for guess in guesses:
        ids, probs = guess.q_ids, guess.q_probs
        if guess.token >= vocab_size or len(ids) != len(probs):
            return False
        if ids and not (
            max(ids) < vocab_size
            and len(set(ids)) == len(ids)
            and abs(sum(probs) - 1) < Q_TOLERANCE
            and guess.token in ids
            and probs[ids.index(guess.token)] > 0
        ):
            return False
    return True
