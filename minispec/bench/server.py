"""The target that benchmarks start: the real server, plus a route that changes its method.

One process serves every method, so all of them use the same weights in the same memory. A
method keeps its measurements from turn to turn, as it would in a server of its own.
"""

import asyncio
import dataclasses
from concurrent.futures import Future
from typing import Any

import torch
from fastapi import Request, Response

from minispec.assemble import build_proposer
from minispec.config import EngineConfig, ServerConfig, SpeculativeConfig
from minispec.engine.core import Engine
from minispec.engine.proposer import Proposer
from minispec.flags import Parser, from_flags, run_command
from minispec.server.http.responses import json_response
from minispec.server.http.routes import create_app
from minispec.server.lifecycle import claim_port, serve
from minispec.server.worker import Worker
from minispec.spec.meter import Meter
from minispec.spec.plan import Policy
from minispec.spec.target.local import LocalProposer
from minispec.spec.target.remote import RemoteProposer


class Switch:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.engine = worker.engine
        self._draft_engines: dict[EngineConfig, Engine] = {}
        self._learnt: dict[str, tuple[Meter, Policy]] = {}

    async def route(self, request: Request) -> Response:
        settings, done = await request.json(), Future[None]()

        def switch() -> None:
            try:
                self._switch(**settings)
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        self.worker.call(switch)
        await asyncio.wrap_future(done)
        return json_response({})

    def _switch(self, speculative: dict[str, Any], threads: int, keep_cache: bool = False) -> None:
        engine = self.engine
        engine.use(Proposer())  # frees the link's address
        config = SpeculativeConfig.from_dict(speculative)
        proposer = build_proposer(engine.config, config, self._draft_engine)
        if isinstance(proposer, RemoteProposer | LocalProposer):
            learnt = (proposer.meter, proposer.policy)
            proposer.meter, proposer.policy = self._learnt.setdefault(repr(config), learnt)
        engine.use(proposer)
        torch.set_num_threads(threads)
        if not keep_cache:
            for each in (engine, *self._draft_engines.values()):
                each.pool.forget_cached()

    def _draft_engine(self, config: EngineConfig) -> Engine:
        if config not in self._draft_engines:
            self._draft_engines[config] = Engine(dataclasses.replace(config, threads=None))
        return self._draft_engines[config]


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_config(EngineConfig)
    parser.add_config(ServerConfig)
    args = parser.parse_args()
    config = from_flags(ServerConfig, args)
    listener = claim_port(config)
    worker = Worker(Engine(from_flags(EngineConfig, args)), config)
    app = create_app(worker, config)
    app.add_api_route("/bench/switch", Switch(worker).route, methods=["POST"])
    try:
        serve(worker, listener, app)
    finally:
        worker.engine.close()


if __name__ == "__main__":
    run_command(main)
