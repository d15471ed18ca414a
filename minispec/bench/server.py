"""The target that benchmarks start: the real server, plus routes that run its turns.

One process serves every method, so all of them use the same weights in the same memory. A
method keeps its measurements from turn to turn, as it would in a server of its own.
"""

import asyncio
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
from minispec.assemble import build_proposer
from minispec.bench.processes import CAUSE
from minispec.bench.room import proposers
from minispec.cli.flags import Parser, from_flags, run_command
from minispec.config import EngineConfig, ServerConfig, SpeculativeConfig
from minispec.config.plugins import describe_error
from minispec.engine.core import Engine
from minispec.engine.proposer import Proposer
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


class Switch:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.engine = worker.engine
        self._draft_engines: dict[EngineConfig, Engine] = {}
        self._learnt: dict[str, tuple[Meter, Policy]] = {}
        self._before_turn: Counter[str] = Counter()

    def route(self, action: Callable[..., Any]) -> Callable[[Request], Awaitable[Response]]:
        """Runs `action` on the engine's thread, with the body as its keywords."""

        async def respond(request: Request) -> Response:
            keywords, done = await request.json(), Future[Any]()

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
        engine.use(Proposer())  # frees the link's address
        config = SpeculativeConfig.from_dict(speculative)
        proposer = build_proposer(engine.config, config, self._draft_engine)
        if isinstance(proposer, Round):
            learnt = (proposer.meter, proposer.policy)
            proposer.meter, proposer.policy = self._learnt.setdefault(repr(config), learnt)
        engine.use(proposer)
        torch.set_num_threads(threads)
        if not keep_cache:
            for each in (engine, *self._draft_engines.values()):
                each.pool.forget_cached()
        self._label({"warm_up": True})

    def begin(self, labels: dict[str, Any]) -> None:
        self._before_turn = self._positions()
        self._label(labels | {"warm_up": False})

    def positions(self) -> dict[str, int]:
        """Since `begin`: how many proposals reached each depth, and how many stood that far."""
        return dict(self._positions() - self._before_turn)

    def _positions(self) -> Counter[str]:
        stats = self.engine.stats
        drafted = {f"drafted_at/{depth}": count for depth, count in stats.drafted_at.items()}
        accepted = {f"accepted_at/{depth}": count for depth, count in stats.accepted_at.items()}
        return Counter(drafted | accepted)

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
        worker = Worker(Engine(target, proposers=built), config)
    app = create_app(worker, config)
    switch = Switch(worker)
    for action in (switch.switch, switch.begin, switch.positions):
        app.add_api_route(f"/bench/{action.__name__}", switch.route(action), methods=["POST"])
    logging.getLogger(Worker.__module__).addHandler(CauseOfDeath(logging.ERROR))
    try:
        serve(worker, listener, app)
    finally:
        worker.engine.close()


if __name__ == "__main__":
    run_command(main)
