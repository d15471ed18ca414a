"""Serve a target model, which checks a drafter's guesses and so decodes faster."""

from collections.abc import Sequence

from minispec.cli.command import ServerParser, speculative_config
from minispec.cli.flags import from_flags, run_command
from minispec.config import EngineConfig, ServerConfig, SpeculativeConfig
from minispec.server.signals import exit_on_signal


def main(argv: Sequence[str] | None = None, prog: str = "python -m minispec.target") -> None:
    parser = ServerParser(prog, __doc__)
    for cls in (EngineConfig, SpeculativeConfig, ServerConfig):
        parser.add_config(cls)
    args = parser.read(argv)
    config, server = from_flags(EngineConfig, args), from_flags(ServerConfig, args)
    speculative = speculative_config(args)

    exit_on_signal()
    # These take seconds to import, which `--help` and a mistyped flag need not wait for.
    from minispec.assemble import build_target
    from minispec.engine.runner.follower import follow_if_launched
    from minispec.server.lifecycle import claim_port, serve
    from minispec.server.worker import Worker

    follow_if_launched(config)
    listener = claim_port(server)
    engine = build_target(config, speculative)
    try:
        serve(Worker(engine, server), listener)
    finally:
        engine.close()


if __name__ == "__main__":
    run_command(main)
