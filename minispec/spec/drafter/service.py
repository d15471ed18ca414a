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


class DraftService:
    def __init__(self, engine: Engine, config: DrafterConfig, transport: Transport) -> None:
        self.engine = engine
        self.config = config
        self.drafter = Drafter(engine, config)
        self._fingerprint = engine.tokenizer.fingerprint
        self.link = Link(transport, self._hello, engine.clock)
        self._streak = 0  # speculative steps since the last one for this server's own users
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
        users_waiting = engine.has_unfinished_requests()
        users_turn = users_waiting and self._streak >= self.config.fairness_interval
        started_s = engine.clock()
        limit = chunk if live or users_waiting else None
        if not users_turn and drafter.step(limit, ahead=not users_waiting):
            self._streak += 1
            self._reply(engine.clock() - started_s)
            return []
        if not users_turn:
            self._reply(0.0)
        self._streak = 0
        if not users_waiting:
            return []
        if drafter.sessions:  # a second step in flight would make their next guesses wait
            return engine.step(chunk)
        results: list[RequestOutput] = []
        engine.step_overlapped(results.extend)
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
