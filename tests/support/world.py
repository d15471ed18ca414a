"""Real target and drafter engines on a fake clock, joined by a network that can misbehave."""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass

from minispec.config import DrafterConfig, SpeculativeConfig
from minispec.spec.drafter.service import DraftService
from minispec.spec.drafter.session import Session
from minispec.spec.target.local import LocalProposer
from minispec.spec.target.remote import RemoteProposer
from tests.support.engines import make_engine

TARGET = b"target"
TICK_S = 0.05


def cost(step_s, batch):
    return step_s(len(batch.tokens)) if callable(step_s) else step_s


@dataclass
class Network:
    latency_s: float = 0.0005
    jitter_s: float = 0.0  # reorders
    drop: float = 0.0
    duplicate: float = 0.0
    corrupt: float = 0.0
    full: float = 0.0


class Wire:
    """One end's `Transport`."""

    def __init__(self, world, name, clock):
        self.world, self.name, self.clock = world, name, clock
        self.routes = () if name == TARGET else (TARGET,)
        self.counts = Counter()
        self.inbox = []  # a heap of (time, order, sender, frame)
        self.sent = []
        world.wires[name] = self

    def send(self, route, frame):
        world, network, rng = self.world, self.world.network, self.world.rng
        self.sent.append(frame)
        if route not in world.wires:
            return "unreachable" if self.name == TARGET else "full"
        if rng.random() < network.full:
            return "full"
        for _ in range((rng.random() >= network.drop) + (rng.random() < network.duplicate)):
            data = bytearray(frame)
            if rng.random() < network.corrupt:
                data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
                del data[rng.randrange(5 * len(data)) :]
            due = self.clock() + network.latency_s + network.jitter_s * rng.random()
            heapq.heappush(world.wires[route].inbox, (due, next(world.order), self.name, data))
        return "sent"

    def due(self):
        return self.inbox[0][0] if self.inbox else float("inf")

    def poll(self, timeout_s):
        if timeout_s:
            self.world.advance(timeout_s, until_mail=True)
        frames = []
        while self.due() <= self.world.now:
            *_, sender, data = heapq.heappop(self.inbox)
            frames.append((sender, bytes(data)))
        return frames

    def redial(self, route):
        pass

    def close(self):
        self.world.wires.pop(self.name, None)


class Node:
    """A drafter server. Its steps run at once, and it is then busy for as long as they cost."""

    def __init__(self, world, model, step_s, config, **options):
        self.world, self.step_s = world, step_s
        self.busy_until = self.frozen_until = self.idle_until = world.now
        self.steps = []  # (for sessions?, tokens)
        self.engine = make_engine(
            model, clock=self.clock, seed=world.rng.randrange(2**32), **options
        )
        compute, forward = self.engine.compute, self.engine.runner.forward

        def timed(batch):
            self.busy_until = self.clock() + cost(self.step_s, batch)
            return forward(batch)

        def logged(work, *rest):
            if not work[0].tree:
                for_sessions = isinstance(work[0].request, Session)
                self.steps.append((for_sessions, sum(len(item.tokens) for item in work)))
            return compute(work, *rest)

        self.engine.compute, self.engine.runner.forward = logged, timed
        name = f"drafter-{next(world.order)}"
        self.wire = Wire(world, name.encode(), self.clock)
        self.service = DraftService(self.engine, config, self.wire)
        self.service.link.id = name
        self.drafter = self.service.drafter

    def clock(self):
        return max(self.world.now, self.busy_until)

    def due(self):
        wanted = self.world.now if self.service.busy else min(self.wire.due(), self.idle_until)
        return max(wanted, self.busy_until, self.frozen_until)

    def act(self):
        self.busy_until = self.world.now + 1e-5
        self.service.step()
        self.idle_until = self.world.now + TICK_S


class World:
    def __init__(self, target, seed=0, step_s=0.1, speculative=None, **options):
        self.now = 0.0
        self.rng = random.Random(seed)
        self.order = itertools.count()
        self.network = Network()
        self.wires = {}
        self.nodes = []
        self.step_s = step_s
        self.side_paths_accepted = 0  # drafts after a turn off the drafter's first choices
        self._target = (target, speculative or {}, options)
        self.start_target()

    def start_target(self):
        model, speculative, options = self._target
        self.wire = Wire(self, TARGET, lambda: self.now)
        config = SpeculativeConfig(listen="ipc://simulated", **{"policy": "hybrid", **speculative})
        self.proposer = RemoteProposer(config, self.wire, threaded=False)
        seed = self.rng.randrange(2**32)
        self.engine = make_engine(model, self.proposer, lambda: self.now, seed=seed, **options)
        self.proposer.link.id = f"target-{next(self.order)}"
        forward = self.engine.runner.forward

        def timed(batch):
            self.sleep(cost(self.step_s, batch))
            return forward(batch)

        self.engine.runner.forward = timed
        move = self.engine._move_into_line

        def counted(request, first, path):
            children = [request.parents.index(parent) for parent in [-1, *path][: len(path)]]
            turn = next((i for i, node in enumerate(path) if node != children[i]), len(path))
            self.side_paths_accepted += len(path[turn + 1 :])
            move(request, first, path)

        self.engine._move_into_line = counted

    def add_drafter(self, model, step_s=0.01, config=None, connect=True, **options):
        self.nodes.append(node := Node(self, model, step_s, config or DrafterConfig(), **options))
        if connect:
            self.idle(0.3)
        return node

    def draft_in_process(self, model, step_s=0.01, policy="auto", speculative=None, **options):
        engine = make_engine(model, seed=self.rng.randrange(2**32), **options)
        forward = engine.runner.forward
        engine.runner.forward = lambda batch: self.advance(step_s) or forward(batch)
        config = SpeculativeConfig(model=model, policy=policy, **speculative or {})
        self.proposer = LocalProposer(config, engine)
        self.sleep = self.advance  # there is no link to keep going
        self.engine.use(self.proposer)

    def kill(self, node):
        self.nodes.remove(node)
        node.wire.close()

    def advance(self, seconds, until_mail=False):
        """Let the drafters run."""
        end = self.now + max(seconds, 1e-6)
        while True:
            limit = min(end, self.wire.due()) if until_mail else end
            node = min(self.nodes, key=Node.due, default=None)
            if node is None or node.due() > limit:
                self.now = max(self.now, limit)
                return
            self.now = max(self.now, node.due())
            node.act()

    def sleep(self, seconds):
        """The target's engine is occupied, while its link goes on as a thread would."""
        end = self.now + seconds
        while self.now < end:
            self.proposer.link._pump(end - self.now)

    def idle(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.sleep(min(0.25, end - self.now))
            self.engine.step()
