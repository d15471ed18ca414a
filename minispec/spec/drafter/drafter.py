"""Drafts for sessions on an engine's model and KV pool: updates in, replies out, and no I/O."""

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch

from minispec.api.errors import RequestError
from minispec.config import DrafterConfig
from minispec.config.drafter import BRANCHES, GPU_BRANCHES
from minispec.engine import flight
from minispec.engine.core import Engine
from minispec.engine.device.transfer import Download
from minispec.engine.request import Request
from minispec.engine.scheduler import SHORT_CATCH_UP, Scheduler
from minispec.engine.work import Work
from minispec.kvcache.table import BlockTable
from minispec.net.messages import MAX_AHEAD, Hello, Reply, Status, Update, Updates
from minispec.spec.drafter.branches import Tip
from minispec.spec.drafter.compress import AUTO_RATIO
from minispec.spec.drafter.guess import USUAL, Guessed, guess
from minispec.spec.drafter.guide import Compilations, Guide
from minispec.spec.drafter.session import Key, Session
from minispec.spec.drafter.synthetic import spoil

MOST_OUTCOMES = 12  # for one session
LEAST_STEPS = 3  # of a fan
# With more sessions, fans slow the host's steps. They end early then, and the trunks get further.
MANY_SESSIONS, SHORT_FAN = 16, 4


