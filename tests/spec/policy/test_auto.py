"""The `auto` policy: its parts alone, then real engines on a fake clock."""

import itertools
import math
import random
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest

from minispec import Draft, Offer, Plan
from minispec.config import DrafterConfig, SpeculativeConfig
from minispec.config.curves import curve
from minispec.engine.request import Request
from minispec.engine.sampling.sampler import Sampler
from minispec.kvcache.blocks import BlockPool
from minispec.kvcache.table import BlockTable
from minispec.net.messages import Reply
from minispec.spec.policy.auto import LEAST_SPEEDUP, Auto, AutoPlan
from minispec.spec.policy.builtin import most_drafts
from minispec.spec.policy.calibration import Calibration
from minispec.spec.policy.costs import CostCurve
from minispec.spec.policy.meter import Meter
from minispec.spec.policy.plan import Measurements
from minispec.spec.target.session import TargetSession
from tests.support.engines import generate, greedy, random_prompts
from tests.support.models import save_model
from tests.support.world import World

STEPPED = curve({1: 0.1, 5: 0.11, 6: 0.16, 10: 0.17, 64: 1.0})  # like a CPU's
FLAT = curve({1: 0.1, 1024: 0.12})  # like a GPU's


def make_plan(batch, speedup=2.0, step_s=0.01):
    fields = {"acceptance": 0.8, "step_s": step_s, "speedup": speedup}
    measured = Measurements(0.1, 0, 3, 0, 4, batch, pass_s=np.vectorize(STEPPED), **fields)
    return AutoPlan("auto", 4, measured=measured)


@pytest.mark.parametrize("seed", range(20))
def test_the_lengths_are_the_best_of_all(seed):
    rng = random.Random(seed)
    chances = [[rng.random() ** 0.3 for _ in range(rng.randint(0, 4))] for _ in range(3)]

    def worth(lengths):
        tokens = sum(
            math.prod(c[: i + 1]) for c, n in zip(chances, lengths, strict=True) for i in range(n)
        )
        return tokens - 2.0 * 3 / STEPPED(3) * STEPPED(3 + sum(lengths))

    best = max(itertools.product(*(range(len(c) + 1) for c in chances)), key=worth)
    assert make_plan(3).lengths([Offer(c, 0, True) for c in chances]) == list(best)


@pytest.mark.parametrize("seed", range(20))
def test_whether_a_sampled_draft_is_verified_does_not_depend_on_later_ones(seed):
    rng = random.Random(seed)
    plan, others = make_plan(2), [Offer([0.9, 0.6], 2, True)]
    first, cut = [rng.random() ** 0.3 for _ in range(4)], rng.randint(1, 3)
    seen = set()
    for later in (0.0, 0.5, 1.0):
        offers = [Offer(first[:cut] + [later] * (4 - cut), 0, False), *others]
        own, other = plan.lengths(offers)
        seen.add((min(own, cut), other, plan.patience(offers, 0.001)))
    assert len(seen) == 1


def test_a_wait_must_pay():
    nothing, doomed = Offer([], 4, True), Offer([0.05], 3, True)
    assert make_plan(1).patience([nothing], 0.01) > 0.01
    assert not make_plan(1).patience([nothing], 0.2), "a slow link"
    assert not make_plan(1).patience([doomed], 0.01), "what follows a doomed draft is doomed too"
    assert not make_plan(1).patience([Offer([], 0, True)], 0.0), "nothing is coming"


def test_the_cost_curve_finds_a_step_through_noise_drift_and_hiccups():
    rng, costs = random.Random(0), CostCurve()
    for index in range(300):
        tokens, level = rng.randint(1, 10), 1 + index / 300
        hiccup = 3 if index % 37 == 20 else 1
        costs.add(tokens, STEPPED(tokens) * level * hiccup * rng.gauss(1, 0.04))
    assert costs(np.arange(1, 11)) == pytest.approx([2 * STEPPED(n) for n in range(1, 11)], rel=0.1)
    assert (np.diff(costs(np.arange(1, 2000))) >= 0).all()


