"""Drafts for sessions on an engine's model and KV pool: updates in, replies out, and no I/O."""

from collections import Counter, defaultdict

import torch

from minispec.config import DrafterConfig
from minispec.engine.core import Engine
from minispec.engine.request import Draft, Request
from minispec.engine.scheduler import Scheduler
from minispec.errors import RequestError
from minispec.kvcache.table import BlockTable
from minispec.net.messages import Reply, Status, Update, Updates
from minispec.spec.compress import AUTO_RATIO
from minispec.spec.guess import guess
from minispec.spec.session import Session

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
        return self.scheduler.busy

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
            session.reconcile(update)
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
        keys = [self._keys[item.request] for item, n in zip(work, counts, strict=True) if n]
        sessions, rate = [self.sessions[key] for key in keys], self.config.synthetic_acceptance
        for session, draft in zip(sessions, guess(logits, sessions, self.generator), strict=True):
            if rate is not None and torch.rand((), generator=self.generator) >= rate:
                draft = Draft((draft.token + 1) % session.vocab_size)
            session.request.proposal.append(draft)
            self._schedule(session)
        self._news.update(dict.fromkeys(keys))
        self.counts["guesses"] += len(keys)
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
        request = session.request
        unread = len(request.tokens) - request.table.computed
        return session.wants_drafts and (unread > READING_TOKENS or not request.table.blocks)

    def end(self, key: Key) -> None:
        if session := self.sessions.pop(key, None):
            self.scheduler.remove(session.request)
            del self._keys[session.request]
            self._news.pop(key, None)
            self.load -= Counter([key[0]])

    def _schedule(self, session: Session) -> None:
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
