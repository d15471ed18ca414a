"""Against what the authors' code made of tiny heads: single rounds, and whole answers."""

import json

import pytest
import torch
from safetensors.torch import load_file

from minispec.spec.heads import block, eagle
from tests.spec.heads.support import (
    KINDS,
    SHARED,
    needs_shared,
    open_llm,
    paths_of,
    record_proposals,
    tokens_of,
    use_head,
)
from tests.support.engines import generate, greedy, make_engine, random_prompts, token_ids

pytestmark = needs_shared
TARGET = str(SHARED / "golden" / "target")
GOLDEN = [*KINDS, "eagle3-speculators", "eagle31-speculators", "eagle3-deepspec"]


@pytest.fixture(scope="module")
def engine():
    return make_engine(TARGET)


def first_proposal(engine, length):
    """After `length` golden tokens. The bias makes the next one the anchor; a head ignores it."""
    tokens = load_file(f"{TARGET}/golden.safetensors")["input_ids"].tolist()
    proposals = record_proposals(engine)
    engine.add_request("0", tokens[:length], greedy(20, logit_bias={tokens[length]: 100}))
    engine.step()
    engine.step()
    engine.abort("0")
    return proposals["0"][0]


@pytest.mark.parametrize("kind", GOLDEN)
def test_golden_logits_tokens_and_confidences(engine, kind, monkeypatch):
    golden, logits = load_file(SHARED / "golden" / kind / "golden.safetensors"), []
    for module in (eagle, block):

        def spy(own, *others, rank=module.rank):
            logits.append(own[0])
            return rank(own, *others)

        monkeypatch.setattr(module, "rank", spy)
    use_head(engine, SHARED / "golden" / kind, num_speculative_tokens=len(golden["n12.tokens"]))
    for length in (12, 15):  # the second finds the first's blocks
        logits.clear()
        drafts, wanted = first_proposal(engine, length), golden[f"n{length}.logits"]
        torch.testing.assert_close(torch.cat(logits), wanted, atol=1e-4, rtol=0)
        assert tokens_of([drafts]) == [golden[f"n{length}.tokens"].tolist()]
        confidences = golden.get(f"n{length}.confidence", wanted.softmax(1).amax(1))
        assert [draft.confidence for draft in drafts] == pytest.approx(
            confidences.tolist(), abs=1e-5
        )


@pytest.mark.parametrize(("kind", "depth"), [("eagle3", 4), ("jetspec", 5)])
def test_golden_trees(engine, kind, depth):
    golden = load_file(SHARED / "golden" / kind / "golden.safetensors")
    use_head(engine, SHARED / "golden" / kind, num_speculative_tokens=depth, tree_nodes=20)
    for length in (12, 15):
        drafts = first_proposal(engine, length)
        tokens, parents = (golden[f"n{length}.tree_{name}"][1:] for name in ("tokens", "parents"))
        ours = paths_of([draft.token for draft in drafts], [draft.parent for draft in drafts])
        assert sorted(ours) == sorted(paths_of(tokens.tolist(), (parents - 1).tolist()))


def fitted(kind):
    rounds = json.loads((SHARED / "fitted" / kind / "rounds.json").read_text())
    return SHARED / "fitted" / kind, rounds["prompt"], rounds["greedy"], rounds["rounds"]


def check_chains(engine, kind, others=()):
    """Returns how many tokens of the prompt were found in the prefix cache."""
    _, prompt, answer, rounds = fitted(kind)
    proposals, cached = record_proposals(engine), engine.stats.cached_prompt_tokens
    params = [greedy(30, temperature=index, seed=0) for index in range(len(others))]
    *_, result = generate(engine, [*others, prompt], [*params, greedy(60)])
    assert token_ids([result]) == [answer]
    assert tokens_of(proposals[result.request_id]) == [r["drafts"] for r in rounds if r["drafts"]]
    assert result.speculation.accepted == sum(each["accepted"] for each in rounds)
    return engine.stats.cached_prompt_tokens - cached


@pytest.mark.parametrize("kind", KINDS)
def test_fitted_chains_alone_after_a_prefix_hit_and_in_a_batch(kind):
    head, prompt, _, _ = fitted(kind)
    with open_llm(TARGET, head, {"num_speculative_tokens": 4}, block_size=16) as llm:
        assert check_chains(llm.engine, kind) == 0
        assert check_chains(llm.engine, kind) == 32
        llm.engine.pool.forget_cached()
        check_chains(llm.engine, kind, random_prompts([5, 21], vocab=256))
        # Blocks of a request that forbids speculation, of which the second has another successor.
        llm.engine.pool.forget_cached()
        generate(llm.engine, [[*prompt[:32], 7]], greedy(1, speculative=False))
        assert check_chains(llm.engine, kind) == (16 if kind == "eagle3" else 32)


def test_fitted_chains_under_tensor_parallelism():
    with open_llm(TARGET, fitted("dflash")[0], tensor_parallel_size=2) as llm:
        for kind in KINDS:
            use_head(llm.engine, fitted(kind)[0], num_speculative_tokens=4)
            check_chains(llm.engine, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_fitted_heads_are_accepted_as_often_in_chunks_and_when_preempted(kind):
    head, prompt, answer, rounds = fitted(kind)
    options = {"max_num_batched_tokens": 11, "num_kv_blocks": 34, "enable_prefix_caching": False}
    with open_llm(TARGET, head, {"num_speculative_tokens": 4}, **options) as llm:
        results = llm.generate([prompt, prompt], greedy(60), use_tqdm=False)
        assert llm.engine.scheduler.preemptions > 0
    assert token_ids(results) == [answer, answer]
    for result in results:
        assert abs(result.speculation.rounds - len(rounds)) <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_tree_of_a_fitted_head_needs_fewer_rounds_than_its_chain(engine, kind):
    """The head must be fed the states of the accepted path, wherever that lay in the tree."""
    head, prompt, answer, rounds = fitted(kind)
    use_head(engine, head, num_speculative_tokens=4, tree_nodes=24)
    [result] = generate(engine, [prompt], greedy(60))
    assert token_ids([result]) == [answer]
    assert result.speculation.rounds < len(rounds)


@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_auto_sizes_a_heads_tree_by_the_cost_of_a_row(kind):
    def answer_at(row_s):
        now_s = [0.0]
        engine = make_engine(TARGET, clock=lambda: now_s[0])
        use_head(engine, head, policy="auto", num_speculative_tokens=4)

        def forward(batch, forward=engine.runner.forward):
            now_s[0] += 1 + row_s * len(batch.tokens)
            return forward(batch)

        engine.runner.forward = forward
        [result] = generate(engine, [prompt], greedy(60))
        assert token_ids([result]) == [answer]
        return result.speculation

    head, prompt, answer, rounds = fitted(kind)
    cheap, dear = answer_at(0.001), answer_at(0.3)
    assert cheap.drafted / cheap.rounds > 8 and dear.drafted / dear.rounds < 4
    assert cheap.accepted > sum(each["accepted"] for each in rounds) - 3 and dear.accepted > 15
