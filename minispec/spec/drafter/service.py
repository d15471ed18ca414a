"""A drafter as a service: it drafts for its targets first, and for its own users in between."""

from minispec.api.outputs import RequestOutput
from minispec.config import DrafterConfig
from minispec.engine.core import Engine
from minispec.net.link import Link
from minispec.net.messages import Hello, Replies, Updates
from minispec.net.transport import Transport
from minispec.spec.drafter.drafter import Drafter

# A step is never interrupted, so while a target may ask for drafts, prompts are read in chunks
# that take about as long as a few draft steps.
CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS = 16, 1024
SWEEP_S = 0.25
CREDIT_S = 0.5  # of drafting, for which users may be paid in advance with idle time


class DraftService:
    def __init__(self, engine: Engine, config: DrafterConfig, transport: Transport) -> None:
        self.engine = engine
        self.config = config
        self.drafter = Drafter(engine, config)
        self._fingerprint = engine.tokenizer.fingerprint
        self.link = Link(transport, self._hello, engine.clock)
        self._streak = 0  # speculative steps since the last one for this server's own users
        self._owed_s = 0.0  # to them, of their share of the time
        self._seconds = {"users": 0.0, "drafting": 0.0}
        self._swept_s = engine.clock()

    @property
    def busy(self) -> bool:
        return self.drafter.busy or self.engine.has_unfinished_requests()

    def step(self) -> list[RequestOutput]:
        """Take in updates, and run one pass if there is work. Returns the users' new results."""
        engine, drafter = self.engine, self.drafter
        self._receive()
        live = any(not session.reading for session in drafter.sessions.values())
        chunk = GPU_CHUNK_TOKENS if engine.runner.asynchronous else CPU_CHUNK_TOKENS
        if not (users_waiting := engine.has_unfinished_requests()):
            self._streak, self._owed_s = 0, 0.0
        started_s, share = engine.clock(), self.config.user_share
        if self._streak < self.config.fairness_interval and self._owed_s <= 0:
            stepped = drafter.step(chunk if live or users_waiting else None, not users_waiting)
            step_s = engine.clock() - started_s if stepped else 0.0
            self._reply(step_s)
            if stepped:
                self._seconds["drafting"] += step_s
                self._streak += 1
                self._owed_s += share * step_s * users_waiting
                return []
        if not users_waiting:
            return []
        results: list[RequestOutput] = []
        if drafter.sessions:  # a second step in flight would make their next guesses wait
            results = engine.step(chunk)
        else:
            engine.step_overlapped(results.extend)
        step_s = engine.clock() - started_s
        self._seconds["users"] += step_s
        self._streak, self._owed_s = 0, max(-CREDIT_S * share, self._owed_s - (1 - share) * step_s)
        return results

    def close(self) -> None:
        """Say goodbye to the targets. The server's own users are still served."""
        self.link.close()
        for key in list(self.drafter.sessions):
            self.drafter.end(key)

    def status(self) -> dict[str, float | str]:
        counts, dropped = dict(self.drafter.counts), dict(self.link.counts)
        for cause in ("stale", "malformed"):
            dropped[cause] = dropped.get(cause, 0) + counts.pop(cause, 0)
        return {
            "targets": len(self.link.peers),
            "sessions": len(self.drafter.sessions),
            **{f"seconds/{work}": seconds for work, seconds in self._seconds.items()},
            **{f"events/{name}": count for name, count in counts.items()},
            **{f"dropped/{cause}": count for cause, count in dropped.items()},
        }

    def _receive(self) -> None:
        for peer, message, at_s in self.link.receive():
            assert isinstance(message, Updates)
            if self.link.knows(peer):
                self.drafter.apply(peer.id, message, peer.hello, at_s)
        if (
            sum([len(session.tokens) for session in self.drafter.scheduler.waiting])
            > GPU_CHUNK_TOKENS
        ):
            self._reply(0.0)  # so that no target waits for the long step that reads them
        if (now := self.engine.clock()) - self._swept_s >= SWEEP_S:
            self._swept_s = now
            for key, session in list(self.drafter.sessions.items()):
                idle = now - session.touched_s > self.config.session_idle_s
                if key[0] not in self.link.peers or idle:
                    self.drafter.end(key)

    def _reply(self, step_s: float) -> None:
        for target, replies in self.drafter.replies().items():
            if peer := self.link.peers.get(target):
                self.link.send(peer, Replies(replies, step_s))

    def _hello(self, target: str | None) -> Hello:
        users = self.engine.scheduler
        others = len(self.drafter.sessions) - self.drafter.load[target or ""]
        load = max(0, others) + len(users.running) + len(users.waiting)
        sizes = self.engine.vocab_size, self.engine.max_model_len
        return Hello(self._fingerprint, *sizes, load, name=self.config.name or "", salts=True)
