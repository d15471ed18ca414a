"""No policy changes the output: not its tokens, and not its distribution."""

import functools

import pytest
import torch
from scipy import stats

from minispec import SamplingParams
from minispec.config import DrafterConfig
from minispec.engine import verify
from minispec.engine.sampling import draw, fresh_noise
from minispec.spec import auto
from minispec.spec.calibration import Calibration
from minispec.spec.policy import POLICIES
from tests.support.engines import generate, greedy, make_engine, random_prompts, token_ids
from tests.support.models import reference, reference_greedy, save_model
from tests.support.world import World

METHODS = [*POLICIES, "in-process ordinary", "in-process auto"]
THRESHOLD = 1e-3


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


def confidence_after_each_token(model, sequences):
    """[sequences, outputs, 20]: the next largest probability, had that output been that token."""
    length, outputs = sequences.shape[1], sequences.shape[1] - 2
    places = torch.arange(2, length).repeat_interleave(20)
    positions = torch.cat([torch.arange(length), places])
    visible = (positions < positions[:, None]) & (torch.arange(len(positions)) < length)
    mask = torch.where(visible | torch.eye(len(positions), dtype=bool), 0, -torch.inf)
    tokens = torch.cat([sequences, torch.arange(20).repeat(len(sequences), outputs)], 1)
    logits = model(tokens, position_ids=positions[None], attention_mask=mask[None, None]).logits
    return (logits[:, length:] / 1.2).softmax(-1).amax(-1).view(-1, outputs, 20)


def fit(pair, engine, seed=None):
    """The p-value of the hypothesis that every token follows the target's distribution.

    Under it, a token's place in the cumulative distribution that `transformers` gives for its
    prefix is uniform, however the tokens are ordered. They are ordered by p/q, where a faulty
    acceptance rule shows most, and by the drafter's confidence after them, where a look ahead does.
    """
    params = SamplingParams(n=200, max_tokens=20, temperature=1.2, ignore_eos=True, seed=seed)
    outputs = torch.tensor(token_ids(generate(engine, [[3, 4]], params)))
    sequences = torch.cat([torch.tensor([[3, 4]]).expand(len(outputs), -1), outputs], 1)
    with torch.inference_mode():
        p, q = ((reference(model)(sequences).logits[:, 1:-1] / 1.2).softmax(-1) for model in pair)
        confidence = confidence_after_each_token(reference(pair[1]), sequences)
    own = functools.partial(torch.gather, dim=-1, index=outputs[..., None])
    jitter = torch.rand(outputs.shape, generator=torch.Generator().manual_seed(0))
    places = [
        (p * (key < own(key))).sum(-1) + jitter * own(p)[..., 0] for key in (p / q, confidence)
    ]
    return 2 * min(stats.kstest(place.flatten(), "uniform").pvalue for place in places)


@pytest.fixture
def sampling(pair, monkeypatch):
    """`auto` gets the most room for bias: it never rests, and follows every change of confidence.

    Its batches are small enough for branches, and its tokens dear enough to cut drafts.
    """
    monkeypatch.setattr(auto, "LEAST_SPEEDUP", 0)
    monkeypatch.setattr(Calibration, "chance", lambda _, draft, exact: 0.5 + draft.confidence / 2)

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
            reused.extend(m for _, m in proposer.roster.placed.values() if m.drafts and m.round > 1)
        propose(requests)

    proposer.propose = counting
    assert fit(pair, engine) > THRESHOLD
    assert engine.stats.speculation.accepted > 500
    assert len(reused) > 100 or not continues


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


def test_the_distribution_test_catches_a_length_that_looks_ahead(pair, sampling, monkeypatch):
    def peek(self, offer):
        """Verify a draft only if the one after it is surer than usual."""
        pairs = enumerate(offer.chances[1:])
        return next(
            (i for i, chance in pairs if chance < self.measured.acceptance), len(offer.chances)
        )

    monkeypatch.setattr(auto.Schedule, "_without_looking_ahead", peek)
    assert fit(pair, sampling("auto")) < THRESHOLD / 100
