"""The drafter's state for one of a target's requests, and its reconciliation with the target."""

from collections.abc import Sequence

from minispec.engine.request import Draft, Request
from minispec.engine.sampling import Sampler
from minispec.kvcache.table import BlockTable
from minispec.net.messages import MAX_BRANCHES, Branch, Guess, Reply, Settings, Status, Update
from minispec.params import SamplingParams
from minispec.spec.drafter.branches import Tree
from minispec.spec.drafter.compress import Window, choose_window


class Session:
    """Its request holds the committed tokens, less any gap, and the guesses as its proposal."""

    def __init__(
        self,
        number: int,
        settings: Settings,
        table: BlockTable,
        vocab_size: int,
        limit: int,
        keep_ratio: float,
    ) -> None:
        self.number = number
        self.vocab_size = vocab_size  # the ids that both models have
        self.round = -1
        self.ahead = 0
        self.verifying: int | None = None  # set if it is to prepare for several outcomes
        self.tree: Tree | None = None
        self.touched_s = 0.0
        self.committed: list[int] = []
        self.window = Window()
        self.request = Request([], limit, _sampler(settings, vocab_size), table, drafting=True)
        self._prompt_len = settings.prompt_len
        self._keep_ratio = keep_ratio

    @property
    def wants_drafts(self) -> bool:
        """Whether it needs ordinary steps. With a tree to come, those only lay its trunk."""
        request = self.request
        if self.verifying is None:
            return len(request.proposal) < self.ahead
        behind = request.table.computed < request.length - 1
        return not self.tree and (behind or len(request.proposal) <= self.verifying)

    @property
    def unread(self) -> int:
        return len(self.request.tokens) - self.request.table.computed

    def can_apply(self, update: Update) -> bool:
        return update.keep <= len(self.committed) and update.keep + len(update.append) > 0

    def reconcile(self, update: Update, branching: bool = False) -> None:
        """Adopt the target's tokens. Keep the KV up to the first divergence, and free the rest."""
        request, window, first = self.request, self.window, not self.committed
        # A target with more embedding rows than we have can, rarely, commit a padding id.
        append = [token if token < self.vocab_size else 0 for token in update.append]
        if self.tree and update.keep == len(self.committed):
            self.tree.follow(append)
        self.committed[update.keep :] = append
        margin = max(1, request.max_len // 4)
        self.round, self.ahead = update.round, min(update.ahead, margin)
        too_long = len(self.committed) - window.skipped + self.ahead > request.max_len
        if first or too_long or (window.skipped and update.keep <= window.head + window.skipped):
            fits = len(self.committed) + self.ahead <= request.max_len
            limit = request.max_len - (0 if fits else margin)  # room to grow before the next cut
            self.window = choose_window(len(self.committed), self._keep_ratio, limit)
            request.sampler.prompt_len = max(0, self._prompt_len - self.window.skipped)
            self._replace(0, self.window.apply(self.committed))
        else:
            self._replace(update.keep - window.skipped, append)
        self.tree, self.verifying = None, update.verifying if branching else None
        if max(len(request.proposal), 1 + (update.verifying or 0)) >= self.ahead:
            self.verifying = None  # no room for anything past the outcomes

    def plant(self) -> None:
        """Start the tree, if one is wanted and its trunk is laid."""
        if self.verifying is not None and not self.tree and not self.wants_drafts:
            self.tree = Tree(self.request, self.verifying, self.ahead)

    def reply(self, reading: bool) -> Reply:
        grown = [b for b in (self.tree.branches if self.tree else ()) if b.slots][:MAX_BRANCHES]
        branches = [Branch(branch.at, _guesses(branch.drafts)) for branch in grown]
        status: Status = "reading" if reading else "drafts"
        return Reply(
            self.number,
            self.round,
            status,
            len(self.committed),
            _guesses(self.request.proposal),
            branches,
        )

    def _replace(self, keep: int, tokens: list[int]) -> None:
        request = self.request
        same = common_prefix(request.slice(keep, request.length), tokens)
        grown = keep + len(tokens) - len(request.tokens)
        if keep < len(request.tokens):
            request.sampler.forget()
        request.tokens[keep:] = tokens
        if same == len(tokens) and grown >= 0:  # the guesses were right so far
            del request.proposal[:grown]
            valid = request.length
        else:
            request.proposal.clear()
            valid = keep + same
        request.table.rewrite(min(valid, request.length - 1))  # the last token yields the logits


def _guesses(drafts: Sequence[Draft]) -> list[Guess]:
    return [Guess(d.token, list(d.q_ids), list(d.q_probs), d.confidence) for d in drafts]


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))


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
    return Sampler(params, settings.prompt_len, end_tokens, settings.noise_key)