def test_calibration_learns_that_a_drafter_is_overconfident():
    rng, calibration = random.Random(0), Calibration()
    truth = {0.95: 0.5, 0.35: 0.1}
    for _ in range(300):
        for confidence, chance in list(truth.items()) * 4:
            calibration.record([([Draft(0, confidence=confidence)], 1, rng.random() < chance)])
        calibration.fade()
    found = {c: calibration.chances([Draft(0, confidence=c)])[0] for c in truth}
    assert found == pytest.approx(truth, abs=0.07)
    assert calibration.acceptance == pytest.approx(0.3, abs=0.05)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A target, a fair drafter and a useless one."""
    shape = {"tokenizer": False, "num_hidden_layers": 1}
    return [save_model(tmp_path_factory.mktemp("m"), noise=n, **shape) for n in (0, 0.1, 30)]


def make_world(target, drafter, policy="auto", cost=STEPPED, step_s=0.012, config=None):
    sizes = {"block_size": 16, "num_kv_blocks": 512}
    world = World(target, step_s=cost, speculative={"policy": policy}, **sizes)
    world.add_drafter(drafter, step_s, config, **sizes)
    return world


def speedup(world, batch=1, count=200, **sampling):
    started, prompts = world.now, random_prompts([1] * batch)
    generate(world.engine, prompts, greedy(count, **sampling))
    return count * world.step_s(batch) / (world.now - started)


def test_branches_spare_waits_and_auto_beats_hybrid(models):
    worlds = [
        make_world(*models[:2], policy, config=DrafterConfig(max_branches=branches))
        for policy, branches in (("hybrid", 8), ("auto", 0), ("auto", 8))
    ]
    hybrid, chain, tree = (speedup(world, count=400) for world in worlds)
    assert tree > 1.03 * chain and chain > hybrid > 1.3
    _, without, with_branches = (
        world.proposer.counts["rollbacks"] / world.proposer.counts["requests"] for world in worlds
    )
    assert with_branches < 0.7 * without


@pytest.mark.parametrize(
    "case", ["useless drafter", "slow drafter", "slow link", "frozen", "heavy load", "hot"]
)
def test_auto_is_never_much_slower_than_plain_decoding(models, case):
    drafter = models[2 if case == "useless drafter" else 1]
    world = make_world(models[0], drafter, step_s=0.3 if case == "slow drafter" else 0.012)
    world.network.latency_s = 0.1 if case == "slow link" else 0.0005
    world.nodes[0].frozen_until = world.now + 999 * (case == "frozen")
    batch, count = (24, 80) if case == "heavy load" else (1, 200)
    assert speedup(world, batch, count, temperature=2.0 * (case == "hot")) > 0.97


def test_a_large_batch_speculates_where_tokens_are_cheap(models):
    auto, hybrid = (make_world(*models[:2], policy, FLAT, 0.005) for policy in ("auto", "hybrid"))
    assert speedup(auto, 40, 40) > speedup(hybrid, 40, 40) > 1.3


def test_a_useless_drafter_is_rested_and_a_good_one_found_again(models):
    world = make_world(models[0], models[2])
    speedup(world)
    assert world.proposer.modes["plain"] > 0.75 * world.proposer.modes.total()
    world.kill(world.nodes[0])
    world.add_drafter(models[1])
    speedup(world, count=120)
    assert speedup(world) > 1.5


def test_a_wedged_drafter_trips_the_breaker_though_nobody_waits_for_it(models):
    world = make_world(*models[:2])
    speedup(world, count=20)
    world.nodes[0].drafter.replies = dict
    assert speedup(world) > 0.97 and world.proposer.counts["breaker_trips"]


def test_branches_give_way_to_the_drafters_own_users(models):
    rows = []
    for users in (0, 4, 16):
        world = make_world(*models[:2])
        [node] = world.nodes
        results = [node.engine.add_request(str(i), [5], greedy(400)) for i in range(users)]
        sizes = [0]

        def measured(work, *rest, compute=node.engine.compute, sizes=sizes):
            sizes.append(sum(item.num_picks - 1 for item in work if item.tree))  # less the trunk
            return compute(work, *rest)

        node.engine.compute = measured
        speedup(world, count=60)
        rows.append(max(sizes))
        assert all(len(result.outputs[0].token_ids) > 40 for result in results)
    assert rows[0] >= 8 and rows[1:] == [2, 0]


@pytest.mark.parametrize(("drafter", "least"), [(1, 1.4), (2, 0.97)])
def test_in_process_drafting_chooses_lengths_too(models, drafter, least):
    world = World(models[0], step_s=STEPPED)
    world.draft_in_process(models[drafter], 0.012)
    assert speedup(world) > least


def test_in_process_drafting_recovers_from_a_stalled_step(models):
    world = World(models[0], step_s=STEPPED)
    world.draft_in_process(models[1], 0.012)
    world.proposer.meter.step_s.add(5.0)
    assert speedup(world) > 1.25


def test_one_slow_step_does_not_stop_in_process_drafting(models):
    world = World(models[0], step_s=STEPPED)
    world.draft_in_process(models[1], 0.012)
    speedup(world)
    runner, delays = world.proposer.drafter.engine.runner, iter([0, 0, 1.0])
    forward = runner.forward
    runner.forward = lambda batch: world.advance(next(delays, 0)) or forward(batch)
    world.proposer.policy.matches = False
    result, rounds = world.engine.add_request("after", [5], greedy(40)), 0
    while not result.finished:
        world.engine.step()
        rounds += 1
    assert next(delays, None) is None and rounds <= result.speculation.rounds + 3


def test_a_batch_is_not_held_to_the_speedup_of_one_stream():
    meter = Meter(7)
    for tokens in (1, 5) * 20:
        meter.record(STEPPED(tokens), [(tokens - 1, tokens - 1)], tokens, 0.0)
    assert meter.speedup > 2.5
    meter.record(STEPPED(2), [(0, 0)] * 2, 2, 0.0)
    assert meter.speedup > 2
    meter.record(STEPPED(8), [(0, 0)] * 8, 8, 0.0)
    assert LEAST_SPEEDUP < meter.speedup < 1.2


def test_requests_that_opt_out_do_not_pay_for_anothers_waits(models):
    world = make_world(*models[:2], cost=FLAT, step_s=0.03)
    started, params = world.now, [greedy(400)] + [greedy(60, speculative=False)] * 30
    for index, each in enumerate(params):
        last = world.engine.add_request(str(index), [5], each)
    while not last.finished:
        world.engine.step()
    assert world.now - started < 1.03 * 60 * FLAT(31)


def test_a_drafter_is_not_judged_while_it_reads(models):
    world = World(models[0], step_s=STEPPED, speculative={"policy": "auto"})
    world.add_drafter(models[0], 0.012, max_num_batched_tokens=1)
    generate(world.engine, random_prompts([400]), greedy(100))
    assert world.proposer.modes["plain"] <= 2 and world.engine.stats.speculation.accepted > 20


def test_sampled_drafts_at_hand_are_never_replaced():
    request = Request([5], 99, Sampler(greedy(temperature=1.0), 1), BlockTable(BlockPool(1, 1)))
    session, q = TargetSession(request, 0, Calibration()), ([7, 8, 9], [0.5, 0.25, 0.25])
    for tokens, expected in [([7], [7]), ([], [7]), ([8, 9], [7]), ([7, 9], [7, 9])]:
        update = session.update(4, verifying=0)
        assert session.take(Reply(0, update.round, "drafts", 1, [Draft(t, *q) for t in tokens]))
        assert [draft.token for draft in session.drafts] == expected


def test_an_increment_without_its_predecessor_is_stale():
    request = Request([5], 99, Sampler(greedy(), 1), BlockTable(BlockPool(1, 1)))
    session = TargetSession(request, 0, Calibration())
    session.update(4)
    for omitted, fresh, expected in [(0, True, [7]), (2, False, [7]), (1, True, [7, 8])]:
        reply = Reply(0, 1, "drafts", 1, [Draft(7 + omitted)], omitted=omitted)
        assert (session.take(reply), [draft.token for draft in session.drafts]) == (fresh, expected)
    session.update(5)
    assert not session.take(Reply(0, 2, "drafts", 1, [Draft(9)], omitted=2))


@pytest.mark.parametrize("remote", [True, False])
def test_auto_measures_and_speculates_when_every_pass_reads_a_prompt(models, remote):
    def rounds_needed(drafter):
        world = make_world(models[0], drafter, cost=FLAT, step_s=0.005)
        if not remote:
            world.draft_in_process(drafter, 0.005)
        world.proposer.meter.tree_nodes = 0  # where rows are free, even a useless tree would gain
        result, rounds = world.engine.add_request("long", [5], greedy(150)), 0
        while not result.finished:
            rounds += 1
            world.engine.add_request(str(rounds), random_prompts([30], rounds)[0], greedy(1))
            world.engine.step()
        assert world.proposer.measured.verify_s == pytest.approx(0.1, rel=0.15)
        return rounds, world.proposer.modes["plain"]

    rounds, plain = rounds_needed(models[1])
    assert rounds < 75 and plain <= 3
    rounds, plain = rounds_needed(models[2])
    assert plain > 0.7 * rounds, "and it still rests a useless drafter"


@pytest.mark.parametrize("policy", ["auto", "hybrid"])
@pytest.mark.parametrize("joins", ["before", "later"])
def test_a_healthy_drafter_does_not_trip_the_breaker_at_batch_128(models, policy, joins):
    sizes = {"block_size": 16, "num_kv_blocks": 4096, "max_num_batched_tokens": 8192}
    target_s, drafter_s = curve({1: 0.02, 256: 0.025, 1024: 0.094}), curve({1: 0.002, 128: 0.004})
    world = World(models[0], step_s=target_s, speculative={"policy": policy}, **sizes)
    if joins == "before":
        world.add_drafter(models[1], drafter_s, **sizes)
    for index, prompt in enumerate(random_prompts([100] * 128)):
        world.engine.add_request(str(index), prompt, greedy(60, temperature=0.6, top_k=20))
    for _ in range(4):
        world.engine.step()
    if joins == "later":
        world.add_drafter(models[1], drafter_s, connect=False, **sizes)
    generate(world.engine, [], [])
    assert not world.proposer.counts["timeouts"] and world.engine.stats.speculation.accepted > 300


@dataclass(frozen=True)
class WhileSure(Plan):
    """A plan from outside the package, on the public names alone."""

    def patience(self, offers, next_s):
        return math.inf if any(o.coming and all(map(is_sure, o.drafts)) for o in offers) else 0

    def lengths(self, offers):
        return [len(list(itertools.takewhile(is_sure, offer.drafts))) for offer in offers]


def is_sure(draft):
    return draft.confidence > 0.6


@pytest.mark.parametrize("remote", [True, False])
def test_a_plan_of_ones_own_sees_the_drafts_and_decides(models, remote):
    policy = SimpleNamespace(plan=lambda m: WhileSure("sure", m.num_drafts), default_num_drafts=6)
    world = make_world(*models[:2], policy)
    if not remote:
        world.draft_in_process(models[1], policy=policy)
    proposals, begin = [], world.proposer.begin
    world.proposer.begin = lambda rs: proposals.extend(r.proposal for r in rs) or begin(rs)
    speedup(world, temperature=0.3)
    assert all(is_sure(draft) for proposal in proposals for draft in proposal)
    assert {0, 1, 2, 6} <= set(map(len, proposals)) <= set(range(7))


def test_a_policy_owns_its_default_length():
    lengths = [most_drafts(SpeculativeConfig(policy=each)) for each in ("auto", Auto(), "hybrid")]
    assert lengths == [7, 7, 3]


def test_the_worked_round_of_the_docs():
    fields = {"acceptance": 0.8, "reply_s": 0.008, "step_s": 0.006, "speedup": 2.0}
    measured = Measurements(0.11, 0, 3, 0.5, 3, 2, pass_s=lambda n: 0.09 + 0.01 * n, **fields)
    plan, first = AutoPlan("auto", 3, measured=measured), Offer([0.9, 0.8, 0.4], 0, True)
    offers = [[first, Offer([0.95, 0.7][:count], 3 - count, True)] for count in range(3)]
    assert plan.patience(offers[0], 0.008) == pytest.approx(0.011, abs=5e-4)
    assert plan.patience(offers[1], 0.006) == pytest.approx(0.010, abs=5e-4)
    assert plan.patience(offers[2], 0.006) == 0 < plan.patience(offers[2], 0.004)
    assert plan.lengths(offers[2]) == [2, 2] and plan.reach(first, 2) == 6


class Unruly(Plan):
    """It would wait for ever, and answers with NumPy's numbers, some of them out of range."""

    def patience(self, offers, next_s):
        return 0.01

    def lengths(self, offers):
        return np.array([99.0, -1.0])[: len(offers)]

    def reach(self, offer, verifying):
        return np.int64(999)


