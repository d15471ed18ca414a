"""No policy changes the output: not its tokens, and not its distribution."""

import functools

import pytest
import torch
from scipy import stats

from minispec import SamplingParams
from minispec.config import SpeculativeConfig
from minispec.engine import verify
from minispec.engine.sampling import draw, fresh_noise
from minispec.spec.local import LocalProposer
from minispec.spec.policy import POLICIES
from tests.support.engines import generate, greedy, make_engine, random_prompts, token_ids
from tests.support.models import reference, reference_greedy, save_model
from tests.support.world import World

METHODS = [*POLICIES, "in-process"]
THRESHOLD = 1e-3


def speculating(method, target, drafter, **options):
    if method == "in-process":
        proposer = LocalProposer(SpeculativeConfig(model=drafter), make_engine(drafter, **options))
        proposer.drafter.generator.manual_seed(1)
        engine = make_engine(target, proposer, **options)
        engine.generator.manual_seed(2)
        return engine
    world = World(target, speculative={"policy": method}, **options)
    world.add_drafter(drafter, **options)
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
    for result in results:  # without shared noise, under a fifth would be accepted
        assert result.speculation.accepted > 0.35 * result.speculation.drafted


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """More tokens than q can hold, and a drafter that is wrong often enough to matter."""
    shape = {"vocab_size": 20, "num_hidden_layers": 1, "tokenizer": False}
    return [save_model(tmp_path_factory.mktemp("m"), noise=noise, **shape) for noise in (0, 0.3)]


def fit(pair, engine, seed=None):
    """The p-value of the hypothesis that every token follows the target's distribution.

    Under it, a token's place in the cumulative distribution that `transformers` gives for its
    prefix is uniform. Tokens are ordered by p/q, where a faulty acceptance rule shows most.
    """
    params = SamplingParams(n=200, max_tokens=20, temperature=1.2, ignore_eos=True, seed=seed)
    outputs = torch.tensor(token_ids(generate(engine, [[3, 4]], params)))
    sequences = torch.cat([torch.tensor([[3, 4]]).expand(len(outputs), -1), outputs], 1)
    with torch.inference_mode():
        p, q = ((reference(model)(sequences).logits[:, 1:-1] / 1.2).softmax(-1) for model in pair)
    own = functools.partial(torch.gather, dim=-1, index=outputs[..., None])
    below = (p * (p / q < own(p / q))).sum(-1)
    jitter = torch.rand(outputs.shape, generator=torch.Generator().manual_seed(0))
    return stats.kstest((below + jitter * own(p)[..., 0]).flatten(), "uniform").pvalue


@pytest.mark.parametrize("method", METHODS)
def test_sampled_tokens_follow_the_targets_distribution(pair, method):
    engine = speculating(method, *pair, num_kv_blocks=4096)
    proposer, propose, reused = engine.proposer, engine.proposer.propose, []

    def counting(requests):
        if method != "in-process":  # drafts that were made during the last verification
            reused.extend(m for _, m in proposer.roster.placed.values() if m.drafts and m.round > 1)
        propose(requests)

    proposer.propose = counting
    assert fit(pair, engine) > THRESHOLD
    assert engine.stats.speculation.accepted > 500
    assert len(reused) > 100 or method == "in-process"


@pytest.mark.parametrize("seed", [None, 5])
def test_plain_sampling_follows_the_targets_distribution(pair, seed):
    engine = make_engine(pair[0], num_kv_blocks=4096)
    engine.generator.manual_seed(0)
    assert fit(pair, engine, seed) > THRESHOLD


def accept_everything(p, drafts, generator):
    fresh = draw(p, fresh_noise(p, generator)).tolist()
    return torch.tensor([d.token if d.q_ids else t for d, t in zip(drafts, fresh, strict=True)])


def forget_the_residual(p, drafts, generator, right=verify.rejection_sample):
    picks = right(p, drafts, generator)
    accepted = picks == torch.tensor([d.token if d.q_ids else -1 for d in drafts])
    return torch.where(accepted, picks, draw(p, fresh_noise(p, generator)))


@pytest.mark.parametrize("rule", [accept_everything, forget_the_residual])
def test_the_distribution_test_catches_a_broken_rule(pair, rule, monkeypatch):
    monkeypatch.setattr(verify, "rejection_sample", rule)
    assert fit(pair, speculating("hybrid", *pair, num_kv_blocks=4096)) < THRESHOLD / 100