class DraftFlight(NamedTuple):
    """A step that is launched, and whose guesses are not read yet."""

    work: list[Work]  # the items that guess
    ranked: torch.Tensor | None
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
        self._trees: dict[Session, None] = {}  # those whose target waits for a tree
        self._fanning: dict[Session, None] = {}  # those whose fan has begun
        self._refusals: list[tuple[str, Reply]] = []
        self._flying: DraftFlight | None = None
        self._fan_step_s: deque[float] = deque(maxlen=9)  # of the last steps in or after fans
        for tail, examples in USUAL:
            engine.tails.record(tail, examples)

    @property
    def busy(self) -> bool:
        growing = [each.branches.candidates() for each in self._trees if each.branches]
        return self.scheduler.busy or bool(self._fanning) or any(growing)

    @property
    def spare_rows(self) -> int:
        """For branches, in one step. The engine's own requests leave less and less."""
        users = self.engine.scheduler
        return 2 * self._max_branches // (2 + len(users.running) + len(users.waiting))

    def apply(self, target: str, message: Updates, hello: Hello, at_s: float | None = None) -> None:
        """Nothing is drafted here, so of several waiting updates only the latest is drafted for."""
        flying, self._flying = self._flying, None
        if flying:  # an update may take back the tokens that it reads
            self._land(flying)
        now_s, each = self.engine.clock(), self.spare_rows // max(1, len(self.sessions))
        outcomes = min(each, MOST_OUTCOMES) if hello.fans else 0
        lays_trees = each > 1 or not self.engine.scheduler.busy
        depth = SHORT_FAN if len(self.sessions) > MANY_SESSIONS else MAX_AHEAD
        steps = self._steps_within(message.pass_s, 0.0 if at_s is None else now_s - at_s)
        for update in message.updates:
            if outcomes and update.verifying is not None:
                update.ahead = min(update.ahead, update.verifying + steps)
            key = (target, update.session)
            session = self.sessions.get(key)
            if session and update.round <= session.round:
                self.counts["stale"] += 1
                continue
            if not session and update.settings:
                session = self._open(key, update, hello.vocab_size, message.bottleneck)
                if not session:
                    continue
            if not session or not session.can_apply(update):
                self._refuse(key, update, "resync")
                continue
            session.reconcile(update, outcomes, lays_trees, depth)
            session.touched_s, session.increments = now_s, hello.increments
            self._fanning.pop(session, None)
            self._news[session] = None
            if session.laying_tree:
                self._trees[session] = None
            self._queue(session)
        for number in message.release:
            self.end((target, number))

    def step(self, max_prefill_tokens: int | None = None, ahead: bool = False) -> bool:
        """One more guess for each session that wants one, and on its branches.

        With `ahead`, a GPU's next step is launched before this one is read. Returns whether
        anything could run.
        """
        flying, self._flying, started_s = self._flying, None, self.engine.clock()
        if not (flying := flying or self._launch_next(max_prefill_tokens)):
            return False
        if ahead and self.engine.runner.asynchronous and not self._trees:
            self._flying = self._launch_behind(flying, max_prefill_tokens)
        fans = any(cast(Session, item.request).fan for item in flying.work)
        self._land(flying)
        if fans:
            self._fan_step_s.append(self.engine.clock() - started_s)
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
            self._fanning.pop(session, None)
            self.load -= Counter([key[0]])

    def _steps_within(self, pass_s: float, late_s: float) -> int:
        """Steps that ran on past the target's pass would hold up those for its next."""
        step_s = statistics.median(self._fan_step_s or [0.0])
        if not (pass_s and step_s):
            return MAX_AHEAD
        return max(LEAST_STEPS, int((pass_s - late_s) / step_s))

    def _launch_next(self, max_prefill_tokens: int | None) -> DraftFlight | None:
        work = self._work(max_prefill_tokens)
        if not work and self.scheduler.busy:  # some have just left a fan or a tree
            work = self._work(max_prefill_tokens)
        return self._launch(work) if work else None

    def _launch_behind(
        self, flying: DraftFlight, max_prefill_tokens: int | None
    ) -> DraftFlight | None:
        """Not where the host needs a guess to go on: for a grammar, penalties or side paths."""
        if flying.ranked is None:
            return None
        ranks, row, chains = flying.ranked.shape[1], 0, []
        sources: dict[Request, Sequence[int]] = {}
        for item in flying.work:
            session = cast(Session, item.request)
            if session.guide or session.sampler.history:
                return None
            if session.fan and item.tree:
                sources[session] = session.fan.sources(row, ranks)
            elif session not in self.scheduler.running:
                return None
            elif len(session.guesses) + 1 < session.ahead:
                sources[session] = (row * ranks,)
                chains.append(session)
            row += item.num_picks
        with flight.placeholders(chains):
            if not (work := self._work(max_prefill_tokens)):
                return None
            return self._launch(work, flight.feed(work, sources, flying.ranked.flatten()))

    def _launch(self, work: list[Work], fed: torch.Tensor | None = None) -> DraftFlight:
        download = self.engine.runner.download
        reads = any(len(w.tokens) > SHORT_CATCH_UP * w.num_picks for w in work)
        logits = self.engine.compute(work, [item.num_picks for item in work], fed)
        if not (work := [item for item in work if item.num_picks]):
            return DraftFlight(work, None, download([logits]), reads)
        guesses = guess(logits, work, self.rng, self.engine.tails)
        if (rate := self.config.synthetic_acceptance) is not None:
            guesses = spoil(guesses, rate, logits.shape[1], self.rng)
        return DraftFlight(work, guesses.ranked, download(guesses), reads)

    def _land(self, flying: DraftFlight) -> None:
        self.read_prompts = flying.reads_prompts
        arrays = flying.download.wait()  # even without guesses, or steps would pile up
        if not flying.work:
            return
        guessed, end = Guessed(arrays), 0
        for item in flying.work:
            session, first, end = cast(Session, item.request), end, end + item.num_picks
            if self.sessions.get(session.key) is session:  # else it ended with a row in flight
                session.extend(guessed, first, end)
                self._news[session] = None
                if item.tree and not session.fanning:
                    self._fanning.pop(session, None)
                    self._queue(session)
                elif not session.wants_steps:
                    self.scheduler.pause(session)
        self.counts.update(guesses=end, branch_guesses=end - len(flying.work))

    def _queue(self, session: Session) -> None:
        (self.scheduler.add if session.wants_steps else self.scheduler.pause)(session)

    def _work(self, max_prefill_tokens: int | None) -> list[Work]:
        """The scheduler's, and beside that what fits of the fans and the trees."""
        work, limits = self.scheduler.schedule(max_prefill_tokens), self.engine.scheduler
        tokens = sum([len(item.tokens) for item in work])
        rows = min(limits.max_tokens - tokens, limits.max_picks - len(work))
        rows = self._add_fans(work, rows)
        if self._trees:
            self._add_trees(work, rows)
        return work

    def _add_fans(self, work: list[Work], rows: int) -> int:
        """One that does not fit ends, and its trunk goes on alone. Returns the rows left."""
        begun = list(self._fanning)
        for index, item in enumerate(work):
            session = cast(Session, item.request)
            if session.fanning and (fan := session.fan) and item.num_picks:
                if fan.rows - 1 <= rows and fan.fits():
                    rows -= fan.rows - 1
                    work[index], self._fanning[session] = fan.begin(item), None
                    self.scheduler.pause(session)
                else:
                    session.end_fan(early=True)
        for session in begun:
            if not (fan := session.fan) or fan.launched == fan.steps:
                continue
            if fan.rows <= rows and fan.fits():
                rows -= fan.rows
                work.append(fan.go_on())
            else:
                session.end_fan(early=True)
                if not session.fanning:
                    del self._fanning[session]
                    self._queue(session)
        return rows

    def _add_trees(self, work: list[Work], rows: int) -> None:
        """Over all trees, the tips that a target is likeliest to use one more guess of."""
        self._trees = {session: None for session in self._trees if session.laying_tree}
        if self.engine.scheduler.busy:  # with users of its own
            rows = min(rows, max(len(self._trees), self.spare_rows))
        growing = {session: session.branches for session in self._trees if session.branches}
        found = [(tip, each) for each, branches in growing.items() for tip in branches.candidates()]
        best: dict[Session, list[Tip]] = defaultdict(list)
        for tip, session in sorted(found, key=lambda pair: -pair[0].worth)[: max(0, rows)]:
            best[session].append(tip)
        for session, branches in growing.items():
            if session in best and (item := branches.work(best[session])):
                work.append(item)
            elif branches.stuck:
                session.give_up_tree()
                self._news[session] = None
                self._queue(session)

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
