import itertools

import pytest

from tests.support.engines import generate, greedy, random_prompts
from tests.support.world import World


def test_pearls_window_is_the_speed_ratio(target, drafter):
    world = World(
        target, step_s=lambda tokens: 0.08 + 0.02 * tokens, speculative={"policy": "pearl"}
    )
    world.add_drafter(drafter, 0.02)
    generate(world.engine, random_prompts([5]), greedy(100))
    assert world.proposer.policy.plan(world.proposer.measured).num_drafts == 4


def test_minedraft_verifies_one_half_while_the_other_is_drafted(target, drafter):
    world = World(target, speculative={"policy": "minedraft"})
    world.add_drafter(drafter, 0.02)
    for index, prompt in enumerate(random_prompts([5] * 4)):
        world.engine.add_request(str(index), prompt, greedy(100))
    for _ in range(3):
        world.engine.step()
    started = world.now
    halves = [{result.request_id for result in world.engine.step()} for _ in range(10)]
    assert all(len(a) == 2 and not a & b for a, b in itertools.pairwise(halves))
    assert world.now - started == pytest.approx(1.0, abs=0.001), "no wait"
