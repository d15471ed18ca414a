"""The drafter's state for one of a target's requests, and its reconciliation with the target."""

from minispec.api.drafts import MAX_TREE_NODES, Draft, common_prefix
from minispec.api.params import SamplingParams
from minispec.engine.sampling.sampler import Sampler
from minispec.kvcache.table import BlockTable
from minispec.net.messages import MAX_AHEAD, Reply, Settings, Status, Update, Wanted
from minispec.spec.drafter.branches import Branches
from minispec.spec.drafter.compress import Window, choose_window
from minispec.spec.drafter.fan import Fan, likeliest_outcomes
from minispec.spec.drafter.guess import Guessed, Guessing
from minispec.spec.drafter.guide import Guide

READING_TOKENS = 64  # with more than this left to read, a session tells its target not to wait

Key = tuple[str, int]  # a target's id, and its number for the session


class Session(Guessing):
    """To the engine, a request that decodes plainly and now and then takes tokens back.

    Its `tokens` are the target's committed ones, less any gap, and then those of its `guesses`.
    """

    def __init__(
        self,
        key: Key,
        settings: Settings,
        table: BlockTable,
        vocab_size: int,
        limit: int,
        keep_ratio: float,
    ) -> None:
        super().__init__([], limit, _sampler(settings, vocab_size), table)
        self.key = key
        self.vocab_size = vocab_size
        self.committed: list[int] = []
        self.window, self.skipped = Window(), 0
        self.guesses: list[Draft] = []
        self.round = -1
        self.ahead = 0
        self.fan: Fan | None = None  # for the pass that its target runs now
        self.fanning = False  # that fan's rows take the place of ordinary steps
        self.tree: Wanted | None = None  # set if its target verifies trees
        self.laying_tree = False  # the target waits for that tree now
        self.branches: Branches | None = None
        self.guide: Guide | None = None
        self.increments = False  # its target needs each guess only once in a round
        self.touched_s = 0.0
        self._alternatives = False  # its guesses need them
        self._margin = limit // 4 or 1  # of the context, for guesses and for growing
        self._sent = 0  # guesses, in this round
        self._grown = False  # its tree, as said in this round
        self._prompt_len = settings.prompt_len
        self._keep_ratio = keep_ratio

    @property
    def settled(self) -> int:
        return len(self.tokens) - len(self.guesses) - self.pending

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.table.computed

    @property
    def wants_steps(self) -> bool:
        """Whether it needs ordinary steps. A fan starts with one."""
        if self.fan and self.fanning:
            return not self.fan.launched
        return len(self.guesses) < self.ahead and not self.branches

    @property
    def reading(self) -> bool:
        """Whether its next guess is far off: it has much context left to read, or no memory."""
        return (self.unread > READING_TOKENS or not self.table.capacity) and self.wants_steps

    def can_apply(self, update: Update) -> bool:
        return update.keep <= len(self.committed) and update.keep + len(update.append) > 0

    def reconcile(
        self, update: Update, outcomes: int = 0, lays_trees: bool = True, depth: int = MAX_AHEAD
    ) -> None:
        """Adopt the target's tokens. Keep the KV up to the first divergence, and free the rest.

        It may prepare for so many `outcomes` of its target's pass, with up to `depth` guesses each.
        """
        keep, append, first = update.keep, update.append, not self.committed
        if append and max(append) >= self.vocab_size:
            # A target with more embedding rows than we have can, rarely, commit a padding id.
            append = [token if token < self.vocab_size else 0 for token in append]
        self._follow(append if keep == len(self.committed) else [])
        self.committed[keep:] = append
        if self.guide:
            self.guide.follow(self.committed, keep)
        self.round, self.ahead, self._sent = update.round, min(update.ahead, self._margin), 0

        head, skipped = self.window
        too_long = len(self.committed) - skipped + self.ahead > self.max_len
        if first or too_long or (skipped and keep <= head + skipped):
            self._choose_window()
        else:
            self._replace(keep - skipped, append)

        self._grown = False
        self.tree = update.tree if self.sampler.exact else None  # siblings are not drawn from q
        self.laying_tree = bool(self.tree) and update.verifying is None and lays_trees
        if self.laying_tree:
            self._fork()
        if self.guide:
            self._add_forced(self.guide)
        if outcomes and update.verifying is not None and self.sampler.exact:
            self._alternatives = True
            self._plan_fan(update.verifying, outcomes, depth)

    def extend(self, guessed: Guessed, first: int, end: int) -> None:
        """Take these rows of a step."""
        draft: Draft | None
        if self.branches:
            draft = self.branches.extend([guessed.draft(row) for row in range(first, end)])
        else:
            draft = guessed.draft(first, self._alternatives or bool(self.tree))
        if self.fan and self.fanning:
            self.fan.land(guessed, first, end, alternatives=bool(self.tree))
            draft = draft if len(self.guesses) < self.ahead else None
        if draft:
            self.guesses.append(draft)
            self.tokens.append(draft.token)
        if self.fanning:
            self.end_fan()
        elif self.laying_tree and not self.branches:
            self._fork()
        if self.guide:
            self._add_forced(self.guide)

    def end_fan(self, early: bool = False) -> None:
        """Once its last step is read, give its slots back. Its guesses stay for the outcome."""
        assert self.fan
        if early:
            self.fan.steps = self.fan.launched
        if self.fan.launched == self.fan.steps and not self.fan.in_flight:
            self.fanning = False
            if self.fan.launched:
                self.table.rollback(min(self.fan.first_slot, len(self.tokens) - 1))

    def give_up_tree(self) -> None:
        """Go on with the trunk alone."""
        self._follow([])
        self.laying_tree = False

    def reply(self) -> Reply:
        status: Status = "reading" if self.reading else "drafts"
        branches = self.branches.grown() if self.branches else []
        omitted, self._sent = self._sent, len(self.guesses) if self.increments else 0
        start, guesses = len(self.committed), self.guesses[omitted:]
        reply = Reply(self.key[1], self.round, status, start, guesses, branches, omitted)
        if self.fan:
            reply.fan = self.fan.for_reply()
        if self.tree:
            self._grown = self._grown or not self._tree_grows(self.tree)
            reply.tree = "grown" if self._grown else "growing"
        return reply

    def _tree_grows(self, tree: Wanted) -> bool:
        """Whether more of it is to come. The trunk may go on past it, as a continuation."""
        if not self.laying_tree:
            return False
        if self.branches:
            return any(len(tip.path) < tree.depth for tip in self.branches.candidates())
        return self.wants_steps and (len(self.guesses) < tree.depth or self.unread > 1)

    def _fork(self) -> None:
        """Start the side paths of a tree. Until one is worth it, ordinary steps are cheaper."""
        assert self.tree
        branches = Branches(self, self.guesses, self.ahead, self.tree)
        if not branches.has_side_paths:
            return
        if self.unread == 1:
            self.branches = branches
        else:  # the step that catches up makes a guess too
            extra = max(0, len(self.guesses) - self.ahead + 1)
            del self.tokens[len(self.tokens) - extra :], self.guesses[len(self.guesses) - extra :]
            self.table.rewrite(len(self.tokens) - 1)

    def _add_forced(self, guide: Guide) -> None:
        """What the grammar forces needs no step of its own: the next one reads it all."""
        if self.branches or self.fanning:  # their tokens hold the slots after the trunk's
            return
        limit = self.ahead - self.laying_tree  # side paths start after a step, which adds a guess
        forced = guide.forced(self.guesses, limit, self.vocab_size)
        self.guesses += forced
        self.tokens += [draft.token for draft in forced]

    def _plan_fan(self, verifying: int, most: int, depth: int) -> None:
        """It needs the guesses that are being verified, and room for some past the outcome."""
        steps = min(self.ahead - verifying, depth)
        if len(self.guesses) >= verifying and steps > 1 and self.unread <= READING_TOKENS:
            most = min(most, (MAX_TREE_NODES - len(self.guesses)) // steps - 1)
            if outcomes := likeliest_outcomes(self.guesses, verifying, most):
                self.fan, self.fanning = Fan(self, self.guesses, outcomes, steps), True

    def _follow(self, committed: list[int]) -> None:
        """Leave any branches. If the target went down one, make that the guesses."""
        if not (ways := self.fan or self.branches):
            return
        if self.fanning or self.branches:
            self.table.rollback(ways.first_slot)
        settled, self.fan, self.fanning, self.branches = self.settled, None, False, None
        if taken := ways.taken(committed):
            at, guesses = taken
            self.guesses[at:] = guesses
            self.table.rollback(settled + at)
            self.tokens[settled:] = [draft.token for draft in self.guesses]

    def _choose_window(self) -> None:
        fits = len(self.committed) + self.ahead <= self.max_len
        limit = self.max_len - (0 if fits else self._margin)  # room to grow before the next cut
        self.window = choose_window(len(self.committed), self._keep_ratio, limit)
        self.skipped = self.window.skipped
        self.sampler.prompt_len = max(0, self._prompt_len - self.skipped)
        self._replace(0, self.window.apply(self.committed))

    def _replace(self, keep: int, committed: list[int]) -> None:
        """The settled tokens are now the first `keep`, followed by these."""
        tokens, settled, end = self.tokens, self.settled, keep + len(committed)
        if keep < settled and self.sampler.history:
            self.sampler.history.forget()
        if end >= settled and tokens[keep:end] == committed:  # the guesses were right so far
            del self.guesses[: end - settled]
            valid = len(tokens)
        else:
            valid = keep + common_prefix(tokens[keep:end], committed)
            tokens[keep:] = committed
            self.guesses.clear()
        self.table.rewrite(valid if valid < len(tokens) else valid - 1)  # the last yields logits


def _sampler(settings: Settings, vocab_size: int) -> Sampler:
    """Raises RequestError for settings out of range."""
    params = SamplingParams(
        temperature=settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        min_p=settings.min_p,
        presence_penalty=settings.presence_penalty,
        frequency_penalty=settings.frequency_penalty,
        repetition_penalty=settings.repetition_penalty,
        logit_bias={token: b for token, b in settings.logit_bias.items() if token < vocab_size},
        min_tokens=settings.min_tokens,
        max_tokens=None,
    )
    end_tokens = [token for token in settings.end_tokens if token < vocab_size]
    shared = settings.noise_key is not None
    return Sampler(params, settings.prompt_len, end_tokens, settings.noise_key or 0, shared)
