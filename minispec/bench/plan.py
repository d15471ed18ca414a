"""`bench plan`: predicts a deployment's speed, latency and cost from its step costs."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

from minispec.api.errors import ConfigError
from minispec.bench.deployment import METHODS, Deployment, PlanConfig, deployments
from minispec.bench.methods import Method, split_methods
from minispec.bench.report import Row
from minispec.bench.simulate import System, simulate
from minispec.cli.flags import parse_counts
from minispec.config.plugins import describe_error, is_plugin
from minispec.spec.policy.builtin import make_policy

CHOOSE_THEIR_LENGTH = ("plain", "pearl", "auto")

Speed = Callable[[int], float]  # one target's tokens a second, by its batch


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
        return batch / system.pass_s(batch, batch)
    if method == "standalone":
        length = sum(system.acceptance**index for index in range(num_drafts + 1))
        costs = system.pass_s(batch * (num_drafts + 1), batch), system.drafter_s(batch)
        return ordinary_throughput(batch, length, num_drafts + 1, *costs)
    rounds = min(1500, max(24, 3000 // (batch * system.targets)))
    try:
        totals = simulate(system, lambda: make_policy(method), num_drafts, batch, rounds)
    except Exception as error:
        if not is_plugin(method):
            raise
        raise ConfigError(f"{method}: {describe_error(error)}") from error
    return totals.tokens_per_s / system.targets


def predict(config: PlanConfig) -> list[Row]:
    """A row for each acceptance, load and method, at that method's best draft length."""
    methods = split_methods(config.methods)
    for name in methods:
        _check(name)
    lengths = parse_counts("--num-speculative-tokens", config.num_speculative_tokens)
    loads = [None] if config.request_rate else parse_counts("--concurrency", config.concurrency)
    cases = [deployments(config, methods != ["plain"], each) for each in config.acceptances]
    rows = []
    for (alone, beside), concurrency in itertools.product(cases, loads):
        own = [
            _row(config, beside if name == "standalone" else alone, name, lengths, concurrency)
            for name in methods
        ]
        best = min(own, key=lambda row: row["latency_s"])
        plain = next((row["output_tokens_per_s"] for row in own if row["method"] == "plain"), None)
        for row in own:
            row["best"] = row is best and math.isfinite(row["latency_s"])
            row["speedup"] = row["output_tokens_per_s"] / plain if plain and concurrency else None
        rows += own
    return rows


def _check(name: str) -> None:
    if name in METHODS:
        return
    method = Method.parse(name) if is_plugin(name) else None
    if method is None or method.model:
        raise ConfigError(
            f"--methods: {name!r} is not one of {', '.join(METHODS)}, or module:Class"
        )
    if method.changes:
        raise ConfigError(f"{name}: in a plan, only the class's own parameters are arguments")
    if method.kind != "remote":
        raise ConfigError(f"{name} is a proposer: only `bench run` can tell how well it guesses")


def _row(
    config: PlanConfig,
    deployment: Deployment,
    method: str,
    lengths: list[int],
    concurrency: int | None,
) -> Row:
    system, prefill_s, tokens = deployment.system, deployment.prefill_s, config.output_len
    speeds: dict[int, Speed] = {
        count: functools.cache(functools.partial(throughput, system, method, count))
        for count in ([max(lengths)] if method in CHOOSE_THEIR_LENGTH else lengths)
    }
    limit = concurrency or config.max_num_seqs
    if deployment.max_batch == 0:
        raise ConfigError(f"{method}: both models on one {config.gpu} leave no room for a request")
    limit = min(limit, deployment.max_batch or limit)
    if concurrency:
        count, batch = max(speeds, key=lambda count: speeds[count](limit)), limit
        total = tokens / (prefill_s + tokens / speeds[count](batch))
        latency_s = concurrency * tokens / total
    else:
        # Little's law: the batch is the rate times the time that a request spends decoding. So it
        # grows until its throughput, in the time that prompts leave, meets the demand.
        assert config.request_rate
        left = max(1e-9, 1 - config.request_rate * prefill_s)
        total = config.request_rate * tokens
        count, batch = _settle(speeds, total / left, limit, system.pass_s(1, 1))
        speed = speeds[count](batch)
        latency_s = prefill_s + tokens * batch / (speed * left)
        if speed * left < total:
            total, latency_s = tokens / (prefill_s + tokens / speed), math.inf
    hourly = config.target_cost
    if hourly is not None and method not in ("plain", "standalone"):
        hourly += config.drafter_cost / config.targets
    return {
        "method": method,
        "drafts": None if method in CHOOSE_THEIR_LENGTH else count,
        "concurrency": concurrency,
        "batch": batch,
        "output_tokens_per_s": total,
        "latency_s": latency_s,
        "cost_per_million_tokens": hourly and hourly / 3600 / total * 1e6,
        "acceptance": None if method == "plain" else system.acceptance,
        "plain_pass_s": system.pass_s(batch, batch),
        "draft_step_s": None if method == "plain" else system.drafter_s(batch),
        "prefill_s": prefill_s,
    }


def _settle(speeds: dict[int, Speed], demand: float, limit: int, pass_s: float) -> tuple[int, int]:
    """The draft length and the batch at which `demand` is met soonest, or else `limit` is reached.

    Each speed is a simulation, so few are asked for. A length that is no faster at the best batch
    so far cannot do with a smaller one.
    """
    middle = sorted(speeds)[len(speeds) // 2]
    batch = smallest_batch(speeds[middle], demand, limit, guess=demand * pass_s / 2)
    best = middle
    for count, speed in speeds.items():
        if speed(batch) > speeds[best](batch):
            best, batch = count, smallest_batch(speed, demand, batch, guess=batch)
    return best, batch


def smallest_batch(speed: Speed, demand: float, limit: int, guess: float) -> int:
    """That meets `demand`, or else `limit`. A bisection that probes where the secant points."""
    too_small, enough = 0, limit + 1
    last_batch, last_speed = 0, 0.0
    while enough - too_small > 1:
        batch = min(max(math.ceil(guess), too_small + 1), enough - 1)
        if speed(batch) >= demand:
            enough = batch
        else:
            too_small = batch
        slope = (speed(batch) - last_speed) / (batch - last_batch)
        guess = batch + (demand - speed(batch)) / slope if slope > 0 else (too_small + enough) / 2
        last_batch, last_speed = batch, speed(batch)
    return min(enough, limit)


def _ms(seconds: float | None) -> float | None:
    return 1000 * seconds if seconds else None


COLUMNS: dict[str, Callable[[Row], Any]] = {
    "method": lambda row: row["method"] + (" (best)" if row["best"] else ""),
    "drafts": lambda row: row["drafts"],
    "concurrency": lambda row: row["concurrency"],
    "batch": lambda row: row["batch"],
    "predicted tok/s": lambda row: row["output_tokens_per_s"],
    "speed-up": lambda row: row["speedup"],
    "predicted latency s": lambda row: (
        row["latency_s"] if row["latency_s"] < math.inf else "overloaded"
    ),
    "cost of 1M tokens": lambda row: row["cost_per_million_tokens"],
    "acceptance": lambda row: row["acceptance"],
    "plain pass ms": lambda row: _ms(row["plain_pass_s"]),
    "draft step ms": lambda row: _ms(row["draft_step_s"]),
    "prompt ms": lambda row: _ms(row["prefill_s"]),
}
