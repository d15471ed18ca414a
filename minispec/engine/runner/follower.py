"""The life of a tensor-parallel rank other than 0."""

import logging
import signal
import sys
from pathlib import Path
from typing import Any

from minispec.api.errors import MinispecError, first_line
from minispec.config import EngineConfig
from minispec.engine.model.files import ModelFiles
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
            elif batch.update:
                runner.overwrite(batch.update, None)
            elif batch.tokens:
                runner.run_shard(batch)
    except RuntimeError as error:
        raise MinispecError(f"rank {ranks.rank} stops: {first_line(error)}") from error
    finally:
        runner.close()


def follow_parent(settings: dict[str, Any], rank: int, store: str) -> None:
    """As a `Child` of rank 0."""
    config = EngineConfig(**settings)
    follow(config, Ranks.beside(Path(store), rank, config.tensor_parallel_size))
