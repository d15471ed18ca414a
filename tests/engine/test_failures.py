"""A request whose logits are no numbers fails alone, and only where plain decoding would."""

import pytest
import torch

from minispec import LLM, Draft, GenerationError
from minispec.engine.model.linear import has_packed_kernels
from minispec.engine.proposer import Proposer
from tests.support.engines import EXACT, Oracle, generate, greedy, make_engine, token_ids
from tests.support.models import make_model, reference_greedy, save_model

BAD = 200


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.9}])
def test_a_nan_embedding_fails_its_request_and_no_other(target, tmp_path, caplog, sampling):
    model = make_model()
    model.model.embed_tokens.weight.data[BAD] = torch.nan
    prompts = [[5, 6, 7], [5, BAD, *range(10, 19)], [8] * 6]
    params = [greedy(6), greedy(6, logprobs=1, **sampling), greedy(6)]
    expected = [reference_greedy(target, prompt, 6) for prompt in prompts[::2]]
    with LLM(save_model(tmp_path, model), **EXACT | {"num_kv_blocks": 9}) as llm:
        with pytest.raises(GenerationError, match="not finite numbers") as caught:
            llm.generate(prompts, params, use_tqdm=False)
        first, failed, last = (result.outputs[0] for result in caught.value.results)
        assert (failed.finish_reason, failed.token_ids) == ("error", [])
        assert [first.token_ids, last.token_ids] == expected and "not finite" in caplog.text
        for _ in range(2):  # now on the blocks that held the NaN
            again = llm.generate(prompts[::2] * 2, greedy(6), use_tqdm=False)
            assert [result.outputs[0].token_ids for result in again] == expected * 2


def test_drafts_before_a_bad_row_are_kept_as_plain_decoding_keeps_them(target):
    prompt = [5, 6, 7]
    expected = reference_greedy(target, prompt, 6)
    for stop, reason in (([], "error"), ([expected[2]], "stop")):
        engine = make_engine(target, Oracle(prompt + expected))
        forward = engine.runner.forward

        def spoiled(batch, forward=forward):
            logits = forward(batch).clone()
            logits[2:] = torch.nan
            return logits

        engine.runner.forward = spoiled
        [result] = generate(engine, [prompt], greedy(6, stop_token_ids=stop, logprobs=0))
        [output] = result.outputs
        assert (output.token_ids, output.finish_reason) == (expected[:3], reason)
        assert len(output.logprobs) == 3


PROMPTS = [[5, 6, 7], [8] * 6]
INT8 = pytest.param(
    {"dtype": "auto", "quantization": "int8"},
    marks=pytest.mark.skipif(not has_packed_kernels(), reason="needs FBGEMM"),
)


def damaged(folder, number, token=BAD):
    model = make_model()
    model.model.embed_tokens.weight.data[token] = number
    return save_model(folder, model)


class Guesses(Proposer):
    """The known sequence's next token, and `bad`: after it, and in a tree also beside it."""

    def __init__(self, sequences, bad, tree):
        self.sequences, self.bad, self.tree = sequences, bad, tree

    def propose(self, requests):
        for request in requests:
            [known] = [each for each in self.sequences if each[0] == request.tokens[0]]
            sibling = [Draft(self.bad)] if self.tree else []
            right = Draft(known[len(request.tokens)], parent=-1)
            request.proposal = [*sibling, right, Draft(self.bad), Draft(9)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of NumPy, in Triton's interpreter
@pytest.mark.parametrize(("number", "tree"), [(torch.nan, False), (torch.inf, True)])
@pytest.mark.parametrize("backend", ["sdpa", "triton"])
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_a_rejected_draft_with_a_bad_embedding_changes_nothing(
    target, tmp_path, cache, backend, number, tree
):
    params = [greedy(5, logprobs=1), greedy(5, temperature=1, top_p=0.9, min_p=0.1, seed=1)]
    expected = token_ids(generate(make_engine(target, kv_cache_dtype=cache), PROMPTS, params))
    guesses = Guesses([p + ids for p, ids in zip(PROMPTS, expected, strict=True)], BAD, tree)
    engine = make_engine(
        damaged(tmp_path, number), guesses, attention_backend=backend, kv_cache_dtype=cache
    )
    assert token_ids(generate(engine, PROMPTS, params)) == expected
    assert engine.stats.speculation.accepted == 4


@pytest.mark.parametrize("options", [{}, INT8], ids=str)
def test_a_bad_token_fails_its_request_wherever_it_is_committed(target, tmp_path, options):
    prompt = [*range(10, 18)]
    [expected] = token_ids(generate(make_engine(target, **options), [prompt], greedy(4)))
    bad = expected[2]
    folder, oracle = damaged(tmp_path, torch.nan, bad), Oracle(prompt + expected)
    engine = make_engine(folder, oracle, max_num_batched_tokens=12, max_num_seqs=2, **options)
    # First in a batch, and then in an earlier chunk than the last, after blocks that stay cached.
    for spoiled in ([bad, 5], [*prompt, bad, *range(20, 30)]):
        [result] = generate(engine, [spoiled], greedy(4))
        assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([], "error")
    [output] = generate(engine, [prompt], greedy(6))[0].outputs  # as an accepted draft
    assert (output.token_ids, output.finish_reason) == (expected[:3], "error")


def test_a_bad_row_at_the_edge_of_a_ranks_vocabulary_spoils_no_other_token(target, tmp_path):
    edge = 132  # the first of rank 1, which looks it up in place of all the tokens of rank 0
    expected = [reference_greedy(target, prompt, 5) for prompt in PROMPTS]
    guesses = Guesses([p + ids for p, ids in zip(PROMPTS, expected, strict=True)], edge, True)
    with LLM(damaged(tmp_path, torch.nan, edge), guesses, **EXACT, tensor_parallel_size=2) as llm:
        assert token_ids(llm.generate(PROMPTS, greedy(5), use_tqdm=False)) == expected
