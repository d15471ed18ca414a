"""Rounds with a draft head. A wait is the head's turn, in which it drafts for the whole batch."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from minispec.api.drafts import MAX_TREE_NODES
from minispec.config import EngineConfig, SpeculativeConfig
from minispec.engine.attention import backends
from minispec.engine.core import Engine
from minispec.engine.device import hardware
from minispec.engine.proposer import Step
from minispec.engine.request import Request
from minispec.engine.runner import memory
from minispec.spec.heads.head import Head, Reach
from minispec.spec.heads.load import load_head
from minispec.spec.heads.trees import best_drafts, tree_width
from minispec.spec.policy.auto import TREE_NODES
from minispec.spec.policy.builtin import most_drafts
from minispec.spec.policy.plan import Offer
from minispec.spec.target.round import Round
from minispec.spec.target.session import TargetSession

log = logging.getLogger(__name__)

MAX_DEPTH = 31  # as of `num_speculative_tokens`


class HeadProposer(Round):
    on_demand = True

    def __init__(self, target: EngineConfig, config: SpeculativeConfig) -> None:
        with memory.must_fit(_no_room(config)):
            self.head = head = load_head(target, config)
        self._depth = _depth(head, config)
        super().__init__(dataclasses.replace(config, num_speculative_tokens=self._depth))
        # Each width has its graphs, so a plan gets the nearest of these few to what it could use.
        widest = min(head.widest, MAX_TREE_NODES // self._depth, head.config.draft_vocab_size)
        self._widths = sorted({1, 2, tree_width(config.tree_nodes or TREE_NODES, widest)})
        self._asked: list[TargetSession] = []
        self.hidden_layers = head.config.hidden_layers
        self.kv_lookahead = head.kv_lookahead
        needs = head.needs(target, self._depth, self._widths[-1])
        self.loaded_bytes, self.reserved_bytes, self.kv_bytes_per_token = needs

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        head, runner = self.head, engine.runner
        head.vocabulary.borrow(
            runner.model.embedding, runner.model.head, runner.model.kernels.dtype
        )
        config = engine.config
        if backends.choose_backend(config, runner.model.kernels).name == "flash":
            config = dataclasses.replace(config, attention_backend="triton")  # it reads no prompts
        backend = backends.choose_backend(config, head.kernels)
        with self._computing(), memory.must_fit(_no_room(self.config)):
            head.attach(runner, backend, self._depth, self._widths)
        engine.pool.forget_cached()  # the head has no context for those blocks

    def receive(self, timeout_s: float) -> None:
        started_s, reach = self.clock(), self._reach()
        requests = [session.request for session in self._asked]
        with self._computing():
            nodes = self.head.draft(requests, reach)
        rooms = np.array([request.room for request in requests])
        for session, drafts in zip(self._asked, best_drafts(nodes, reach.size, rooms), strict=True):
            session.drafts, session.live = drafts, False
        duration_s = self.clock() - started_s
        self._drafter_steps.append((started_s + duration_s, duration_s))
        self.meter.reply_s.add(duration_s)
        self.meter.draft_s.add(duration_s / reach.depth)
        if self.head.block_drafts is None:
            self.meter.level_s.add(duration_s / reach.depth)

    def observe(self, step: Step) -> None:
        if step.states and len(step.states.kept.rows):
            with self._computing():
                self.head.remember(step.states)
        super().observe(step)
        if self.plan.resting:  # only drafting can show that it has become cheaper
            self.meter.reply_s.forget()

    def release(self, request: Request) -> None:
        self.sessions.pop(request, None)

    def close(self) -> None:
        super().close()
        self.head.detach()

    def status(self) -> dict[str, float | str]:
        return {"drafters": 1, **super().status()}

    @property
    def mode(self) -> str:
        return self.head.config.kinds[0] if self.plan.num_drafts else "plain"

    def _place(self, requests: Sequence[Request]) -> list[TargetSession]:
        sessions = [self.sessions.get(request) or self._open(request) for request in requests]
        for session in sessions:
            session.drafts, session.live, session.has_read = [], True, True
        return sessions

    def _open(self, request: Request) -> TargetSession:
        request.sampler.share_key()
        return super()._open(request)

    def _look(self, sessions: list[TargetSession]) -> list[Offer]:
        reach = self._reach()
        if reach.width == 1:
            return [session.offer(reach.depth, True) for session in sessions]
        return [self._offer_tree(session, reach.depth) for session in sessions]

    def _offer_tree(self, session: TargetSession, depth: int) -> Offer:
        if not session.drafts:  # those to come count like a chain
            return session.offer(depth, True)
        parents = [draft.parent or 0 for draft in session.drafts]
        chances = self.meter.calibration.tree_chances(session.drafts, parents)
        return Offer(
            chances, 0, True, session.drafts, on_demand=True, parents=parents, frontier=0.0
        )

    def _reach(self) -> Reach:
        plan = self.plan
        depth = max(0, min(int(plan.num_drafts), self._depth))
        if not plan.tree_nodes:
            depth = min(depth, self._fair_share(self.measured.batch_size))
            return Reach(depth, 1, depth)
        size = min(plan.tree_nodes, MAX_TREE_NODES)
        worthwhile = round(1 / max(plan.least_chance, 1 / size))  # no level has more such paths
        wanted = tree_width(worthwhile, self._widths[-1])
        width = min(self._widths, key=lambda each: abs(each - wanted))
        return Reach(min(depth, size), width, size)

    def _ask(self, sessions: list[TargetSession], offers: list[Offer]) -> None:
        self._asked = [
            session for session, offer in zip(sessions, offers, strict=True) if offer.coming
        ]

    @property
    def _first_draft_s(self) -> float:
        """By the plan's depth, if levels take time. A rest forgets `reply_s`, which gives 0."""
        reply_s, level_s = self.meter.reply_s.value, self.meter.level_s.value
        return level_s * self._reach().depth if reply_s and level_s else reply_s

    @property
    def _cap_s(self) -> float:
        return math.inf

    def _spent_s(self, step: Step) -> float:
        return self._waited_s

    def _traced(self) -> dict[str, Any]:
        return {"wait_s": sum(duration_s for _, duration_s in self._drafter_steps)}

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        device = self.head.kernels.device
        with torch.inference_mode(), torch._C.DisableTorchFunction(), hardware.current(device):
            yield


def _depth(head: Head, config: SpeculativeConfig) -> int:
    """A block is filled whole, so all of it is offered unless the settings say otherwise."""
    wanted, most = config.num_speculative_tokens, head.block_drafts
    if most is None:
        return most_drafts(config)
    if wanted and wanted > most:
        log.warning("%s makes %d drafts a round, not %d", config.model, most, wanted)
    return min(wanted or MAX_DEPTH, most)


def _no_room(config: SpeculativeConfig) -> str:
    return (
        f"the head {config.model} does not fit on its target's GPU; "
        "lower --gpu-memory-utilization, --num-kv-blocks or --max-num-seqs"
    )
