"""What a GPU keeps in 8 or 4 bits, in Triton's interpreter: the weights, and the KV cache."""

import pytest
import torch
import triton
import triton.language as tl

from minispec.engine.attention import paged
from minispec.engine.device.hardware import Gpu
from minispec.engine.model import packed
from minispec.engine.model.linear import Kernels
from minispec.engine.model.quantized import quantize
from minispec.engine.model.triton_parts import from_fp8, to_fp8
from minispec.engine.runner.graphs import Graphs
from tests.support.engines import (
    Oracle,
    all_logits,
    generate,
    greedy,
    make_engine,
    random_prompts,
    token_ids,
)
from tests.support.models import make_model, reference_greedy, reference_logits, save_model
from tests.support.quantized import DENSE, EXPERTS, FP8, product_error, save_quantized

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3}
SHUFFLED = torch.randperm(256, generator=torch.Generator().manual_seed(0)) // 64
CASES = {  # each input's group, the outputs, and each expert's tokens
    "one token": (torch.arange(256) // 128, 70, [1]),
    "split unevenly": (torch.arange(17 * 32) // 32, 8, [3]),
    "one scale an output": (torch.zeros(192, dtype=torch.long), 20, [17]),
    "cut inside blocks": (torch.arange(96, 192) // 128, 16, [70]),
    "a partial block": (torch.arange(141) // 128, 16, [2]),
    "a rank of shuffled groups": (SHUFFLED[:100], 16, [2]),
    "a prefill": (torch.arange(128) // 64, 40, [1025]),
    "experts": (torch.arange(64) // 64, 20, [0, 19, 1, 0, 16, 0]),
    "experts of one token": (torch.arange(16 * 32) // 32, 8, [1, 0, 0, 0, 1]),
}


@pytest.mark.parametrize("kind", ["fp8", "int8", "int4"])
@pytest.mark.parametrize("case", CASES)
def test_the_product_equals_float64(case, kind):
    for dtype, tolerance in TOLERANCES.items():
        assert product_error(kind, *CASES[case], dtype, CPU) < tolerance


def test_ampere_reads_fp8_by_its_bits_and_keeps_a_nan(monkeypatch):
    monkeypatch.setattr(packed, "describe_gpu", lambda _: Gpu(8))
    assert product_error("fp8", *CASES["one token"], torch.float32, CPU) < 1e-5
    matrix = quantize(torch.ones(3, 32), "fp8")
    matrix.codes[1, 5] = 0xFF
    assert packed.Packed(matrix, CPU)(torch.ones(1, 32)).isnan().tolist() == [[False, True, False]]


@triton.jit
def convert(numbers, codes, again, SIZE: tl.constexpr):
    code = to_fp8(tl.load(numbers + tl.arange(0, SIZE)))
    tl.store(codes + tl.arange(0, SIZE), code)
    tl.store(again + tl.arange(0, SIZE), from_fp8(code, True))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the NaNs
def test_fp8_is_converted_as_pytorch_does():
    """Every float16, among which are all of FP8's numbers and the ties between them."""
    numbers = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    codes, again = torch.empty(2**16, dtype=torch.uint8), torch.empty(2**16, dtype=torch.float16)
    convert[(1,)](numbers, codes, again, 2**16)
    expected = numbers.clamp(-448, 448).masked_fill(numbers.isinf(), torch.nan).to(FP8).float()
    for found in (codes.view(FP8), again):
        torch.testing.assert_close(found.float(), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "options", "floats", "waits"),
    [
        ("fp8-block", DENSE, (), None),
        ("ct-w4a16", DENSE, ("k_proj",), None),
        ("awq", EXPERTS, (), False),
        ("gptq-8-shuffled", EXPERTS, (), True),
    ],
)
def test_the_engine_on_packed_weights_gives_the_twins_tokens(
    tmp_path, monkeypatch, name, options, floats, waits
):
    monkeypatch.setattr(Kernels, "keeps_quantized", True)
    folder, twin = save_quantized(
        tmp_path, name, options, lambda m: m.endswith("_proj") and not m.endswith(floats)
    )
    [prompt] = random_prompts([5])
    expected = reference_greedy(twin, prompt, 5)
    engine = make_engine(folder, Oracle(prompt + expected), attention_backend="triton")
    runner, [layer] = engine.runner, engine.runner.model.layers
    assert getattr(layer.mlp, "waits_for_host", None) is waits
    if not waits:
        runner.graphs = Graphs(runner.model, runner.attention, runner.limits, lambda run: run, [8])
    launches = []
    monkeypatch.setattr(packed.product, "pre_run_hooks", [lambda *_, **__: launches.append(1)])
    assert token_ids(generate(engine, [prompt], greedy(5))) == [expected]
    assert launches
    found = all_logits(engine, prompt)
    torch.testing.assert_close(found, reference_logits(twin, prompt), atol=1e-3, rtol=0)


@pytest.mark.parametrize("major", [8, 9])
def test_both_back_ends_keep_the_same_fp8_cache(target, monkeypatch, major):
    monkeypatch.setattr(paged, "describe_gpu", lambda _: Gpu(major))
    [tokens] = random_prompts([20])
    sdpa, kernels = (
        make_engine(target, kv_cache_dtype="fp8", attention_backend=name)
        for name in ("sdpa", "triton")
    )
    found = all_logits(sdpa, tokens)
    torch.testing.assert_close(all_logits(kernels, tokens), found, atol=1e-3, rtol=0)
    assert 1e-3 < (found - reference_logits(target, tokens)).abs().mean() < 0.15
    assert {engine.runner.attention.cache.itemsize for engine in (sdpa, kernels)} == {1}


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3"])
@pytest.mark.parametrize("factor", [2.0**-14, 2.0**14])
def test_an_fp8_cache_is_as_good_for_any_size_of_keys_and_values(tmp_path, model_type, factor):
    """The model is the same function. Without scales, its KV would all vanish or be clipped."""
    [tokens], model = random_prompts([20]), make_model(model_type)
    before = save_model(tmp_path / "before", model, tokenizer=False)
    kind = "norm" if model_type == "qwen3" else "proj"
    for name, weight in model.named_parameters():
        weight.data *= factor if f"k_{kind}" in name or "v_proj" in name else 1
        weight.data /= factor if f"q_{kind}" in name or "o_proj" in name else 1
    after = save_model(tmp_path / "after", model, tokenizer=False)
    found = [all_logits(make_engine(m, kv_cache_dtype="fp8"), tokens) for m in (before, after)]
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)
