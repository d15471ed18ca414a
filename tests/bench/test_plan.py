"""The planner against the paper's equations, and against real engines on a fake clock."""

import json
import math

import pytest

from minispec.api.errors import ConfigError
from minispec.bench.__main__ import main
from minispec.bench.deployment import PlanConfig
from minispec.bench.plan import (
    ordinary_throughput,
    parallel_throughput,
    predict,
    smallest_batch,
    throughput,
)
from minispec.bench.simulate import System, simulate
from minispec.config import DrafterConfig
from minispec.config.curves import curve
from minispec.spec.policy.builtin import POLICIES
from minispec.spec.policy.plan import Measurements
from tests.support.engines import greedy
from tests.support.world import World

FLAT = System(curve({1: 0.03}), curve({1: 0.005}), 0.7)


def test_large_batches_follow_equations_1_to_3():
    ordinary, parallel = (
        simulate(FLAT, POLICIES[name], 3, 64) for name in ("ordinary", "parallel")
    )
    length = 1 + 0.7 + 0.7**2 + 0.7**3
    assert ordinary.tokens_per_s == pytest.approx(64 * length / 0.045, rel=0.02)
    equation_2 = parallel_throughput(64, length, parallel.rollback_ratio, 0.03)
    assert parallel.tokens_per_s == pytest.approx(equation_2, rel=0.02)
    critical = Measurements(0.03, 0.005, length, 0, 3).critical_ratio
    equation_1 = ordinary_throughput(64, length, 4, 0.03, 0.005)
    assert parallel_throughput(64, length, critical, 0.03) == pytest.approx(equation_1)


@pytest.mark.parametrize(("batch", "draft_s", "round_trip_s"), [(1, 0.015, 0.001), (4, 0.03, 0.04)])
@pytest.mark.parametrize("policy", POLICIES)
def test_the_simulator_agrees_with_the_engines(target, policy, batch, draft_s, round_trip_s):
    cost = curve({1: 0.1, 16: 0.16})
    world = World(
        target,
        step_s=cost,
        speculative={"policy": policy, "num_speculative_tokens": 3},
        block_size=16,
    )
    world.network.latency_s = round_trip_s / 2
    config = DrafterConfig(synthetic_acceptance=0.75, max_branches=0)
    world.proposer.real_text = False  # the same token throughout, as in the simulator
    world.add_drafter(target, draft_s, config, block_size=16)
    started, stats = world.now, world.engine.stats
    for index in range(batch):
        world.engine.add_request(str(index), [5], greedy(900, logit_bias={9: 100}))
    while stats.generation_tokens < 600:
        world.engine.step()
    predicted = throughput(System(cost, curve({1: draft_s}), 0.75, round_trip_s), policy, 3, batch)
    assert stats.generation_tokens / (world.now - started) == pytest.approx(predicted, rel=0.12)


def test_the_batch_follows_from_the_rate_by_littles_law():
    settings = {"target_ms": "20", "drafter_ms": "2", "acceptance": 0.8, "output_len": 100}
    [row] = predict(PlanConfig(**settings, methods="plain", request_rate=9.9, target_cost=3.6))
    assert (row["batch"], row["latency_s"]) == (20, pytest.approx(2.0))
    assert row["cost_per_million_tokens"] == pytest.approx(1000 / 990)
    plain, local = predict(PlanConfig(**settings, methods="plain,standalone", request_rate=80))
    assert plain["latency_s"] == float("inf") and local["best"] and local["drafts"] > 3


def test_a_curve_goes_on_at_its_broad_slope_and_not_at_its_last_wiggle():
    cost = curve({1: 1.0, 10: 10.0, 19: 21.0, 20: 20.0})
    assert [cost(x) for x in (1, 5, 19, 30)] == pytest.approx([1, 5, 21, 30])


@pytest.mark.parametrize(
    "speed",
    [
        lambda batch: 30.0 * batch,
        lambda batch: batch / (0.03 + 0.0004 * batch),
        lambda batch: 400 * math.sqrt(batch),
        lambda batch: min(50.0 * batch, 2000),
    ],
)
def test_the_smallest_batch_is_found_in_fewer_probes_than_by_bisection(speed):
    probes, demands = [], range(10, 5000, 70)
    for demand in demands:
        asked = set()
        found = smallest_batch(lambda b, a=asked: a.add(b) or speed(b), demand, 128, demand / 60)
        assert found == next((b for b in range(1, 129) if speed(b) >= demand), 128)
        probes.append(len(asked))
    assert sum(probes) < 5 * len(demands) and max(probes) < 12


def test_a_researchers_policy_is_planned_under_its_own_name():
    name = "tests.bench.ideas:TwoDrafts"
    config = PlanConfig(
        target_ms="30",
        drafter_ms="5",
        acceptance=0.7,
        methods=name,
        concurrency="64",
        num_speculative_tokens="4",
        target_cost=3,
        drafter_cost=0.6,
    )
    [row] = predict(config)
    equation_1 = ordinary_throughput(64, 1 + 0.7 + 0.7**2, 3, 0.03, 0.005)
    assert row["method"] == name
    assert row["output_tokens_per_s"] == pytest.approx(equation_1, rel=0.03)
    assert row["cost_per_million_tokens"] == pytest.approx(1000 / row["output_tokens_per_s"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ngram", "not one of"),
        ("nowhere:Idea", "cannot import nowhere:Idea"),
        ("tests.bench.ideas:RightRightWrong", "is a proposer"),
        ("tests.bench.ideas:Divides", r"Divides: ZeroDivisionError.*in plan, \S+ideas.py:\d+"),
    ],
)
def test_a_method_that_cannot_be_planned_gets_the_cause(name, message):
    with pytest.raises(ConfigError, match=message):
        predict(PlanConfig(target_ms="30", drafter_ms="5", acceptance=0.7, methods=name))


def test_a_traces_warm_up_is_left_out_and_a_tree_counts_by_its_depth(tmp_path):
    line = {"version": 1, "start_s": 0, "wait_s": 0, "mode": "auto", "prefill": False, "tokens": 8}
    line |= {"drafted": [7], "depth": [3], "verify_s": 0.02, "drafter_steps": [[0, 0.004]]}
    lines = [line | {"accepted": [0], "verify_s": 9, "warm_up": True}]
    lines += [line | {"accepted": [3]}, line | {"accepted": [1]}]
    (trace := tmp_path / "trace.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    [row] = predict(PlanConfig(str(trace), methods="standalone"))
    assert (row["plain_pass_s"], row["acceptance"]) == (0.02, 4 / 5)


def test_a_list_of_acceptances_and_an_overload_as_valid_json(capsys):
    flags = ["--target-ms=20", "--drafter-ms=2", "--acceptance=0.1,0.9", "--request-rate=40"]
    main(["plan", *flags, "--methods=standalone", "--json"])
    poor, good = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["predicted"]
    assert (poor["acceptance"], poor["latency_s"]) == (0.1, None)
    assert good["acceptance"] == 0.9 and good["latency_s"] > 0
    with pytest.raises(ConfigError, match="--acceptance takes numbers from 0 to 1"):
        main(["plan", *flags, "--acceptance=0.5,2"])
