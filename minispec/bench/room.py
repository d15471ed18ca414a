"""One target serves all methods, so its pool must leave room for every one of them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from minispec.api.errors import ConfigError
from minispec.assemble import build_proposer, share_gpu
from minispec.bench.methods import Method
from minispec.config import DrafterConfig, EngineConfig, SpeculativeConfig
from minispec.config.plugins import is_plugin
from minispec.engine.device import hardware
from minispec.engine.proposer import Proposer

Settings = dict[str, Any]  # of a SpeculativeConfig


def make_room(
    target: EngineConfig, speculative: SpeculativeConfig, methods: Mapping[str, Method]
) -> tuple[EngineConfig, SpeculativeConfig, list[Settings]]:
    """Size the pools. Also returns the heads and users' proposers, which ask for their own room."""
    guests: dict[tuple[str | None, str | None], Settings] = {}
    copies: dict[tuple[EngineConfig, DrafterConfig | None], SpeculativeConfig] = {}  # of models
    for name, method in methods.items():
        drafting = method.drafting(speculative)
        head = method.has_head(target, speculative)
        if head and method.kind == "remote":
            raise ConfigError(
                f"the method {name} needs a draft model, but {drafting.model} is a head, which "
                "runs in the target's process: use standalone or standalone-auto"
            )
        if is_plugin(method.proposer):  # all of them last for the run, and heads take turns
            guests[name, None] = method.settings(target, speculative)
        elif head:
            guests[None, drafting.model] = method.settings(target, speculative)
        elif method.policy and _must_divide_gpu(target, drafting):
            process = drafting.drafter_config() if method.kind == "remote" else None
            copies[drafting.engine_config(target), process] = drafting
    room_for = list(guests.values())
    own_process = [process is not None for _, process in copies]
    if not copies or (target.simulated and any(own_process)):  # they stand for separate cards
        return target, speculative, room_for
    if len({model for model, _ in copies}) > 1:
        raise ConfigError(
            "several draft models cannot divide the target's GPU by themselves; give "
            "--draft-device, or --draft-gpu-memory-utilization and --gpu-memory-utilization"
        )
    with proposers(target, room_for) as built:
        target, sized = share_gpu(target, next(iter(copies.values())), own_process, built)
    return target, dataclasses.replace(speculative, num_kv_blocks=sized.num_kv_blocks), room_for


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
    if speculative.gpu_memory_utilization or not speculative.shares_gpu(target):
        return False
    if target.simulated:
        return bool(target.simulated_gpu)
    return hardware.choose_device(target.device).type != "cpu"
