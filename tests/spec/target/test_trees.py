"""Trees from a draft model: their shape, their worth, and the released drafter's chains."""

import heapq

import pytest

from minispec import Draft, Plan
from minispec.api.drafts import depths
from minispec.config import DrafterConfig
from minispec.net.messages import Branch
from minispec.spec.drafter.session import Session
from minispec.spec.policy.calibration import Calibration
from minispec.spec.policy.matches import MatchRecord
from minispec.spec.target.guesses import MAX_PLACES, Guesses
from minispec.spec.target.paths import Chooser
from minispec.testing import THRESHOLD, distribution_test
from tests.spec.policy.test_auto import FLAT, STEPPED, make_world, speedup
from tests.support.engines import generate, greedy, make_engine, random_prompts, token_ids
from tests.support.models import reference_greedy, reference_logits
from tests.support.world import World

PROMPTS = random_prompts([3, 9, 14])


def with_trees(target, drafter, where, policy="ordinary", nodes=15, depth=5, **options):
    speculative = {"tree_nodes": nodes, "num_speculative_tokens": depth}
    world = World(target, speculative={"policy": policy, **speculative}, **options)
    if where == "remote":
        world.add_drafter(drafter, **options)
    else:
        world.draft_in_process(drafter, policy=policy, speculative=speculative, **options)
    return world


def spy_on_proposals(world):
    seen, propose = [], world.proposer.propose

    def spying(requests):
        propose(requests)
        seen.extend((list(r.tokens), r.drafts, list(r.parents)) for r in requests)

    world.proposer.propose = spying
    return seen


@pytest.mark.parametrize("blocks", [256, 24])
@pytest.mark.parametrize(
    ("where", "policy"),
    [("remote", "ordinary"), ("remote", "parallel"), ("remote", "auto"), ("local", "ordinary")],
)
def test_greedy_and_seeded_tokens_are_plain_decodings(target, drafter, where, policy, blocks):
    params = [greedy(30), greedy(30, temperature=1, seed=3), greedy(30, repetition_penalty=1.4)]
    expected = token_ids(generate(make_engine(target), PROMPTS, params))
    world = with_trees(target, drafter, where, policy, num_kv_blocks=blocks)
    proposals = spy_on_proposals(world)
    assert token_ids(generate(world.engine, PROMPTS, params)) == expected
    assert expected[0] == reference_greedy(target, PROMPTS[0], 30)
    assert max(len(drafts) for _, drafts, parents in proposals if parents) == 15
    assert max(max(depths(parents)) for *_, parents in proposals if parents) <= 5
    assert not world.proposer.counts["timeouts"]


def test_sampled_tokens_follow_the_targets_distribution():
    assert distribution_test(speculative_config={"tree_nodes": 6}, sequences=100) > THRESHOLD


def best_paths(model, tokens, size, depth):
    """By the model's own probabilities among its top 16, as `transformers` gives them."""
    found, heap = [], [(-1.0, ())]
    while len(found) <= size:
        score, path = heapq.heappop(heap)
        found.append(path)
        values, ids = reference_logits(model, [*tokens, *path])[-1].topk(16)
        for share, token in zip(values.softmax(0).tolist()[:5], ids.tolist(), strict=False):
            if len(path) < depth:
                heapq.heappush(heap, (score * share, (*path, token)))
    return set(found[1:])


@pytest.mark.parametrize("where", ["remote", "local"])
def test_a_tree_holds_the_best_paths(target, drafter, where, monkeypatch):
    """Once calibration is taken out, and the drafter follows every side path that could count."""
    monkeypatch.setattr(Calibration, "siblings", lambda _, drafts: [d.confidence for d in drafts])
    monkeypatch.setattr("minispec.spec.drafter.branches.typical_chance", lambda share: share)
    monkeypatch.setattr(Plan, "least_chance", 0.01)
    world = with_trees(target, drafter, where, nodes=8, depth=3)
    proposals = spy_on_proposals(world)
    generate(world.engine, PROMPTS[:1], greedy(30))
    for tokens, drafts, parents in proposals[:6]:
        paths = []
        for token, parent in zip(drafts, parents, strict=True):
            paths.append((*(paths[parent] if parent >= 0 else ()), token))
        assert set(paths) == best_paths(drafter, tokens, 8, 3)


