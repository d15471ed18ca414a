"""The drafter's state for one of a target's requests, and its reconciliation with the target."""

from collections.abc import Iterator, Sequence

from minispec.api.drafts import Draft
from minispec.api.params import SamplingParams
from minispec.engine.request import Request
from minispec.engine.sampling.sampler import Sampler
from minispec.kvcache.table import BlockTable
from minispec.net.messages import Reply, Settings, Status, Update, Wanted
from minispec.spec.drafter.branches import Branches
from minispec.spec.drafter.compress import Window, choose_window
from minispec.spec.drafter.guide import Guide

READING_TOKENS = 64  # with more than this left to read, a session tells its target not to wait

Key = tuple[str, int]  # a target's id, and its number for the session


class Session(Request):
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
        self.vocab_size = vocab_size  # the ids that both models have
        self.committed: list[int] = []
        self.window = Window()
        self.guesses: list[Draft] = []
        self.round = -1
        self.ahead = 0
        self.verifying: int | None = None  # set if it is to prepare for several outcomes
        self.tree: Wanted | None = None  # set if its target verifies trees
        self.laying_tree = False  # the target waits for that tree now
        self.branches: Branches | None = None
        self.guide: Guide | None = None
        self.increments = False  # its target needs each guess only once in a round
        self.touched_s = 0.0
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
        """Whether it needs ordinary steps. With branches to come, those only lay their trunk."""
        if self.verifying is None:
            return len(self.guesses) < self.ahead and not self.branches
        return not self.branches and (self.unread > 1 or len(self.guesses) <= self.verifying)

    @property
    def reading(self) -> bool:
        """Whether its next guess is far off: it has much context left to read, or no memory."""
        return (self.unread > READING_TOKENS or not self.table.capacity) and self.wants_steps

    def can_apply(self, update: Update) -> bool:
        return update.keep <= len(self.committed) and update.keep + len(update.append) > 0

    def reconcile(self, update: Update, branching: bool = False, crowded: bool = False) -> None:
        """Adopt the target's tokens. Keep the KV up to the first divergence, and free the rest.

        `branching`: rows are spare for outcomes. `crowded`: a tree, too, gets only spare rows.
        """
        keep, append, first = update.keep, update.append, not self.committed
        if append and max(append) >= self.vocab_size:
            # A target with more embedding rows than we have can, rarely, commit a padding id.
            append = [token if token < self.vocab_size else 0 for token in append]
        if self.branches:
            self._leave_branches(self.branches, append if keep == len(self.committed) else [])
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

        self.verifying, verifying = None, update.verifying
        self._grown = False
        self.tree = update.tree if self.sampler.exact else None  # siblings are not drawn from q
        self.laying_tree = bool(self.tree) and verifying is None and (branching or not crowded)
        if self.laying_tree:
            self._fork()
        # Branches need room for something past the outcomes.
        if (
            branching
            and verifying is not None
            and max(len(self.guesses), 1 + verifying) < self.ahead
        ):
            self.verifying = verifying
            self._sprout(verifying)
        if self.guide:
            self._add_forced(self.guide)

    def extend(self, drafts: Iterator[Draft]) -> None:
        """Take this session's drafts from those of a step."""
        if draft := self.branches.extend(drafts) if self.branches else next(drafts):
            self.guesses.append(draft)
            self.tokens.append(draft.token)
        if self.verifying is not None:
            self._sprout(self.verifying)
        elif self.laying_tree and not self.branches:
            self._fork()
        if self.guide:
            self._add_forced(self.guide)

    def give_up_tree(self) -> None:
        """Go on with the trunk alone."""
        if self.branches:
            self._leave_branches(self.branches, [])
        self.laying_tree = False

    def reply(self) -> Reply:
        status: Status = "reading" if self.reading else "drafts"
        branches = self.branches.grown() if self.branches else []
        omitted, self._sent = self._sent, len(self.guesses) if self.increments else 0
        start, guesses = len(self.committed), self.guesses[omitted:]
        reply = Reply(self.key[1], self.round, status, start, guesses, branches, omitted)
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
        branches = Branches(self, self.guesses, self.ahead, None, self.tree)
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
        if self.branches:  # their tokens hold the slots after the trunk's
            return
        limit = self.ahead - self.laying_tree  # side paths start after a step, which adds a guess
        if self.verifying is not None:
            limit = self.verifying + 1
        forced = guide.forced(self.guesses, limit, self.vocab_size)
        self.guesses += forced
        self.tokens += [draft.token for draft in forced]

    def _sprout(self, verifying: int) -> None:
        """Start the branches, once their trunk is laid."""
        if not self.branches and not self.wants_steps:
            self.branches = Branches(self, self.guesses, self.ahead, verifying, self.tree)

    def _leave_branches(self, branches: Branches, committed: list[int]) -> None:
        """Give their slots back. If the target went down one, make that the guesses."""
        settled, self.branches = self.settled, None
        self.table.rollback(branches.first_slot)
        if taken := branches.taken(committed):
            self.table.rollback(settled + taken.at)
            self.guesses[taken.at :] = taken.guesses
            self.tokens[settled:] = [draft.token for draft in self.guesses]

    def _choose_window(self) -> None:
        fits = len(self.committed) + self.ahead <= self.max_len
        limit = self.max_len - (0 if fits else self._margin)  # room to grow before the next cut
        self.window = choose_window(len(self.committed), self._keep_ratio, limit)
        self.sampler.prompt_len = max(0, self._prompt_len - self.window.skipped)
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


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    length, limit = 0, min(len(a), len(b))
    while length < limit and a[length] == b[length]:
        length += 1
    return length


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
