"""`bench plan`: predicts a deployment's speed, latency and cost from its step costs."""

import bisect
import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minispec.bench.simulate import System, simulate
from minispec.bench.traces import read_trace
from minispec.config import Config
from minispec.curves import curve, parse_points
from minispec.errors import ConfigError
from minispec.flags import parse_counts
from minispec.options import option
from minispec.spec.policy import POLICIES

METHODS = ("plain", "standalone", *POLICIES)
CHOOSE_THEIR_LENGTH = ("plain", "pearl", "auto")


@dataclass(frozen=True)
class PlanConfig(Config):
    """The deployment."""

    trace: str | None = option(None, "take the next three, where not given, from this trace")
    target_ms: str | None = option(None, "a pass by its tokens, like 1:160,4:170,64:900, or flat")
    drafter_ms: str | None = option(None, "a draft step by its sequences, likewise")
    acceptance: float | None = option(None, "how often a guess is right", ge=0, le=1)
    link_latency_ms: float = option(0.0, "of a round trip", ge=0)
    targets: int = option(1, "that share the drafter; speeds are for each", ge=1, le=64)
    methods: str = option(",".join(METHODS), "a comma-separated list")
    num_speculative_tokens: str = option("1,2,3,4,6", "the draft lengths to choose from")
    concurrency: str = option("1", "a comma-separated list of batch sizes")
    request_rate: float | None = option(None, "requests a second, in place of --concurrency", gt=0)
    max_num_seqs: int = option(128, "the largest batch at that rate", ge=1, le=4096)
    output_len: int = option(256, "tokens in an answer", ge=1)
    prefill_ms: float = option(0.0, "the target's time for a prompt", ge=0)
    target_cost: float | None = option(None, "of a target, for an hour", ge=0)
    drafter_cost: float = option(0.0, "of a remote drafter, for an hour", ge=0)


def ordinary_throughput(
    batch: int, length: float, gamma: int, target_s: float, draft_s: float
) -> float:
    """The paper's Eq. 1, which charges a repair to every round."""
    return batch * length / (target_s + (gamma - 1) * draft_s)


def parallel_throughput(batch: int, length: float, rollback_ratio: float, target_s: float) -> float:
    """The paper's Eq. 2. It equals Eq. 1 at `Measurements.critical_ratio`, which is Eq. 3."""
    return batch * (rollback_ratio + (1 - rollback_ratio) * length) / target_s


def throughput(system: System, method: str, num_drafts: int, batch: int) -> float:
    """One target's tokens a second while it decodes a constant batch."""
    if method == "plain":
        return batch / system.target_s(batch)
    if method == "standalone":
        length = sum(system.acceptance**index for index in range(num_drafts + 1))
        costs = system.target_s(batch * (num_drafts + 1)), system.drafter_s(batch)
        return ordinary_throughput(batch, length, num_drafts + 1, *costs)
    rounds = min(1500, max(24, 3000 // (batch * system.targets)))
    return (
        simulate(system, POLICIES[method], num_drafts, batch, rounds).tokens_per_s / system.targets
    )


def predict(config: PlanConfig) -> list[dict[str, Any]]:
    """A row for each load and method, at that method's best draft length."""
    system = _system(config)
    methods = [name.strip() for name in config.methods.split(",")]
    if unknown := set(methods) - set(METHODS):
        raise ConfigError(f"--methods: {min(unknown)!r} is not one of {', '.join(METHODS)}")
    lengths = parse_counts("--num-speculative-tokens", config.num_speculative_tokens)
    loads = [None] if config.request_rate else parse_counts("--concurrency", config.concurrency)
    rows = []
    for batch in loads:
        own = [
            min(
                (_row(config, system, method, count, batch) for count in _lengths(method, lengths)),
                key=lambda row: row["latency_s"],
            )
            for method in methods
        ]
        best = min(own, key=lambda row: row["latency_s"])
        rows += [row | {"best": row is best and math.isfinite(row["latency_s"])} for row in own]
    return rows


def _lengths(method: str, lengths: list[int]) -> list[int]:
    return [max(lengths)] if method in CHOOSE_THEIR_LENGTH else lengths


def _row(
    config: PlanConfig, system: System, method: str, count: int, batch: int | None
) -> dict[str, Any]:
    speed = functools.cache(functools.partial(throughput, system, method, count))
    prefill_s, tokens = config.prefill_ms / 1000, config.output_len
    if batch:
        total = tokens / (prefill_s + tokens / speed(batch))
        latency_s = batch * tokens / total
    else:
        # Little's law: the batch is the rate times the time that a request spends decoding. So it
        # grows until its throughput, in the time that prompts leave, meets the demand.
        assert config.request_rate
        left = max(1e-9, 1 - config.request_rate * prefill_s)
        total, sizes = config.request_rate * tokens, range(1, config.max_num_seqs + 1)
        batch = 1 + bisect.bisect_left(sizes, total, key=lambda size: speed(size) * left)
        if batch in sizes:
            latency_s = prefill_s + tokens * batch / (speed(batch) * left)
        else:
            batch, latency_s = sizes[-1], math.inf
            total = tokens / (prefill_s + tokens / speed(batch))
    hourly = config.target_cost
    if hourly is not None and method in POLICIES:
        hourly += config.drafter_cost / config.targets
    return {
        "method": method,
        "drafts": None if method in CHOOSE_THEIR_LENGTH else count,
        "batch": batch,
        "output_tokens_per_s": total,
        "latency_s": latency_s,
        "cost_per_million_tokens": hourly and hourly / 3600 / total * 1e6,
    }


COLUMNS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "method": lambda row: row["method"] + (" (best)" if row["best"] else ""),
    "drafts": lambda row: row["drafts"],
    "batch": lambda row: row["batch"],
    "predicted tok/s": lambda row: row["output_tokens_per_s"],
    "predicted latency s": lambda row: (
        row["latency_s"] if row["latency_s"] < math.inf else "overloaded"
    ),
    "cost of 1M tokens": lambda row: row["cost_per_million_tokens"],
}


def _system(config: PlanConfig) -> System:
    target, drafter, acceptance = _fit(config.trace) if config.trace else ({}, {}, None)
    target = parse_points("--target-ms", config.target_ms) or target
    drafter = parse_points("--drafter-ms", config.drafter_ms) or drafter
    acceptance = acceptance if config.acceptance is None else config.acceptance
    if not target or not drafter or acceptance is None:
        raise ConfigError(
            "give --target-ms, --drafter-ms and --acceptance, or a --trace with drafts"
        )
    return System(
        curve(target), curve(drafter), acceptance, config.link_latency_ms / 1000, config.targets
    )


def _fit(path: str) -> tuple[dict[int, float], dict[int, float], float | None]:
    rounds = [each for each in read_trace(path) if not each.prefill]
    passes, steps = defaultdict(list), defaultdict(list)
    for each in rounds:
        passes[each.tokens].append(each.verify_s)
        for _, seconds in each.drafter_steps:
            steps[max(1, len(each.drafted))].append(seconds)
    pairs = [pair for each in rounds for pair in zip(each.drafted, each.accepted, strict=True)]
    judged = sum(min(drafted, accepted + 1) for drafted, accepted in pairs)
    return (
        {count: statistics.mean(times) for count, times in passes.items()},
        {count: statistics.mean(times) for count, times in steps.items()},
        sum(accepted for _, accepted in pairs) / judged if judged else None,
    )
