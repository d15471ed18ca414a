"""The target that benchmarks start: the real server, plus routes that run its turns.

One process serves every method, so all of them use the same weights in the same memory. A
method keeps its measurements from turn to turn, as it would in a server of its own.
"""

import asyncio
import contextlib
import dataclasses
import json
import logging
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import torch
from fastapi import Request, Response

from minispec.api.errors import ConfigError, MinispecError
from minispec.api.params import SamplingParams
from minispec.assemble import build_proposer
from minispec.bench.processes import CAUSE
from minispec.bench.room import proposers
from minispec.cli.flags import Parser, from_flags, run_command
from minispec.config import EngineConfig, ServerConfig, SpeculativeConfig
from minispec.config.plugins import describe_error, is_plugin
from minispec.engine.completion import Completion
from minispec.engine.core import Engine
from minispec.engine.proposer import Proposer
from minispec.engine.request import Outcome
from minispec.engine.runner.simulated import SimulatedRunner
from minispec.engine.stats import Stats
from minispec.server.http.responses import json_response
from minispec.server.lifecycle import claim_port, serve
from minispec.server.routes.app import create_app
from minispec.server.worker import Worker
from minispec.spec.policy.meter import Meter
from minispec.spec.policy.plan import Policy
from minispec.spec.target.plugin import trace_of
from minispec.spec.target.round import Round
from minispec.spec.target.trace import Trace

log = logging.getLogger("minispec.bench.server")


@dataclasses.dataclass
class Tally(Stats):
    """Also counts what requests gain after their first tokens."""

    decode_tokens: int = 0
    decode_s: float = 0.0
    passes: Counter[str] = dataclasses.field(default_factory=Counter)  # by X-Request-Id

    def record(self, completion: Completion, outcome: Outcome, count: int, now_s: float) -> None:
        if completion.last_token_s is not None:
            self.decode_tokens += count
            self.decode_s += now_s - completion.last_token_s
            self.passes[completion.result.request_id.rpartition("-")[0]] += 1
        super().record(completion, outcome, count, now_s)


