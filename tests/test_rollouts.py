"""What a trainer needs between rollouts: new weights, and the logprobs that were sampled from."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from minispec import LLM, CheckpointError, ConfigError, MinispecError, Proposer
from minispec.engine.model.linear import has_packed_kernels
from tests.spec.heads.support import head_files, save_head
from tests.support.engines import EXACT, Oracle, greedy, random_prompts, token_ids
from tests.support.models import MOE, make_model, reference_greedy, reference_logits, save_model
from tests.support.quantized import save_quantized
from tests.support.servers import eventually

PROMPTS = random_prompts([21, 9])
UP = "model.layers.1.mlp.up_proj.weight"
BIASES = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
DTYPES = ["float32", "bfloat16", *["auto"] * has_packed_kernels()]


def rollout(llm):
    params = [greedy(8, logprobs=0), greedy(8, logprobs=0, temperature=1, seed=3)]
    results = llm.generate(PROMPTS, params, use_tqdm=False)
    rows = [row for result in results for row in result.outputs[0].logprobs]
    return token_ids(results), [entry.logprob for row in rows for entry in row.values()]


def fresh_rollout(folder, **options):
    with LLM(folder, **EXACT | options) as llm:
        return rollout(llm)


def assert_close(found, expected):
    assert found[0] == expected[0] and found[1] == pytest.approx(expected[1], abs=1e-4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("trained"), seed=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [BIASES, MOE], ids=["tied", "experts"])
def test_any_tensors_may_change_and_the_rest_stay(tmp_path, options, dtype):
    """The checkpoint is in bfloat16, with experts one by one. The trainer's are neither."""
    model, new = make_model(**options).bfloat16(), dict(make_model(seed=1, **options).state_dict())
    settings = EXACT | {"dtype": dtype}
    with LLM(save_model(tmp_path / "first", model, tokenizer=False), **settings) as llm:
        parts = llm.engine.runner.model.parts.values()
        tensors = [each for part in parts for each in part.kept[1:] if torch.is_tensor(each)]
        places = [each.data_ptr() for each in tensors]
        rollout(llm)
        for start in range(3):
            some = {name: new[name] for name in sorted(new)[start::3]}
            model.float().load_state_dict(some, strict=False)
            llm.update_weights(iter(some.items()))
            folder = save_model(tmp_path / str(start), model, tokenizer=False)
            assert rollout(llm) == fresh_rollout(folder, dtype=dtype)
        assert [each.data_ptr() for each in tensors] == places  # as graphs need


@pytest.mark.parametrize("source", ["drafter", "head"])
def test_a_folder_replaces_all_beside_drafts_and_after_a_prefix_hit(
    target, drafter, trained, tmp_path, source
):
    model = drafter if source == "drafter" else save_head(tmp_path, *head_files(target, "dflash"))
    with LLM(target, {"model": model, "policy": "ordinary"}, **EXACT) as llm:
        assert rollout(llm)[0][0] == reference_greedy(target, PROMPTS[0], 8)
        llm.update_weights(trained)
        stats, expected = llm.engine.stats, fresh_rollout(trained)
        for cached in (0, 28):
            assert_close(rollout(llm), expected)
            assert stats.cached_prompt_tokens == cached
        llm.reset_prefix_cache()
        assert_close(rollout(llm), expected)
        assert stats.cached_prompt_tokens == 28 and stats.speculation.drafted
    assert expected[0][0] == reference_greedy(trained, PROMPTS[0], 8)


def test_two_ranks_each_take_their_share(tmp_path):
    models = [make_model(seed=seed, **BIASES) for seed in (0, 1)]
    old, new = (save_model(tmp_path / str(i), each) for i, each in enumerate(models))
    with LLM(old, **EXACT, tensor_parallel_size=2) as llm:
        llm.update_weights(tmp_path / "1")
        assert_close(rollout(llm), fresh_rollout(new))
        with pytest.raises(CheckpointError):
            llm.update_weights([(UP, torch.ones(3))])
        for pair in models[0].named_parameters():
            llm.update_weights([pair])
        assert_close(rollout(llm), fresh_rollout(old))


def test_what_does_not_fit_changes_nothing(target, tmp_path):
    good, up = list(make_model(seed=1).named_parameters()), torch.ones(48, 32)
    cases = {
        "no tensor model.layers.2.mlp": [*good, (UP.replace("1", "2"), up)],
        "no tensor model.layers.1.mlp.up_proj.bias": [*good, (UP[:-6] + "bias", up[:, 0])],
        rf"{UP} has shape \[32, 48\], not \[48, 32\]": [*good, (UP, up.T)],
        f"{UP} is torch.int8": [*good, (UP, up.char())],
        f"{UP} holds a number that is not finite": [*good, (UP, up * math.nan)],
        "a name and a tensor": [*good, (UP, [1.0])],
        "a folder or named tensors": None,
        "no folder": tmp_path / "absent",
        "new checkpoint has no tensor model.layers.1": save_model(tmp_path, num_hidden_layers=1),
    }
    if has_packed_kernels():
        cases["too large for float16"] = [*good, (UP, up * 1e5)]
    with LLM(target, **EXACT | {"dtype": "auto"}) as llm:
        rollout(llm)
        before = rollout(llm)
        for message, source in cases.items():
            with pytest.raises(CheckpointError, match=message):
                llm.update_weights(source)
        assert rollout(llm) == before
    tied = save_model(tmp_path / "tied", **BIASES)
    with LLM(tied, **EXACT) as llm, pytest.raises(CheckpointError, match="lm_head.weight differs"):
        llm.update_weights(good)


