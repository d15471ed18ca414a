"""Hints save a drafter steps, and change none of its guesses."""

import random

import pytest

from minispec.config import DrafterConfig
from minispec.net.messages import Settings, Update, Updates, Wanted
from minispec.spec.drafter import branches, session
from minispec.spec.drafter.drafter import Drafter
from minispec.spec.drafter.hints import hints_after
from minispec.spec.target.guesses import Guesses
from tests.spec.drafter.test_session import PROMPT, Client
from tests.support.engines import make_engine
from tests.support.models import VOCAB, reference_greedy


def test_hints_follow_the_longest_earlier_match():
    tokens = [1, 2, 3, 4, 5, 6, 9, 2, 7, 8]
    assert hints_after(tokens, [2], 2) == [7, 8]
    assert hints_after(tokens, [1, 2], 9) == [3, 4, 5]
    assert hints_after(tokens, [0], 2) == hints_after(tokens, [2], 0) == []


def grow(model, hints, settings, **options):
    """The guess after each path of a tree, and how many steps they took."""
    drafter = Drafter(make_engine(model, **options), DrafterConfig(max_branches=32), shared=False)
    drafter.hints = hints
    update = Update(0, 1, 0, PROMPT, 6, Settings(len(PROMPT), **settings), None, Wanted(6, 0.07))
    drafter.apply("t", Updates([update]), VOCAB)
    steps = sum(1 for _ in iter(drafter.step, False))
    [reply] = drafter.replies()["t"]
    guesses = Guesses(0)
    guesses.add((), reply.guesses, reply.branches)

    def walk(place, path):
        if place.guess:
            yield path, place.guess.token
        for token, after in place.after.items():
            yield from walk(after, (*path, token))

    drafter.end(("t", 0))
    assert not any(drafter.engine.pool.owners)
    return dict(walk(guesses.root, ())), steps


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 1.0, "noise_key": 7}, {"frequency_penalty": 2.0}],
    ids=str,
)
def test_right_and_wrong_hints_give_the_same_tree(drafter, monkeypatch, settings):
    expected, plain_steps = grow(drafter, False, settings)
    rng = random.Random(0)

    def often_right(tokens, path, count):
        path, hints = (*tokens[len(PROMPT) :], *path), []
        for _ in range(min(count, 3)):
            right = expected.get((*path, *hints), 0)
            hints.append(right if rng.random() < 0.7 else (right + 1) % VOCAB)
        return hints

    for module in (session, branches):
        monkeypatch.setattr(module, "hints_after", often_right)
    trees, steps = zip(*[grow(drafter, True, settings) for _ in range(6)], strict=True)
    assert all(tree == expected for tree in trees) and len(expected) > 6
    assert max(steps) <= plain_steps and min(steps) < plain_steps


def test_hints_take_no_slot_that_is_not_there(drafter, monkeypatch):
    for module in (session, branches):
        monkeypatch.setattr(module, "hints_after", lambda _, path, count: [0] * count)
    tree, _ = grow(drafter, True, {}, block_size=1, num_kv_blocks=len(PROMPT) + 4)
    trunk = reference_greedy(drafter, PROMPT, 3)
    assert [tree[tuple(trunk[:depth])] for depth in range(3)] == trunk


@pytest.mark.parametrize(("tree", "steps"), [(None, 8), (Wanted(8, 0.5), 3)])
def test_a_real_model_copies_in_fewer_steps(real, tree, steps):
    engine = make_engine(real)
    line = engine.tokenizer.encode(
        "The ferry leaves the north pier at seven and returns by noon.\n"
    )
    prompt, client = line * 2 + line[:3], Client(Drafter(engine, DrafterConfig()))
    update = Update(0, 1, 0, prompt, 8, Settings(len(prompt)), None, tree)
    client.drafter.apply("t", Updates([update]), engine.vocab_size)
    assert client.hear() == line[3:11] and client.steps == steps
    assert client.drafter.counts["steps_saved"] == 8 - steps
