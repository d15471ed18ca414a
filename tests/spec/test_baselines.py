import itertools

import pytest

from minispec.spec.target.ngram import Index
from tests.support.engines import generate, greedy, random_prompts
from tests.support.world import World


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4], []),
        ([1], []),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 7, 7, 7, 2, 3, 8, 8, 8, 1, 2, 3], [7, 7, 7]),
        ([1, 2, 5, 1, 2, 6, 6, 6, 1, 2], [6, 6, 6]),
        ([1, 2, 1, 2], [1, 2, 1]),
    ],
)
def test_prompt_lookup_takes_the_longest_then_latest_match(tokens, expected):
    growing = Index()
    found = [growing.continuation(tokens[:end], 3) for end in range(1, len(tokens) + 1)]
    assert found[-1] == Index().continuation(tokens, 3) == expected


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