def test_a_quantized_model_is_refused_by_name(target, tmp_path):
    for model, options, name in [
        (save_quantized(tmp_path, "awq")[0], {}, "quantization_config"),
        (target, {"quantization": "fp8"}, "quantization fp8"),
        (target, {"kv_cache_dtype": "fp8"}, "kv_cache_dtype fp8"),
    ]:
        with LLM(model, **EXACT, **options) as llm, pytest.raises(ConfigError, match=name):
            llm.update_weights(target)


def test_an_update_waits_for_open_requests_and_later_ones_wait_for_it(target, trained):
    started = threading.Event()

    class Brake(Proposer):
        def begin(self, requests):
            if not started.is_set():
                started.set()
                eventually(lambda: llm._stepper._inbox.qsize() == 2)

    with LLM(target, Brake(), **EXACT) as llm, ThreadPoolExecutor(3) as pool:
        earlier = pool.submit(llm.generate, PROMPTS[0], greedy(8), False)
        started.wait()
        update = pool.submit(llm.update_weights, trained)
        eventually(lambda: llm._stepper._inbox.qsize() == 1)
        later = pool.submit(llm.generate, PROMPTS[0], greedy(8), False)
        update.result()
        for call, folder in ((earlier, target), (later, trained)):
            assert token_ids(call.result()) == [reference_greedy(folder, PROMPTS[0], 8)]
        llm.engine.add_request("by hand", PROMPTS[0])
        with pytest.raises(MinispecError, match="finish or abort"):
            llm.reset_prefix_cache()


def test_closing_ends_an_update_that_waits(target, trained):
    class Brake(Proposer):
        def begin(self, requests):
            eventually(lambda: stepper._closing or not (stepper._held or stepper._inbox.empty()))

    llm = LLM(target, Brake(), **EXACT)
    stepper = llm._stepper
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(llm.generate, PROMPTS[0], greedy(8), False)]
        eventually(lambda: stepper._jobs)
        calls.append(pool.submit(llm.update_weights, trained))
        eventually(lambda: stepper._held)
        llm.close()
        assert all("closed" in str(call.exception()) for call in calls)


@pytest.mark.parametrize("drafts", [False, True])
def test_processed_logprobs_are_those_of_transformers_processors(target, drafts):
    [prompt], warpers = PROMPTS[:1], transformers.generation.logits_process
    penalty, warm = warpers.RepetitionPenaltyLogitsProcessor(1.3), warpers.TemperatureLogitsWarper
    filters = [warpers.MinPLogitsWarper(0.05), warpers.TopKLogitsWarper(6)]
    cases = [
        ({"temperature": 0, "top_k": 2, "repetition_penalty": 1.3}, [penalty]),
        ({"temperature": 0.5}, [warm(0.5)]),
        ({"temperature": 2, "top_p": 0.6}, [warm(2.0), warpers.TopPLogitsWarper(0.6)]),
        (
            {"temperature": 1.5, "min_p": 0.05, "top_k": 6, "repetition_penalty": 1.3},
            [penalty, warm(1.5), *filters],
        ),
    ]
    params = [greedy(24, logprobs=8, seed=0, **settings) for settings, _ in cases]
    params.insert(1, greedy(24))  # which asks for none
    oracle = Oracle(prompt + reference_greedy(target, prompt, 24), count=20) if drafts else None
    with LLM(target, oracle, **EXACT, logprobs_mode="processed_logprobs") as llm:
        results = llm.generate([prompt] * len(params), params, use_tqdm=False)
    del results[1]
    for result, (_, processors) in zip(results, cases, strict=True):
        [output] = result.outputs
        tokens = prompt + output.token_ids
        logits = reference_logits(target, tokens)
        for at, row in enumerate(output.logprobs, len(prompt)):
            process = warpers.LogitsProcessorList(processors)
            expected = process(torch.tensor([tokens[:at]]), logits[None, at - 1].clone())
            expected = expected[0].log_softmax(0)[list(row)].tolist()
            assert [entry.logprob for entry in row.values()] == pytest.approx(expected, abs=1e-3)
            assert row[tokens[at]].logprob > -math.inf
