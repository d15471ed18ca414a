"""A proposal may be any tree. It changes no token, and one that is no tree is dropped."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from minispec import Draft, Proposer
from tests.support.engines import (
    Oracle,
    TreeOracle,
    generate,
    greedy,
    make_engine,
    random_prompts,
    token_ids,
)
from tests.support.models import VOCAB, reference_greedy, reference_logits

GOLDEN = Path(__file__).parents[3] / "shared" / "heads" / "golden"
STEM, *TAILS = random_prompts([12, 1, 4, 9, 20, 33])
PROMPTS = [STEM + tail for tail in TAILS]


class Fixed(Proposer):
    def __init__(self, proposal):
        self.proposal = proposal

    def propose(self, requests):
        for request in requests:
            request.proposal = list(self.proposal)


def tree_logits(model, context, proposal):
    """The logits after the last token of `context`, and after each draft."""
    engine = make_engine(model, Fixed(proposal))
    seen, forward = [], engine.runner.forward
    engine.runner.forward = lambda batch: seen.append(forward(batch)) or seen[-1].clone()
    engine.add_request("tree", context[:-1], greedy(2 + len(proposal)))
    engine.step()
    [request] = engine.scheduler.running
    request.tokens[-1] = context[-1]
    engine.step()
    return seen[-1]


@pytest.mark.skipif(not GOLDEN.is_dir(), reason="needs the golden heads")
@pytest.mark.parametrize("head", ["eagle3", "jetspec"])
@pytest.mark.parametrize("anchor", [12, 15])
def test_the_golden_trees_give_the_golden_logits(head, anchor):
    context = load_file(GOLDEN / "target" / "golden.safetensors")["input_ids"][: anchor + 1]
    golden = load_file(GOLDEN / head / "golden.safetensors")
    tokens, parents, expected = (
        golden[f"n{anchor}.tree_{name}"] for name in ("tokens", "parents", "target_logits")
    )
    assert tokens[0] == context[-1]
    proposal = [Draft(t, parent=p - 1) for t, p in zip(tokens[1:], parents[1:], strict=True)]
    logits = tree_logits(str(GOLDEN / "target"), context.tolist(), proposal)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def test_each_of_256_nodes_has_the_logits_of_its_own_path(target):
    rng, paths, proposal = random.Random(0), [[]], []
    for index in range(300):
        proposal.append(Draft(rng.randrange(VOCAB), parent=rng.randrange(-1, index)))
        paths.append([*paths[proposal[-1].parent + 1], proposal[-1].token])
    expected = torch.stack([reference_logits(target, STEM + path)[-1] for path in paths[:257]])
    torch.testing.assert_close(tree_logits(target, STEM, proposal), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("blocks", "budget"), [(256, 512), (256, 19), (26, 512), (26, 7)])
def test_trees_beside_chains_and_prefills_give_the_tokens_of_transformers(target, blocks, budget):
    expected = [reference_greedy(target, prompt, 40) for prompt in PROMPTS]
    oracle = TreeOracle([p + e for p, e in zip(PROMPTS, expected, strict=True)])
    engine = make_engine(target, oracle, num_kv_blocks=blocks, max_num_batched_tokens=budget)
    moved, forward = [], engine.runner.forward
    engine.runner.forward = lambda batch: moved.extend(batch.moves) or forward(batch)
    assert token_ids(generate(engine, PROMPTS, greedy(40))) == expected
    assert moved and (engine.scheduler.preemptions > 0) == (blocks == 26)

    # What the trees left in the prefix cache is the KV of the accepted paths.
    longer = PROMPTS[-1] + expected[-1][:36]
    engine.use(Proposer())
    [result] = generate(engine, [longer], greedy(4, logprobs=0))
    assert result.num_cached_tokens >= len(longer) - 8
    best = reference_logits(target, longer)[-1].log_softmax(-1).max().item()
    assert result.outputs[0].logprobs[0][expected[-1][36]].logprob == pytest.approx(best, abs=1e-4)


def test_every_setting_gives_under_a_tree_what_it_gives_without(target):
    truth = reference_greedy(target, PROMPTS[2], 30)
    penalties = {"repetition_penalty": 1.4, "frequency_penalty": -0.7, "presence_penalty": 0.5}
    letters = dict.fromkeys(range(67, 72), 100.0)
    params = [
        greedy(40, **penalties, logprobs=2),
        greedy(40, temperature=1.3, seed=1, top_p=0.9, logprobs=0, frequency_penalty=1.0),
        greedy(40, stop_token_ids=truth[3:30:6], min_tokens=12),
        greedy(
            40, temperature=5.0, seed=2, logit_bias=letters, stop=["ab", "ee", "cd"], min_tokens=9
        ),
        greedy(40, temperature=1.0, top_k=5),
    ]
    plain = generate(make_engine(target, seed=3), PROMPTS, params)
    oracle = TreeOracle([p + ids for p, ids in zip(PROMPTS, token_ids(plain), strict=True)])
    results = generate(make_engine(target, oracle, seed=3), PROMPTS, params)
    assert [r.outputs[0].finish_reason for r in plain[2:4]] == ["stop", "stop"]
    for result, wanted in zip(results, plain, strict=True):
        [output], [expected] = result.outputs, wanted.outputs
        for name in ("token_ids", "text", "finish_reason", "stop_reason"):
            assert getattr(output, name) == getattr(expected, name)
        assert output.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)
        assert [*map(set, output.logprobs or [])] == [*map(set, expected.logprobs or [])]
        assert result.speculation.accepted > 3


@pytest.mark.parametrize("room", [1, 2, 3, 6])
def test_a_tree_at_the_end_of_the_context(target, room):
    expected = reference_greedy(target, STEM, room)
    engine = make_engine(target, TreeOracle([STEM + expected]), max_model_len=len(STEM) + room)
    ends, forward = [], engine.runner.forward
    engine.runner.forward = lambda batch: ends.append(batch.spans[0].end) or forward(batch)
    assert token_ids(generate(engine, [STEM], greedy(99))) == [expected]
    assert max(ends) <= len(STEM) + room


@pytest.mark.parametrize(
    "proposal",
    [
        [Draft(10**6)],
        [Draft(5), Draft(-1)],
        [Draft(5, parent=0)],
        [Draft(5, parent=1), Draft(6, parent=-1)],
        [Draft(5), Draft(6, parent=-2)],
        [Draft(5, parent=0.5)],
        [Draft(5.0)],
        [Draft(5, [5, VOCAB], [0.5, 0.5])],
        [Draft(5, [5, 6], [1.0])],
        [Draft(5, [5, 6], [float("nan")] * 2)],
        [5],
    ],
    ids=str,
)
def test_a_bad_proposal_is_dropped_and_counted(target, proposal, caplog):
    engine = make_engine(target, Fixed(proposal))
    [result] = generate(engine, [STEM], greedy(6))
    assert token_ids([result]) == [reference_greedy(target, STEM, 6)]
    assert (engine.stats.dropped_proposals, result.speculation.drafted) == (5, 0)
    assert caplog.text.count("a proposal is dropped") == 1


def test_numpy_integers_are_tokens(target):
    expected = reference_greedy(target, STEM, 9)
    [result] = generate(make_engine(target, Oracle(np.array(STEM + expected))), [STEM], greedy(9))
    assert token_ids([result]) == [expected] and result.speculation.accepted == 6


def test_drafts_for_a_request_that_was_not_offered_change_nothing(target):
    class ForAll(Proposer):
        seen = set()

        def begin(self, requests):
            self.seen.update(requests)

        def propose(self, requests):
            for request in self.seen:
                request.proposal = [Draft(5)]

    engine = make_engine(target, ForAll(), num_kv_blocks=14, max_num_batched_tokens=16)
    results = generate(engine, PROMPTS[:3], greedy(20))
    assert token_ids(results) == [reference_greedy(target, prompt, 20) for prompt in PROMPTS[:3]]
    assert engine.scheduler.preemptions
