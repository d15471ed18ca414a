"""Serve a small model to its own users, and draft for targets with the time that it has spare."""

import dataclasses
import logging
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minispec.api.errors import MinispecError
from minispec.cli.command import ServerParser
from minispec.cli.flags import from_flags, run_command
from minispec.config import DrafterConfig, EngineConfig, ServerConfig
from minispec.config.drafter import MAX_NAME_CHARS
from minispec.server.signals import exit_on_signal

log = logging.getLogger("minispec.draft")  # `__name__` may be `__main__`


def main(argv: Sequence[str] | None = None, prog: str = "python -m minispec.draft") -> None:
    parser = ServerParser(prog, __doc__)
    parser.add_config(EngineConfig)
    parser.add_config(DrafterConfig)
    parser.add_config(ServerConfig, port=8001)
    args = parser.read(argv)
    config, drafter = from_flags(EngineConfig, args), from_flags(DrafterConfig, args)
    server = from_flags(ServerConfig, args)

    exit_on_signal()
    # These take seconds to import, which `--help` and a mistyped flag need not wait for.
    from minispec.assemble import build_drafter
    from minispec.engine.runner.follower import follow_if_launched
    from minispec.server.lifecycle import claim_port, serve
    from minispec.server.worker import Worker

    follow_if_launched(config)
    listener = claim_port(server)
    name = drafter.name or default_name(socket.gethostname(), listener.getsockname()[1])
    log.info("its targets know this drafter as %r", name)
    service = build_drafter(config, dataclasses.replace(drafter, name=name))
    try:
        serve(Worker(service.engine, server, service), listener)
    finally:
        service.close()
        service.engine.close()


def default_name(host: str, port: int) -> str:
    """A host name that is too long loses its middle: pods differ at the end, and hosts in front."""
    name, half = f"{host}:{port}", MAX_NAME_CHARS // 2
    return name if len(name) <= MAX_NAME_CHARS else f"{name[: half - 1]}~{name[-half:]}"


def draft_for_owner(engine: dict[str, Any], drafter: dict[str, Any], error_file: str) -> None:
    """As the `Child` of an `OwnedProposer`, with no HTTP."""
    from minispec.assemble import build_drafter
    from minispec.engine.device import collector

    try:
        service = build_drafter(EngineConfig(**engine), DrafterConfig(**drafter))
    except MinispecError as error:
        Path(error_file).write_text(str(error))  # for the owner to raise
        sys.exit(1)
    if service.engine.runner.asynchronous:
        collector.calm()
    while True:
        service.step()
        if not service.busy:
            service.link.arrived.wait(1)


if __name__ == "__main__":
    run_command(main)
