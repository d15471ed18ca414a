"""The batched sampler, against `transformers`' filters and the noise's formula."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from minispec import Draft, SamplingParams
from minispec.engine.device.transfer import Download
from minispec.engine.request import Request
from minispec.engine.sampling import noise, penalties, picks
from minispec.engine.sampling.rows import eagerly
from minispec.engine.sampling.sampler import Sampler
from minispec.engine.verify import Verification
from minispec.engine.work import verifying
from minispec.spec.drafter import guess
from minispec.spec.heads.choice import Draws, rank
from tests.support.engines import generate, greedy, make_engine, random_prompts, token_ids

REAL_VOCAB = 151_936
GOLDEN = 0x9E3779B97F4A7C15
# In vLLM's order. `transformers` itself applies min-p last.
WARPERS = {"min_p": MinPLogitsWarper, "top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper}
FILTERS = [
    {},
    {"top_k": 7},
    {"top_p": 0.6},
    {"top_p": 0.999},
    {"min_p": 0.1},
    {"min_p": 1e-5},
    {"top_k": 20, "top_p": 0.8, "min_p": 0.2},
    {"top_p": 0.3, "min_p": 0.1},  # on flat logits, min-p keeps more than the candidates
    {"top_k": 1020},
    {"top_k": 2500, "top_p": 0.7},
    {"top_k": 10**6, "top_p": 0.9},
]


def mix(x):
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def uniform(key, position, count):
    """The formula of docs/protocol.md, in unsigned arithmetic."""
    seed = mix(np.array([(key + position * GOLDEN) % 2**64], np.uint64))
    bits = mix(seed + np.arange(count, dtype=np.uint64) * np.uint64(GOLDEN))
    return torch.tensor((bits % 2**23 + 0.5) / 2**23)


def filtered(logits, temperature, **settings):
    scores = logits.double() / temperature
    for name, warper in WARPERS.items():
        if name in settings:
            scores = warper(settings[name])(None, scores)
    return scores.softmax(-1)


def first_tokens(logits, requests):
    """The first token that each request commits. `logits` has a row for each of its picks."""
    verdicts, _ = Verification(logits, list(map(verifying, requests)), Download).wait()
    return [verdict.tokens[0] for verdict in verdicts]


def make_request(key, shared=True, proposal=(), **settings):
    sampler = Sampler(SamplingParams(**settings), 1, (), key, shared)
    return Request([5, 6, 7], 99, sampler, None, list(proposal))


@pytest.mark.parametrize("spread", [0.5, 4.0], ids=["flat", "peaked"])
@pytest.mark.parametrize("vocab_size", [300, REAL_VOCAB])
def test_each_row_draws_from_its_own_filters_with_the_documented_noise(vocab_size, spread):
    cases = [(2**63 - 5 - index, settings) for index, settings in enumerate(FILTERS * 3)]
    logits = spread * torch.randn(len(cases), vocab_size, generator=torch.manual_seed(0))
    expected = [
        int((filtered(row[None], 0.7, **settings)[0] / -uniform(key, 3, vocab_size).log()).argmax())
        for row, (key, settings) in zip(logits, cases, strict=True)
    ]
    requests = [make_request(key, temperature=0.7, **settings) for key, settings in cases]
    assert first_tokens(logits.clone(), requests) == expected
    alone = [first_tokens(logits[[row]], requests[row : row + 1])[0] for row in range(len(FILTERS))]
    assert alone == expected[: len(FILTERS)]


@pytest.mark.parametrize("ties", [5, 40])
def test_tokens_that_tie_with_the_kth_are_kept(ties):
    logits = torch.zeros(2000, 300)
    logits[:, 100 : 100 + ties] = 1
    tokens = first_tokens(logits, [make_request(key, top_k=2) for key in range(2000)])
    assert set(tokens) == set(range(100, 100 + ties))


@pytest.mark.parametrize("top_p", [0.7, 1.0])
@pytest.mark.parametrize("q", [{}, {0: 1.0}, {3: 1.0}, {0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4}])
def test_rejection_sampling_with_any_q(q, top_p):
    rng, count = np.random.default_rng(0), 20_000
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().repeat(2 * count, 1)
    drafts = rng.choice([*q] or [1], count, p=[*q.values()] or None).tolist()
    requests = [
        make_request(key, False, [Draft(draft, [*q], [*q.values()])], top_p=top_p)
        for key, draft in zip(rng.integers(2**63, size=count).tolist(), drafts, strict=True)
    ]
    tokens = np.array(first_tokens(logits, requests))
    p = np.array([0.625, 0.375, 0, 0] if top_p < 1 else [0.5, 0.3, 0.15, 0.05])
    frequencies = np.bincount(tokens, minlength=4) / count
    assert frequencies == pytest.approx(p, abs=0.012) and not frequencies[p == 0].any()
    best = sum(min(p[token], share) for token, share in q.items()) if q else p[1]
    assert (tokens == drafts).mean() == pytest.approx(best, abs=0.012)


@pytest.mark.parametrize("top_k", [0, 3])
def test_min_p_comes_before_top_p_for_target_drafter_and_head(top_k):
    logits = torch.tensor([0.5, 0.3, 0.1, 0.1]).log().repeat(200, 1)
    requests = [make_request(key, False, min_p=0.4, top_p=0.6, top_k=top_k) for key in range(200)]
    assert set(first_tokens(logits.clone(), requests)) == {0}

    for request in requests:
        request.vocab_size, request.skipped = 4, 0
    work, rng = list(map(verifying, requests)), np.random.default_rng(0)
    assert (guess.guess(logits.clone(), work, rng, eagerly).q_probs[:, 0] == 1).all()

    draws, whole = Draws.of(requests, 1, logits.device), SimpleNamespace(target_ids=lambda ids: ids)
    assert not rank(logits[:, None], draws, whole, 1).tokens.any()


@pytest.mark.parametrize("shared", [True, False])
def test_a_drafter_that_applies_min_p_last_does_not_skew_the_output(shared):
    rng, count = np.random.default_rng(0), 10_000
    logits = torch.tensor([0.4, 0.25, 0.2, 0.08, 0.07]).log().repeat(2 * count, 1)
    q = [8 / 17, 5 / 17, 4 / 17]  # top-p first keeps a third token
    drafts = [Draft(token, [0, 1, 2], q) for token in rng.choice(3, count, p=q).tolist()]
    requests = [
        make_request(key, shared, [draft], min_p=0.3, top_p=0.7) for key, draft in enumerate(drafts)
    ]
    frequencies = np.bincount(first_tokens(logits, requests)) / count
    assert frequencies == pytest.approx([8 / 13, 5 / 13], abs=0.015)


def test_filtered_rows_hash_only_their_candidates(monkeypatch):
    hashed, race = [], noise.race
    monkeypatch.setattr(noise, "race", lambda *args: hashed.append(args[0].shape) or race(*args))
    logits = 6 * torch.randn(4, REAL_VOCAB, generator=torch.manual_seed(0))
    first_tokens(logits[:2], [make_request(key, top_k=20, top_p=0.95) for key in range(2)])
    first_tokens(logits[2:], [make_request(key, top_p=0.95) for key in range(2)])
    assert hashed == [(2, 20 + picks.TIES), (2, picks.CANDIDATES)]


def test_the_engines_seed_repeats_requests_that_have_none(target):
    def run(seed):
        params = greedy(temperature=1.0, n=2)
        return token_ids(generate(make_engine(target, seed=seed), random_prompts([5, 5]), params))

    assert run(1) == run(1) != run(2) and run(None) != run(None)
    assert len({tuple(tokens) for tokens in run(1)}) == 4


@pytest.mark.parametrize("settings", [{}, {"top_k": 1}])
def test_a_q_that_covers_p_cannot_slip_another_token_in(settings):
    logits = torch.full((400, 300), -200.0).index_fill(1, torch.tensor([7]), 0)
    draft = Draft(99, [7, 99], [1.0, 5e-5])
    requests = [make_request(key, False, [draft], **settings) for key in range(200)]
    assert set(first_tokens(logits, requests)) == {7}


def test_without_a_compiler_the_noise_is_the_same(monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    weights, seeds, ids = torch.rand(3, 1001), torch.tensor([[1], [2], [3]]), torch.arange(1001)
    race = noise.fused_race.__wrapped__(torch.device("cpu"))
    assert torch.equal(race(weights.clone(), seeds, ids), noise.race(weights, seeds, ids))
    assert "no compiler" in caplog.text


def test_one_long_history_does_not_pad_the_others(monkeypatch):
    sizes, upload = [], penalties.upload

    def measured(arrays, device):
        sizes.append(arrays[0].shape[:2])
        return upload(arrays, device)

    monkeypatch.setattr(penalties, "upload", measured)
    requests = [make_request(key, repetition_penalty=2.0) for key in range(3)]
    requests[1].tokens = list(range(20_000))
    logits = torch.randn(3, REAL_VOCAB, generator=torch.manual_seed(0))
    expected = [
        RepetitionPenaltyLogitsProcessor(2.0)(torch.tensor([request.tokens]), row[None].clone())
        for request, row in zip(requests, logits, strict=True)
    ]
    penalties.adjust(logits, list(map(verifying, requests)))
    assert torch.equal(logits, torch.cat(expected))
    assert sizes == [(2, 3), (1, 20_000)]
