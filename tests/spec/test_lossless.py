"""No policy changes the output: not its tokens, and not its distribution."""

import itertools
from dataclasses import dataclass

import pytest
import torch

from minispec import Draft, Plan, Proposer
from minispec.config import DrafterConfig
from minispec.engine.sampling import picks
from minispec.spec.policy import auto
from minispec.spec.policy.builtin import POLICIES
from minispec.spec.policy.calibration import Calibration
from minispec.spec.target.session import TargetSession
from minispec.testing import THRESHOLD, p_value, sample
from tests.support.engines import generate, greedy, make_engine, random_prompts, token_ids
from tests.support.models import reference, reference_greedy, save_model
from tests.support.world import World

METHODS = [*POLICIES, "in-process ordinary", "in-process auto"]


def speculating(method, target, drafter, step_s=0.1, **options):
    policy = method.removeprefix("in-process ")
    world = World(target, step_s=step_s, speculative={"policy": policy}, **options)
    if policy == method:
        draft_s = 0.025 if policy == "pearl" else 0.01  # so that its window is four tokens
        world.add_drafter(drafter, draft_s, DrafterConfig(max_branches=128), **options)
    else:
        world.draft_in_process(drafter, policy=policy, **options)
    return world.engine


@pytest.mark.parametrize("blocks", [256, 22])
@pytest.mark.parametrize("method", METHODS)
def test_greedy_tokens_equal_those_of_transformers(target, drafter, method, blocks):
    stem, *tails = random_prompts([12, 1, 4, 9, 20])
    prompts = [stem + tail for tail in tails]
    expected = [reference_greedy(target, prompt, 30) for prompt in prompts]
    engine = speculating(method, target, drafter, num_kv_blocks=blocks)
    for _ in range(2):
        assert token_ids(generate(engine, prompts, greedy(30))) == expected
    assert 0 < engine.stats.speculation.accepted < engine.stats.speculation.drafted
    assert engine.stats.cached_prompt_tokens > 0
    assert (engine.scheduler.preemptions > 0) == (blocks == 22)


@pytest.mark.parametrize("method", METHODS)
def test_seeded_tokens_equal_plain_decodings(target, drafter, method):
    prompts = random_prompts([5, 9, 14])
    params = [
        greedy(40, temperature=1.0, seed=1, n=2),
        greedy(40, temperature=0.7, seed=-2, top_p=0.9, top_k=30, min_p=0.02),
        greedy(40, temperature=1.0, seed=2**70, repetition_penalty=1.5, frequency_penalty=1),
    ]
    expected = token_ids(generate(make_engine(target), prompts, params))
    results = generate(speculating(method, target, drafter), prompts, params)
    assert token_ids(results) == expected
    for result in results:  # without shared noise, under half a draft a round would be accepted
        assert result.speculation.accepted > 0.7 * result.speculation.rounds


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """More tokens than q can hold, and a drafter that is wrong often enough to matter."""
    shape = {"vocab_size": 20, "num_hidden_layers": 1, "tokenizer": False}
    return [save_model(tmp_path_factory.mktemp("m"), noise=noise, **shape) for noise in (0, 0.3)]


def fit(pair, engine, seed=None):
    return p_value(*map(reference, pair), sample(engine, 200, seed))


@pytest.fixture
def sampling(pair, monkeypatch):
    """`auto` gets the most room for bias: it never rests, and follows every change of confidence.

    Its batches are small enough for branches, and its tokens dear enough to cut drafts.
    """
    monkeypatch.setattr(auto, "LEAST_SPEEDUP", 0)
    monkeypatch.setattr(
        Calibration, "chances", lambda _, drafts: [0.5 + d.confidence / 2 for d in drafts]
    )

    def engine(method):
        if method.endswith("auto"):
            return speculating(method, *pair, lambda tokens: 0.1 + 0.001 * tokens, max_num_seqs=25)
        return speculating(method, *pair, num_kv_blocks=4096)

    return engine


@pytest.mark.parametrize("method", METHODS)
def test_sampled_tokens_follow_the_targets_distribution(pair, sampling, method):
    engine = sampling(method)
    proposer, propose, reused = engine.proposer, engine.proposer.propose, []
    continues = method in POLICIES and method != "minedraft"

    def counting(requests):
        if continues:  # drafts that were made during the last verification
            reused.extend(m for m in proposer.sessions.values() if m.drafts and m.round > 1)
        propose(requests)

    proposer.propose = counting
    assert fit(pair, engine) > THRESHOLD
    assert engine.stats.speculation.accepted > 500
    assert len(reused) > 100 or not continues


