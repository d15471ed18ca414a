"""Drafts for sessions on an engine's model and KV pool: updates in, replies out, and no I/O."""

from collections import Counter, defaultdict

import torch

from minispec.config import DrafterConfig
from minispec.engine.batch import Batch
from minispec.engine.core import Engine
from minispec.engine.request import Draft, Request
from minispec.engine.scheduler import Scheduler
from minispec.errors import RequestError
from minispec.kvcache.table import BlockTable
from minispec.net.messages import Reply, Status, Update, Updates
from minispec.spec.drafter.branches import Branch
from minispec.spec.drafter.compress import AUTO_RATIO
from minispec.spec.drafter.guess import Row, guess
from minispec.spec.drafter.session import Session

READING_TOKENS = 64  # with more than this left to read, a session tells its target not to wait

Key = tuple[str, int]  # a target's id, and its number for the session


class Drafter:
    """`shared` leaves half of the KV pool to the engine's own requests."""

    def __init__(self, engine: Engine, config: DrafterConfig, shared: bool = True) -> None:
        self.engine = engine
        self.config = config
        self.sessions: dict[Key, Session] = {}
        self.load: Counter[str] = Counter()  # sessions, by target
        self.counts: Counter[str] = Counter()
        self.generator = torch.Generator()
        self.generator.seed()
        pool, users = engine.pool, engine.scheduler
        self.scheduler = Scheduler(pool, users.max_seqs, users.max_tokens)
        self.scheduler.rival, users.rival = users, self.scheduler
        blocks = max(1, pool.num_blocks // 2) if shared else pool.num_blocks
        self.limit = max(2, min(engine.max_model_len, blocks * pool.block_size))
        self._keys: dict[Request, Key] = {}
        self._news: dict[Key, None] = {}  # the sessions that owe their target a reply
        self._refusals: list[tuple[str, Reply]] = []

    @property
    def busy(self) -> bool:
        return self.scheduler.busy or bool(self._best_branches())

    @property
    def spare_rows(self) -> int:
        """For branches, in one step. The engine's own requests leave less and less."""
        users = self.engine.scheduler
        return 2 * self.config.max_branches // (2 + len(users.running) + len(users.waiting))

    def apply(self, target: str, message: Updates, vocab_size: int) -> None:
        """Nothing is drafted here, so of several waiting updates only the latest is drafted for."""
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
            session.reconcile(update, branching=self.spare_rows >= 2 * len(self.sessions))
            session.touched_s = self.engine.clock()
            self._news[key] = None
            self._schedule(session)
        for number in message.release:
            self.end((target, number))

    @torch.inference_mode()
    def step(self, max_prefill_tokens: int | None = None) -> bool:
        """One more guess for each session that wants one. Returns whether anything could run."""
        if not (work := self.scheduler.schedule(max_prefill_tokens)):
            return False
        counts = [item.num_picks for item in work]
        logits = self.engine.compute(work, counts)
        requests = [item.request for item in work if item.num_picks]
        sessions = [self.sessions[self._keys[request]] for request in requests]
        drafts = (
            self._guess(logits, [(s, s.request.proposal) for s in sessions]) if sessions else []
        )
        for session, draft in zip(sessions, drafts, strict=True):
            session.request.proposal.append(draft)
            self._schedule(session)
        return True

    @torch.inference_mode()
    def branch(self) -> bool:
        """One more guess on each of the best branches. Returns whether any could grow."""
        batch, growing = Batch(), []
        for session, branches in self._best_branches().items():
            if (tree := session.tree) and tree.add_to(batch, branches):
                growing += [(session, tree, branch) for branch in branches]
        if not growing:
            return False
        rows: list[Row] = [(session, tree.path(branch)) for session, tree, branch in growing]
        drafts = self._guess(self.engine.runner.forward(batch), rows)
        for (_, tree, branch), draft in zip(growing, drafts, strict=True):
            tree.extend(branch, draft)
        self.counts["branch_guesses"] += len(drafts)
        return True

    def replies(self) -> dict[str, list[Reply]]:
        """What each target has not heard yet. Call it after `step`, when prefix hits are known."""
        replies = defaultdict(list)
        for target, refusal in self._refusals:
            replies[target].append(refusal)
        for key in self._news:
            replies[key[0]].append(self.sessions[key].reply(self.is_reading(self.sessions[key])))
        self._refusals, self._news = [], {}
        return replies

    def is_reading(self, session: Session) -> bool:
        """Whether its next guess is far off: it has much context left to read, or no memory."""
        far_off = session.unread > READING_TOKENS or not session.request.table.blocks
        return session.wants_drafts and far_off

    def end(self, key: Key) -> None:
        if session := self.sessions.pop(key, None):
            self.scheduler.remove(session.request)
            del self._keys[session.request]
            self._news.pop(key, None)
            self.load -= Counter([key[0]])

    def _guess(self, logits: torch.Tensor, rows: list[Row]) -> list[Draft]:
        drafts, rate = guess(logits, rows, self.generator), self.config.synthetic_acceptance
        self._news.update({self._keys[session.request]: None for session, _ in rows})
        self.counts["guesses"] += len(rows)
        if rate is None:
            return drafts
        right = (torch.rand(len(rows), generator=self.generator) < rate).tolist()
        return [
            Draft(draft.token if kept else (draft.token + 1) % session.vocab_size, confidence=rate)
            for draft, kept, (session, _) in zip(drafts, right, rows, strict=True)
        ]

    def _best_branches(self) -> dict[Session, list[Branch]]:
        """Over all the trees, those that a target is likeliest to use one more guess of."""
        found = [(s, b) for s in self.sessions.values() if s.tree for b in s.tree.candidates()]
        best = defaultdict(list)
        for session, branch in sorted(found, key=lambda pair: -pair[1].worth)[: self.spare_rows]:
            best[session].append(branch)
        return best

    def _schedule(self, session: Session) -> None:
        session.plant()
        (self.scheduler.add if session.wants_drafts else self.scheduler.pause)(session.request)

    def _open(self, key: Key, update: Update, vocab_size: int, bottleneck: bool) -> Session | None:
        assert update.settings
        ratio = self.config.context_keep_ratio
        if ratio == "auto":
            ratio = AUTO_RATIO if bottleneck else 1.0
        pool = self.engine.pool
        held = sum(session.request.length for session in self.sessions.values())
        wanted = min(self.limit, len(update.append) * ratio)
        if (
            len(self.sessions) >= self.scheduler.max_seqs
            or held + wanted > pool.num_blocks * pool.block_size  # they would only evict each other
        ):
            self._refuse(key, update, "full")
            return None
        table = BlockTable(pool, salt=f"target {key[0]}")
        vocab_size = min(vocab_size, self.engine.vocab_size)
        try:
            session = Session(key[1], update.settings, table, vocab_size, self.limit, ratio)
        except RequestError:
            self.counts["malformed"] += 1
            return None
        self.sessions[key], self._keys[session.request] = session, key
        self.load[key[0]] += 1
        return session

    def _refuse(self, key: Key, update: Update, status: Status) -> None:
        self.counts[status] += 1
        self.end(key)
        self._refusals.append((key[0], Reply(update.session, update.round, status)))
