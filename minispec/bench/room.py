"""One target serves all methods, so its pool must leave room for every one of them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from minispec.api.errors import ConfigError
from minispec.assemble import build_proposer, share_gpu
from minispec.bench.methods import Method
from minispec.config import EngineConfig, SpeculativeConfig
from minispec.config.plugins import is_plugin
from minispec.engine.device import hardware
from minispec.engine.proposer import Proposer

Settings = dict[str, Any]  # of a SpeculativeConfig


def make_room(
    target: EngineConfig, speculative: SpeculativeConfig, methods: Mapping[str, Method]
) -> tuple[EngineConfig, SpeculativeConfig, list[Settings]]:
    """Size the pools. Also returns the heads and users' proposers, which ask for their own room."""
    guests: dict[tuple[str | None, str | None], Settings] = {}
    drafters: set[tuple[str | None, bool]] = set()  # a model, and whether it has its own process
    for name, method in methods.items():
        model = method.model or speculative.model
        head = method.has_head(target, speculative)
        if head and method.kind == "remote":
            raise ConfigError(
                f"the method {name} needs a draft model, but {model} is a head, which runs in the "
                "target's process: use standalone or standalone-auto"
            )
        if head or is_plugin(method.proposer):
            guests[method.proposer, model] = method.settings(target, speculative)
        elif method.policy:
            drafters.add((model, method.kind == "remote"))
    room_for = list(guests.values())
    if drafters and _must_divide_gpu(target, speculative):
        [model, *others] = {model for model, _ in drafters}
        if others:
            raise ConfigError(
                "several draft models cannot divide the target's GPU by themselves; give "
                "--draft-device, or --draft-gpu-memory-utilization and --gpu-memory-utilization"
            )
        with proposers(target, room_for) as built:
            own_process = [remote for _, remote in drafters]
            drafter = dataclasses.replace(speculative, model=model)
            target, sized = share_gpu(target, drafter, own_process, built)
        speculative = dataclasses.replace(speculative, num_kv_blocks=sized.num_kv_blocks)
    return target, speculative, room_for


@contextlib.contextmanager
def proposers(target: EngineConfig, room_for: Sequence[Settings]) -> Iterator[list[Proposer]]:
    """Built only to be asked how much memory they need."""
    built: list[Proposer] = []
    try:
        for settings in room_for:
            built.append(build_proposer(target, SpeculativeConfig.from_dict(settings)))
        yield built
    finally:
        while built:
            built.pop().close()


def _must_divide_gpu(target: EngineConfig, speculative: SpeculativeConfig) -> bool:
    if target.simulated or speculative.gpu_memory_utilization:
        return False
    return speculative.shares_gpu(target) and hardware.choose_device(target.device).type != "cpu"