class Switch:
    def __init__(self, worker: Worker, tally: Tally) -> None:
        self.worker = worker
        self.engine = worker.engine
        self._draft_engines: dict[EngineConfig, Engine] = {}
        self._learnt: dict[str, tuple[Meter, Policy]] = {}
        self._lasting: dict[str, Proposer] = {}  # users' own, which may learn from requests
        self._tally = tally

    def route(self, action: Callable[..., Any]) -> Callable[[Request], Awaitable[Response]]:
        """Runs `action` on the engine's thread, with the body as its keywords."""

        async def respond(request: Request) -> Response:
            keywords, done = await request.json(), Future[Any]()
            # The last turn's requests may not be aborted yet, and their prompts would stay cached.
            while action == self.switch and self.engine.has_unfinished_requests():
                await asyncio.sleep(0.01)

            def act() -> None:
                try:
                    done.set_result(action(**keywords))
                except MinispecError as error:
                    done.set_exception(error)
                except Exception as error:  # as from a user's class; it ends the run
                    log.exception("a turn could not be arranged")
                    done.set_exception(ConfigError(describe_error(error)))

            self.worker.call(act)
            return json_response(await asyncio.wrap_future(done) or {})

        return respond

    def switch(self, speculative: dict[str, Any], threads: int, keep_cache: bool = False) -> None:
        """Change the method. What runs until `begin` is traced as a warm-up."""
        engine = self.engine
        self._set_aside()
        engine.use(Proposer())  # frees the link's address
        config = SpeculativeConfig.from_dict(speculative)
        if (proposer := self._lasting.get(repr(config))) is not None:
            engine.runner.watch(proposer)
            engine.proposer = proposer
        else:
            self._start(config)
        torch.set_num_threads(threads)
        if not keep_cache:
            for each in (engine, *self._draft_engines.values()):
                each.pool.forget_cached()
        self._label({"warm_up": True})

    def preload(self, prompts: list[list[int]]) -> None:
        """Fill the prefix cache of a simulated device, in no time and unseen by the proposer."""
        engine, runner = self.engine, self.engine.runner
        assert isinstance(runner, SimulatedRunner)
        proposer, engine.proposer, runner.time_scale = engine.proposer, Proposer(), 0
        for index, prompt in enumerate(prompts):
            engine.add_request(f"preload-{index}", prompt, SamplingParams(max_tokens=1))
        while engine.has_unfinished_requests():
            engine.step()
        engine.proposer, runner.time_scale = proposer, 1

    def begin(self, labels: dict[str, Any]) -> None:
        self._tally.passes.clear()
        self._label(labels | {"warm_up": False})

    def counts(self) -> dict[str, float]:
        """Running totals, of which the bench takes differences, and the size of the pool."""
        tally, pool = self._tally, self.engine.pool
        return {
            "pool_tokens": pool.num_blocks * pool.block_size,
            "seconds": self.engine.clock(),
            "tokens": tally.generation_tokens,
            "decode_tokens": tally.decode_tokens,
            "decode_s": tally.decode_s,
            "rounds": tally.speculation.rounds,
            "accepted": tally.speculation.accepted,
            "passes": tally.passes.total(),
            **{f"passes/{name}": count for name, count in tally.passes.items()},
            **{f"drafted_at/{depth}": count for depth, count in tally.drafted_at.items()},
            **{f"accepted_at/{depth}": count for depth, count in tally.accepted_at.items()},
        }

    def close(self) -> None:
        self._set_aside()
        with contextlib.closing(self.engine):
            for proposer in self._lasting.values():
                proposer.close()

    def _start(self, config: SpeculativeConfig) -> None:
        proposer = build_proposer(self.engine.config, config, self._draft_engine)
        if isinstance(proposer, Round):
            learnt = (proposer.meter, proposer.policy)
            proposer.meter, proposer.policy = self._learnt.setdefault(repr(config), learnt)
        self.engine.use(proposer)
        if is_plugin(config.method):
            self._lasting[repr(config)] = proposer

    def _set_aside(self) -> None:
        """Or the engine would close a user's proposer."""
        if any(self.engine.proposer is each for each in self._lasting.values()):
            self.engine.proposer = Proposer()

    def _label(self, labels: dict[str, Any]) -> None:
        if isinstance(trace := trace_of(self.engine.proposer), Trace):
            trace.labels |= labels

    def _draft_engine(self, config: EngineConfig) -> Engine:
        if config not in self._draft_engines:
            self._draft_engines[config] = Engine(dataclasses.replace(config, threads=None))
        return self._draft_engines[config]


class CauseOfDeath(logging.Handler):
    """Sums up an engine's traceback in a line that the bench can find. Clients are not told it."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            print(CAUSE + describe_error(record.exc_info[1]), file=sys.stderr, flush=True)


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_config(EngineConfig)
    parser.add_config(ServerConfig)
    parser.add_argument("--room-for", type=json.loads, default=[], help="settings of proposers")
    args = parser.parse_args()
    config = from_flags(ServerConfig, args)
    listener = claim_port(config)
    target = from_flags(EngineConfig, args)
    with proposers(target, args.room_for) as built:
        engine = Engine(target, proposers=built)
    engine.stats = tally = Tally()
    worker = Worker(engine, config)
    app = create_app(worker, config)
    switch = Switch(worker, tally)
    for action in (switch.switch, switch.preload, switch.begin, switch.counts):
        app.add_api_route(f"/bench/{action.__name__}", switch.route(action), methods=["POST"])
    logging.getLogger(Worker.__module__).addHandler(CauseOfDeath(logging.ERROR))
    try:
        serve(worker, listener, app)
    finally:
        switch.close()


if __name__ == "__main__":
    run_command(main)