@pytest.mark.parametrize("where", ["remote", "local"])
def test_a_tree_commits_more_than_a_chain_as_deep(target, drafter, where):
    lengths = []
    for nodes in (None, 15):
        world = with_trees(target, drafter, where, nodes=nodes)
        generate(world.engine, PROMPTS, greedy(50))
        lengths.append(world.engine.stats.speculation.accepted_length)
    assert lengths[1] > 1.15 * lengths[0] and world.side_paths_accepted


def test_trees_share_a_step_that_cannot_hold_them_all(target, drafter):
    world = with_trees(target, drafter, "local", nodes=40, max_num_batched_tokens=44)
    results = [world.engine.add_request(str(i), [5 + i], greedy()) for i in range(4)]
    for _ in range(2):
        world.engine.step()
    assert [result.speculation.drafted for result in results] == [10] * 4


def test_auto_takes_large_trees_only_where_rows_are_cheap(target, drafter):
    sizes = []
    for cost in (STEPPED, FLAT):
        world = make_world(target, drafter, cost=cost, step_s=0.004)
        assert speedup(world, count=150) > 1.5
        totals = world.engine.stats.speculation
        sizes.append(totals.drafted / totals.rounds)
    assert sizes[0] < 9 and sizes[1] > 15


def test_a_drafter_that_knows_no_trees_sends_chains(target, drafter, monkeypatch):
    def released(self, update, *flags, reconcile=Session.reconcile):
        update.tree = None
        reconcile(self, update, *flags)

    monkeypatch.setattr(Session, "reconcile", released)
    world = with_trees(target, drafter, "remote")
    proposals = spy_on_proposals(world)
    [result] = generate(world.engine, PROMPTS[:1], greedy(30))
    assert result.outputs[0].token_ids == reference_greedy(target, PROMPTS[0], 30)
    assert {len(drafts) for _, drafts, _ in proposals[:5]} == {5}
    assert not any(parents for *_, parents in proposals) and not world.proposer.counts["timeouts"]


def test_a_drafter_without_room_for_side_paths_still_lays_the_trunk(target, drafter):
    speculative = {"policy": "ordinary", "tree_nodes": 100, "num_speculative_tokens": 5}
    world = World(target, speculative=speculative)
    world.add_drafter(drafter, 0.002, DrafterConfig(), max_model_len=32)
    [result] = generate(world.engine, PROMPTS[:1], greedy(30))
    assert result.speculation.accepted > 10 and not world.proposer.counts["timeouts"]


def test_replies_add_up_and_follow_the_committed_tokens():
    guesses, chooser = Guesses(0), Chooser(Calibration(), MatchRecord())
    trunk = [Draft(1, confidence=0.5, alternatives=[(2, 0.9)]), Draft(3, confidence=0.1)]
    side = Branch(0, [Draft(2), Draft(4, confidence=0.6, alternatives=[(5, 1.0)])])
    guesses.add([], trunk, [side, Branch(1, [Draft(5), Draft(6, confidence=1)], base=0)])
    guesses.add([], trunk[:1], [Branch(7, [Draft(9)]), Branch(0, [Draft(9)], base=5)])  # no places
    best = chooser.best(guesses, 9, 3)
    assert [draft.token for draft in best.drafts] == [1, 2, 4, 3, 5, 6]
    assert best.parents == [-1, -1, 1, 0, 1, 4] and guesses.trunk_depth == 2
    guesses.advance([2, 5])
    guesses.add([2, 5], trunk, [side, Branch(1, [Draft(5), Draft(6), Draft(7)], base=0)])  # late
    assert [draft.token for draft in chooser.best(guesses, 9, 3).drafts] == [6, 7]


def test_no_drafter_can_make_the_guesses_grow_without_bound():
    guesses = Guesses(0)
    for reply in range(500):
        line = [Draft(reply)] * 64
        guesses.add([], line, [Branch(at, [Draft(1000), *line[1:]]) for at in range(4)])

    def count(place):
        return 1 + sum(map(count, place.after.values()))

    assert count(guesses.root) < 1.1 * MAX_PLACES
