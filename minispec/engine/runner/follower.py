"""The life of a tensor-parallel rank other than 0."""

import logging
import signal
import sys
from pathlib import Path

from minispec.api.errors import MinispecError
from minispec.cli.flags import Parser, from_flags, run_command
from minispec.config.settings import EngineConfig
from minispec.engine.children import exit_with_parent
from minispec.engine.model.files import ModelFiles, first_line
from minispec.engine.parallel.ranks import Ranks, launched_rank
from minispec.engine.runner.runner import Runner


def follow_if_launched(config: EngineConfig) -> None:
    """Under `torchrun` every rank runs the same program. All but rank 0 stay here, then exit."""
    if launched_rank(config.tensor_parallel_size):
        follow(config, Ranks.form(config))
        sys.exit(0)


def follow(config: EngineConfig, ranks: Ranks) -> None:
    logging.getLogger("minispec").setLevel(logging.WARNING)
    runner = Runner(config, ModelFiles.of(config), ranks)
    for number in (signal.SIGTERM, signal.SIGINT):  # rank 0 drains, and needs us until it has
        signal.signal(number, signal.SIG_IGN)
    try:
        while batch := ranks.receive():
            if batch.record_anew:
                runner.record_graphs()
            elif batch.tokens:
                runner.run_shard(batch)
    except RuntimeError as error:
        raise MinispecError(f"rank {ranks.rank} stops: {first_line(error)}") from error
    finally:
        runner.close()


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_config(EngineConfig)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--store", type=Path, required=True)
    args = parser.parse_args()
    exit_with_parent([args.store])
    config = from_flags(EngineConfig, args)
    follow(config, Ranks.beside(args.store, args.rank, config.tensor_parallel_size))


if __name__ == "__main__":
    run_command(main)
