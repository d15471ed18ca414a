"""What `/metrics` and the log line say about speculation and about each drafter."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from minispec.config import DrafterConfig
from minispec.server.metrics import Monitor
from tests.spec.policy.test_auto import FLAT, make_world, models, speedup  # noqa: F401
from tests.support.engines import generate, greedy
from tests.support.world import World


def scrape(world):
    text = Monitor(world.engine, world.proposer.status).exposition("m").decode()
    return {family.name: family for family in text_string_to_metric_families(text)}


def by_label(world, name, label):
    return {sample.labels[label]: sample.value for sample in scrape(world)[name].samples}


def test_a_good_and_a_useless_drafter_are_told_apart(models, caplog):  # noqa: F811
    world = World(models[0], step_s=FLAT, speculative={"policy": "auto"})
    world.add_drafter(models[1], 0.005, DrafterConfig(name="good"))
    world.add_drafter(models[2], 0.02, DrafterConfig(name="useless"))
    monitor, started = Monitor(world.engine, world.proposer.status), world.now
    speedup(world, batch=2, count=60)
    seconds = world.now - started
    accepted, judged, reply_s = (
        by_label(world, f"minispec:drafter_{name}", "drafter")
        for name in ("accepted_tokens", "judged_tokens", "reply_seconds")
    )
    assert accepted["good"] / judged["good"] > 0.6
    assert accepted["useless"] / judged["useless"] < 0.1 and judged["useless"] >= 16
    assert reply_s["good"] < 0.015 < reply_s["useless"] < 0.06
    [spent] = scrape(world)["minispec:round_seconds"].samples
    assert spent.value == pytest.approx(seconds, rel=0.1)
    with caplog.at_level(logging.INFO):
        monitor.log_now_and_then(0)
    assert f"'good' is right {accepted['good'] / judged['good']:.0%}" in caplog.text
    assert "'useless' is right" in caplog.text


def test_the_reported_speed_up_is_the_true_one(models):  # noqa: F811
    world = make_world(*models[:2])
    true = speedup(world, count=150)
    plain, spent = (scrape(world)[f"minispec:{n}_seconds"].samples[0] for n in ("plain", "round"))
    assert plain.value / spent.value == pytest.approx(true, rel=0.07) and true > 1.5
    drafted, accepted = (
        by_label(world, f"vllm:spec_decode_num_{kind}_tokens_per_pos", "position")
        for kind in ("draft", "accepted")
    )
    assert drafted["0"] == world.engine.stats.speculation.rounds > drafted["2"] > accepted["2"] > 0
    for name, family in scrape(world).items():
        assert len(family.documentation.split()) > 3 and "own status" not in family.documentation, (
            name
        )


@pytest.mark.parametrize("cause", ["poor_guesses", "slow_link", "load"])
def test_auto_says_why_it_rests(models, cause):  # noqa: F811
    world = make_world(models[0], models[2 if cause == "poor_guesses" else 1])
    world.network.latency_s = 0.3 if cause == "slow_link" else 0.0005
    if cause == "load":
        world.step_s = lambda tokens: 0.02 * tokens
    speedup(world, batch=8 if cause == "load" else 1, count=50)
    rests = by_label(world, "minispec:rests", "cause")
    assert rests.pop(cause) >= 16 and not any(rests.values())


def test_labels_go_with_their_drafters(models):  # noqa: F811
    world = World(models[0])
    for number in range(3):
        node = world.add_drafter(models[1], config=DrafterConfig(name=f"pod-{number}"))
        assert list(by_label(world, "minispec:drafter_sessions", "drafter")) == [f"pod-{number}"]
        world.kill(node)
        world.idle(6)
    assert "minispec:drafter_sessions" not in scrape(world)


def test_the_targets_own_matches_are_not_a_drafters_drafts(models):  # noqa: F811
    world = make_world(models[0], models[2], cost=FLAT)
    result = world.engine.add_request("a", [5] * 40, greedy(60, logit_bias={5: 100}))
    world.nodes[0].drafter.config = DrafterConfig(synthetic_acceptance=0)
    world.nodes[0].drafter.rng = SimpleNamespace(random=np.ones)  # no alternative is right either
    generate(world.engine, [], [])
    status = world.proposer.status()
    [name] = by_label(world, "minispec:drafter_sessions", "drafter")
    assert result.speculation.accepted > 40
    assert status[f"drafter_judged_tokens/{name}"] > status[f"drafter_accepted_tokens/{name}"] == 0


def test_no_figure_is_shown_before_it_is_measured(models):  # noqa: F811
    shown = scrape(make_world(*models[:2]))
    assert "minispec:drafter_sessions" in shown
    assert not {"minispec:drafter_reply_seconds", "minispec:drafter_worth"} & set(shown)
