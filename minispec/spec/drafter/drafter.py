"""Drafts for sessions on an engine's model and KV pool: updates in, replies out, and no I/O."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple, cast

import numpy as np
import torch

from minispec.api.errors import RequestError
from minispec.config import DrafterConfig
from minispec.config.drafter import BRANCHES, GPU_BRANCHES
from minispec.engine import flight
from minispec.engine.core import Engine
from minispec.engine.device.transfer import Download
from minispec.engine.scheduler import SHORT_CATCH_UP, Scheduler
from minispec.engine.work import Work
from minispec.kvcache.table import BlockTable
from minispec.net.messages import Reply, Status, Update, Updates
from minispec.spec.drafter.branches import Branches, Tip
from minispec.spec.drafter.compress import AUTO_RATIO
from minispec.spec.drafter.guess import GuessBatch, guess, to_drafts
from minispec.spec.drafter.guide import Compilations, Guide
from minispec.spec.drafter.session import Key, Session
from minispec.spec.drafter.synthetic import spoil


class DraftFlight(NamedTuple):
    """A step that is launched, and whose guesses are not read yet."""

    work: list[Work]  # the items that guess
    guesses: GuessBatch | None
    download: Download
    reads_prompts: bool


class Drafter:
    """`shared` leaves half of the KV pool to the engine's own requests."""

    def __init__(self, engine: Engine, config: DrafterConfig, shared: bool = True) -> None:
        self.engine = engine
        self.config = config
        self.sessions: dict[Key, Session] = {}
        self.load: Counter[str] = Counter()  # sessions, by target
        self.counts: Counter[str] = Counter()
        self.compilations = Compilations(engine.grammars, self.counts)
        self.read_prompts = False  # in the last step
        self.rng = np.random.default_rng(engine.config.seed)
        pool, users = engine.pool, engine.scheduler
        self.scheduler = Scheduler(pool, users.max_seqs, users.max_tokens, rival=users)
        blocks = max(1, pool.num_blocks // 2) if shared else pool.num_blocks
        self.limit = max(2, min(engine.max_model_len, blocks * pool.block_size))
        usual = GPU_BRANCHES if engine.runner.asynchronous else BRANCHES
        self._max_branches = usual if config.max_branches is None else config.max_branches
        self._news: dict[Session, None] = {}  # those that owe their target a reply
        self._trees: dict[Session, None] = {}  # those whose target waits for a tree, or did
        self._refusals: list[tuple[str, Reply]] = []
        self._flying: DraftFlight | None = None

    @property
    def busy(self) -> bool:
        if self.scheduler.busy:
            return True
        spare = self.spare_rows > 0
        return any(
            session.branches and (spare or session.laying_tree) and session.branches.candidates()
            for session in self.sessions.values()
        )

    @property
    def spare_rows(self) -> int:
        """For branches, in one step. The engine's own requests leave less and less."""
        users = self.engine.scheduler
        return 2 * self._max_branches // (2 + len(users.running) + len(users.waiting))

    @property
    def branching(self) -> bool:
        """Whether there are rows enough for every session to have a branch beside its trunk."""
        return self.spare_rows >= 2 * len(self.sessions)

    def apply(
        self, target: str, message: Updates, vocab_size: int, increments: bool = False
    ) -> None:
        """Nothing is drafted here, so of several waiting updates only the latest is drafted for."""
        flying, self._flying = self._flying, None
        if flying:  # an update may take back the tokens that it reads
            self._land(flying)
        now_s, most_branching = self.engine.clock(), self.spare_rows // 2
        has_users = self.engine.scheduler.busy
        for update in message.updates:
            key = (target, update.session)
            session = self.sessions.get(key)
            if session and update.round <= session.round:
                self.counts["stale"] += 1
                continue
            if not session and update.settings:
                session = self._open(key, update, vocab_size, message.bottleneck)
                if not session:
                    continue
            if not session or not session.can_apply(update):
                self._refuse(key, update, "resync")
                continue
            session.reconcile(update, len(self.sessions) <= most_branching, has_users)
            session.touched_s, session.increments = now_s, increments
            self._news[session] = None
            if session.tree:
                self._trees[session] = None
            (self.scheduler.add if session.wants_steps else self.scheduler.pause)(session)
        for number in message.release:
            self.end((target, number))

    def step(
        self, max_prefill_tokens: int | None = None, branches: bool = True, ahead: bool = False
    ) -> bool:
        """One more guess for each session that wants one or, failing that, on the best branches.

        With `ahead`, a GPU's next step is launched before this one is read. Returns whether
        anything could run.
        """
        flying, self._flying = self._flying, None
        if not (flying := flying or self._launch_next(max_prefill_tokens, branches)):
            return False
        if ahead and self.engine.runner.asynchronous and not self._trees:
            self._flying = self._launch_behind(flying, max_prefill_tokens)
        self._land(flying)
        return True

    def replies(self) -> dict[str, list[Reply]]:
        """What each target has not heard yet. Call it after `step`, when prefix hits are known."""
        replies = defaultdict(list)
        for target, refusal in self._refusals:
            replies[target].append(refusal)
        for session in self._news:
            replies[session.key[0]].append(session.reply())
        self._refusals, self._news = [], {}
        return replies

    def end(self, key: Key) -> None:
        if session := self.sessions.pop(key, None):
            self.scheduler.remove(session)
            self._news.pop(session, None)
            self._trees.pop(session, None)
            self.load -= Counter([key[0]])

    def _launch_next(self, max_prefill_tokens: int | None, branches: bool) -> DraftFlight | None:
        work = self.scheduler.schedule(max_prefill_tokens)
        if self._trees:
            work += self._tree_work(work)
        if not work and branches:
            work = self._branch_work(self.sessions.values(), self.spare_rows)
        return self._launch(work) if work else None

    def _launch_behind(
        self, flying: DraftFlight, max_prefill_tokens: int | None
    ) -> DraftFlight | None:
        """Only for plain chains: where a tree or a grammar goes next depends on the guess."""
        rows = flight.pick_rows(flying.work, self.scheduler.running)
        sessions = cast(Collection[Session], rows)
        if not (flying.guesses and rows) or any(
            s.guide or s.verifying is not None for s in sessions
        ):
            return None
        with flight.placeholders(s for s in sessions if len(s.guesses) + 1 < s.ahead):
            if not (work := self.scheduler.schedule(max_prefill_tokens)):
                return None
            return self._launch(work, flight.feed(work, rows, flying.guesses.ranked[:, 0]))

    def _launch(self, work: list[Work], fed: torch.Tensor | None = None) -> DraftFlight:
        download = self.engine.runner.download
        reads = any(len(w.tokens) > SHORT_CATCH_UP * w.num_picks for w in work)
        logits = self.engine.compute(work, [item.num_picks for item in work], fed)
        if not (work := [item for item in work if item.num_picks]):
            return DraftFlight(work, None, download([logits]), reads)
        guesses = guess(logits, work, self.rng)
        if (rate := self.config.synthetic_acceptance) is not None:
            guesses = spoil(guesses, rate, logits.shape[1], self.rng)
        return DraftFlight(work, guesses, download(guesses), reads)

    def _land(self, flying: DraftFlight) -> None:
        self.read_prompts = flying.reads_prompts
        arrays = flying.download.wait()  # even without guesses, or steps would pile up
        if not flying.guesses:
            return
        drafts = iter(to_drafts(arrays, alternatives=self.branching or bool(self._trees)))
        self.counts["guesses"] += len(flying.guesses.ranked)
        for session in cast(list[Session], [item.request for item in flying.work]):
            if self.sessions.get(session.key) is not session:  # it ended with one row in flight
                next(drafts)
                continue
            session.extend(drafts)
            self._news[session] = None
            if not session.wants_steps:
                self.scheduler.pause(session)

    def _tree_work(self, beside: list[Work]) -> list[Work]:
        """The trees that targets wait for grow in the same pass as the chains."""
        self._trees = {session: None for session in self._trees if session.tree}
        laying = [session for session in self._trees if session.laying_tree]
        limits = self.engine.scheduler
        rows = min(
            limits.max_tokens - sum([len(item.tokens) for item in beside]),
            limits.max_picks - len(beside),
        )
        if limits.busy:  # with users of its own
            rows = min(rows, max(len(laying), self.spare_rows))
        work = self._branch_work(laying, max(0, rows))
        working = {item.request for item in work}
        stuck = [s for s in laying if s not in working and s.branches and s.branches.stuck]
        for session in stuck:
            session.give_up_tree()
            self._news[session] = None
            if session.wants_steps:
                self.scheduler.add(session)
        return work if work or beside or not stuck else self.scheduler.schedule()

    def _branch_work(self, sessions: Iterable[Session], rows: int) -> list[Work]:
        """Over these sessions, the tips that a target is likeliest to use one more guess of."""
        growing = [session.branches for session in sessions if session.branches]
        found = [(branches, tip) for branches in growing for tip in branches.candidates()]
        best: dict[Branches, list[Tip]] = defaultdict(list)
        for branches, tip in sorted(found, key=lambda pair: -pair[1].worth)[:rows]:
            best[branches].append(tip)
        work = [item for branches, tips in best.items() if (item := branches.work(tips))]
        self.counts["branch_guesses"] += sum(item.num_picks for item in work)
        return work

    def _open(self, key: Key, update: Update, vocab_size: int, bottleneck: bool) -> Session | None:
        settings = update.settings
        assert settings
        ratio = self.config.context_keep_ratio
        if ratio == "auto":
            ratio = AUTO_RATIO if bottleneck else 1.0
        pool = self.engine.pool
        held = sum([len(session.tokens) for session in self.sessions.values()])
        wanted = min(self.limit, len(update.append) * ratio)
        if (
            len(self.sessions) >= self.scheduler.max_seqs
            or held + wanted > pool.num_blocks * pool.block_size  # they would only evict each other
        ):
            self._refuse(key, update, "full")
            return None
        table = BlockTable(pool, salt=f"target {key[0]!r} {settings.cache_salt}")
        vocab_size = min(vocab_size, self.engine.vocab_size)
        try:
            session = Session(key, settings, table, vocab_size, self.limit, ratio)
        except RequestError:
            self.counts["malformed"] += 1
            return None
        if settings.grammar:
            compilation = self.compilations.start(settings.grammar, table.salt)
            session.guide = Guide(compilation, session.sampler, settings.prompt_len)
        self.sessions[key] = session
        self.load[key[0]] += 1
        return session

    def _refuse(self, key: Key, update: Update, status: Status) -> None:
        self.counts[status] += 1
        self.end(key)
        self._refusals.append((key[0], Reply(update.session, update.round, status)))