@pytest.mark.parametrize("seed", [None, 5])
def test_plain_sampling_follows_the_targets_distribution(pair, seed):
    engine = make_engine(pair[0], num_kv_blocks=4096, seed=0)
    assert fit(pair, engine, seed) > THRESHOLD


def accept_everything(p, ids, seeds, drawn, vocab_size):
    return torch.where(drawn.bars.isfinite(), drawn.tokens, picks.draw(p, ids, seeds))


def forget_the_residual(p, ids, seeds, drawn, vocab_size, right=picks.rejection_sample):
    no_q = drawn._replace(q_probs=0 * drawn.q_probs)
    return right(p, ids, seeds, no_q, vocab_size)


@pytest.mark.parametrize("rule", [accept_everything, forget_the_residual])
def test_the_distribution_test_catches_a_broken_rule(pair, rule, monkeypatch):
    monkeypatch.setattr(picks, "rejection_sample", rule)
    assert fit(pair, speculating("hybrid", *pair, num_kv_blocks=4096)) < THRESHOLD / 100


@dataclass(frozen=True)
class Peeking(Plan):
    """Verifies a draft only if the one after it is as sure as usual."""

    usual: float = 0.0

    def lengths(self, offers):
        return [
            next(
                (i for i, chance in enumerate(o.chances[1:]) if chance < self.usual), len(o.chances)
            )
            for o in offers
        ]


class Peeker:
    def __init__(self, rejection_sampling):
        self.rejection_sampling = rejection_sampling

    def plan(self, measured):
        return Peeking("peeking", 4, True, True, usual=measured.acceptance)


def peeking(pair, rejection_sampling):
    world = World(pair[0], speculative={"policy": Peeker(rejection_sampling)}, num_kv_blocks=4096)
    world.add_drafter(pair[1], num_kv_blocks=4096)
    return world.engine


@pytest.mark.parametrize("rejection_sampling", [False, True])
def test_no_plan_can_skew_the_output_by_looking_ahead(pair, sampling, rejection_sampling):
    engine = peeking(pair, rejection_sampling)
    assert fit(pair, engine) > THRESHOLD and engine.stats.speculation.accepted > 200


def test_the_distribution_test_catches_a_length_that_looks_ahead(pair, sampling, monkeypatch):
    def unveiled(self, limit, on_demand, offer=TargetSession.offer):
        veiled = offer(self, limit, on_demand)
        return veiled._replace(chances=self.calibration.chances(self.drafts[: len(veiled.chances)]))

    monkeypatch.setattr(TargetSession, "offer", unveiled)
    assert fit(pair, peeking(pair, rejection_sampling=True)) < THRESHOLD / 100


class TopTwo(Proposer):
    """A tree of a model's two likeliest tokens, and their two each. Every draft carries its q."""

    def __init__(self, folder):
        self.model = reference(folder)

    @torch.inference_mode()
    def propose(self, requests):
        for _, group in itertools.groupby(sorted(requests, key=length), length):
            group = list(group)
            sequences = torch.tensor([request.tokens for request in group])
            tokens, q = self.best(sequences)
            below = [self.best(torch.cat([sequences, tokens[:, i, None]], 1)) for i in range(2)]
            for row, request in enumerate(group):
                request.proposal = [
                    Draft(token, range(20), shares[row].tolist(), parent=parent)
                    for parent, (best, shares) in enumerate([(tokens, q), *below], -1)
                    for token in best[row].tolist()
                ]

    def best(self, sequences):
        q = (self.model(sequences).logits[:, -1] / 1.2).softmax(-1)
        return q.topk(2).indices, q


def length(request):
    return len(request.tokens)


def with_trees(pair):
    room = {"num_kv_blocks": 4096, "max_num_batched_tokens": 2048, "max_num_seqs": 512}
    return make_engine(pair[0], TopTwo(pair[1]), seed=0, **room)


@pytest.mark.parametrize("seed", [None, 5])
def test_trees_follow_the_targets_distribution(pair, seed):
    engine = with_trees(pair)
    assert fit(pair, engine, seed) > THRESHOLD
    assert engine.stats.accepted_at[1] > 200


def test_the_distribution_test_catches_siblings_that_are_judged_by_p_over_q(pair, monkeypatch):
    def first_children(work):
        firsts = itertools.accumulate((item.num_picks for item in work), initial=0)
        return {
            first + 1 + parent: draft
            for item, first in zip(work, firsts, strict=False)
            for draft, parent in zip(item.request.proposal[::2], (-1, 0, 1), strict=False)
        }

    monkeypatch.setattr(picks, "drawn_drafts", first_children)
    assert fit(pair, with_trees(pair)) < THRESHOLD / 100
