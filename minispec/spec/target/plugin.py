"""A user's proposer, named as `module:Class`, with the trace that the built-in ones write."""

import dataclasses
import time
from collections.abc import Sequence
from typing import cast

from minispec.api.errors import ConfigError
from minispec.config import SpeculativeConfig
from minispec.config.plugins import instantiate, load_class
from minispec.engine.core import Engine
from minispec.engine.proposer import Proposer, Step
from minispec.engine.request import Request
from minispec.spec.target.trace import Trace


class Traced(Proposer):
    """Goes in front of the user's class, whose other hooks and attributes stay as they are."""

    _round_trace: Trace
    _proposing_s = 0.0

    def attach(self, engine: Engine) -> None:
        self._round_trace.attach(engine)
        super().attach(engine)

    def propose(self, requests: Sequence[Request]) -> None:
        started_s = time.monotonic()
        super().propose(requests)
        self._proposing_s = time.monotonic() - started_s

    def observe(self, step: Step) -> None:
        super().observe(step)
        mode = type(self).__name__
        self._round_trace.round(step, mode=mode, wait_s=self._proposing_s, drafter_steps=[])

    def close(self) -> None:
        self._round_trace.close()
        super().close()


def make_proposer(name: str, config: SpeculativeConfig) -> Proposer:
    cls = load_class(name)
    if not issubclass(cls, Proposer):
        hint = "; a policy goes in --spec-policy" if hasattr(cls, "plan") else ""
        raise ConfigError(f"{name} is no subclass of minispec.Proposer{hint}")
    if not config.trace:
        return cast(Proposer, instantiate(name, cls, config))
    untraced = dataclasses.replace(config, trace=None)  # or a built-in base would write it too
    proposer: Traced = instantiate(name, type(cls.__name__, (Traced, cls), {}), untraced)
    proposer._round_trace = Trace(config.trace)
    return proposer


def trace_of(proposer: Proposer) -> Trace | None:
    """Of one that `build_proposer` made."""
    return (
        proposer._round_trace if isinstance(proposer, Traced) else getattr(proposer, "trace", None)
    )