@pytest.mark.parametrize("remote", [True, False])
def test_an_unruly_plan_costs_only_time(models, remote):
    policy = SimpleNamespace(plan=lambda measured: Unruly("unruly", np.int64(3)))
    world = make_world(*models[:2], policy)
    if not remote:
        world.draft_in_process(models[1], policy=policy)
    assert speedup(world, 2, 30) > 0.8 and world.engine.stats.speculation.accepted > 10


@pytest.mark.parametrize(("batch", "length", "reach"), [(128, 2, 3), (128, 7, 7), (4, 2, 7)])
def test_a_large_batch_drafts_one_past_what_it_verifies(batch, length, reach):
    meter = Meter(7)
    for _ in range(8):
        meter.record(0.1, [(length, 1)] * (batch - 1) + [(7, 1)], batch * (length + 1) + 7, 0.0)
    measured = replace(meter.measurements(0.5, batch), pass_s=np.vectorize(FLAT))
    assert Auto().plan(measured).num_drafts == reach


def test_a_pass_is_priced_at_its_padded_size():
    meter = Meter(3)
    meter.padded = lambda tokens: -(-tokens // 8) * 8
    for tokens in (3, 12, 20) * 20:
        meter.record(meter.padded(tokens) / 100, [(0, 0)] * tokens, tokens, 0.0)
    assert meter.pass_s(np.array([1, 8, 9, 16])) == pytest.approx([0.08, 0.08, 0.16, 0.16], rel=0.1)
