"""No head changes the output, with chains or with trees."""

import itertools
import json
from collections import Counter

import pytest

from minispec import Plan
from minispec.spec.policy import auto
from tests.spec.heads.support import (
    KINDS,
    head_files,
    open_llm,
    record_proposals,
    save_head,
    use_head,
)
from tests.spec.test_lossless import THRESHOLD, fit, pair  # noqa: F401
from tests.support.engines import generate, greedy, make_engine, random_prompts, token_ids
from tests.support.models import MOE, make_model, reference_greedy, save_model

VOCAB = 20  # so that a random head is often right
PROMPTS = random_prompts([9, 2, 13], vocab=VOCAB)
SEEDED = [
    greedy(16, temperature=1.5, seed=1, n=2),
    greedy(16, temperature=0.7, seed=-2, top_p=0.9, top_k=12, min_p=0.02, frequency_penalty=1),
]


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """A target with experts and tied tables, an engine that preempts, and its plain tokens."""
    options = {**MOE, "vocab_size": VOCAB, "tie_word_embeddings": True}
    target = save_model(tmp_path_factory.mktemp("experts"), tokenizer=False, **options)
    engine = make_engine(
        target, clock=itertools.count().__next__, num_kv_blocks=13, max_num_batched_tokens=24
    )
    expected = [reference_greedy(target, PROMPTS[0], 16)]
    return target, engine, expected + token_ids(generate(engine, PROMPTS[1:], SEEDED))


@pytest.mark.parametrize("settings", [{}, {"tree_nodes": 18}, {"policy": "auto"}], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_greedy_and_seeded_tokens_equal_plain_decodings(
    experts, tmp_path, kind, settings, monkeypatch
):
    monkeypatch.setattr(auto.AutoPlan, "_price", 1e-3)  # or a random head would not be worth it
    monkeypatch.setattr(auto, "LEAST_SPEEDUP", 0)
    target, engine, expected = experts
    use_head(engine, save_head(tmp_path, *head_files(target, kind, (1, 0))), **settings)
    proposals, preemptions = record_proposals(engine), engine.scheduler.preemptions
    results = generate(engine, PROMPTS, [greedy(16), *SEEDED])
    assert token_ids(results) == expected
    assert sum(result.speculation.accepted for result in results) > 0
    assert engine.scheduler.preemptions > preemptions
    forks = [len(p) - len({draft.parent for draft in p}) for own in proposals.values() for p in own]
    assert any(forks) == bool(settings)


class ChainsAndTrees:
    def __init__(self):
        self._sizes = itertools.cycle([0, 5])

    def plan(self, measured):
        return Plan("in turn", 2, tree_nodes=next(self._sizes))


@pytest.mark.parametrize("kind", KINDS)
def test_sampled_tokens_follow_the_targets_distribution(pair, tmp_path, kind):  # noqa: F811
    head, settings = save_head(tmp_path, *head_files(pair[0], kind)), {"policy": ChainsAndTrees()}
    options = {"max_num_seqs": 100, "max_num_batched_tokens": 1024, "block_size": 32, "seed": 0}
    with open_llm(pair[0], head, settings, **options) as llm:
        proposals = record_proposals(llm.engine)
        assert fit(pair, llm.engine) > THRESHOLD
        assert llm.engine.stats.speculation.accepted > 300
    sizes = Counter(len(proposal) for own in proposals.values() for proposal in own)
    assert min(sizes[2], sizes[5]) > 300


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head_with_the_targets_logits_guesses_every_draw(tmp_path, kind):
    """All tokens are equally likely to both, so only the shared noise can make a draft right."""
    model = make_model(vocab_size=VOCAB)
    model.lm_head.weight.data.zero_()
    target = save_model(tmp_path / "target", model, tokenizer=False)
    config, tensors = head_files(target, kind)
    banned = {}
    if kind == "eagle3":
        tensors["lm_head.weight"].zero_()
        banned = {5: -100, 6: -100}  # its vocabulary lacks these
    with open_llm(target, save_head(tmp_path, config, tensors)) as llm:
        params = [greedy(13, temperature=1, logit_bias=banned, seed=seed) for seed in (None, 5)]
        for result in llm.generate(PROMPTS[:2], params, use_tqdm=False):
            assert result.speculation.accepted == result.speculation.drafted == 9
            assert len(set(result.outputs[0].token_ids)) > 4


def test_a_policy_of_ones_own_sees_confidences_and_is_traced(experts, tmp_path):
    class FirstTwo(Plan):
        def lengths(self, offers):
            seen.extend(offers)
            return [2] * len(offers)

    class Policy:
        def plan(self, measured):
            return FirstTwo("mine", 9, tree_nodes=5)

    (target, engine, _), seen, trace = experts, [], tmp_path / "trace.jsonl"
    use_head(
        engine, save_head(tmp_path, *head_files(target, "dspark")), policy=Policy(), trace=trace
    )
    generate(engine, PROMPTS[:1], greedy(8))
    assert len(seen[0].drafts) == len(seen[0].chances) == 5
    assert 0 < seen[0].drafts[0].confidence < 1
    rounds = [json.loads(line) for line in trace.read_text().splitlines()]
    assert (rounds[1]["mode"], rounds[1]["drafted"]) == ("dspark", [2])
    assert len(rounds[1]["drafter_steps"]) == 1
