"""The forward pass against `transformers`."""

import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from minispec.engine.model import linear
from tests.support.engines import all_logits, generate, greedy, make_engine, random_prompts
from tests.support.models import MOE, reference, reference_greedy, reference_logits, save_model

[TOKENS] = random_prompts([90])
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
PASSAGES = [
    "A baker makes 36 rolls before dawn. She sells two thirds of them by nine, and gives four to "
    "the boy who sweeps the floor. How many are left? First, two thirds of 36 is 24, so 12 remain. "
    "Then 12 - 4 = 8. The answer is 8 rolls, which she keeps for the lunch crowd.",
    "def merge(left, right):\n    result = []\n    while left and right:\n        if left[0] <= "
    "right[0]:\n            result.append(left.pop(0))\n        else:\n            result.append("
    "right.pop(0))\n    return result + left + right\n",
    "The river rises in the hills north of the town and reaches the sea after ninety miles. In "
    "spring, melting snow floods the meadows along its banks, and the farmers move their sheep to "
    "higher ground. A stone bridge, built in the fourteenth century, still carries the main road.",
]


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "llama"},
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
        {"model_type": "llama", "tie_word_embeddings": True, "num_key_value_heads": 4},
        {"model_type": "llama", "rope_parameters": {**LLAMA3, "rope_theta": 5e5}},
        {"model_type": "llama", "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        {"model_type": "qwen2"},
        {"model_type": "qwen2", "rope_parameters": {**YARN, "rope_theta": 1e6}},
        {"model_type": "qwen3", "head_dim": 16},
        {"model_type": "qwen3", "head_dim": 16, "attention_bias": True, "num_key_value_heads": 1},
    ],
    ids=str,
)
def test_logits_match_transformers(tmp_path, options):
    folder = save_model(tmp_path, tokenizer=False, **options)
    expected = reference_logits(folder, TOKENS)
    for dtype, tolerance in (("float32", 1e-4), ("auto", 0.05), ("bfloat16", 1.0)):
        logits = all_logits(make_engine(folder, dtype=dtype), TOKENS)
        torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"norm_topk_prob": False, "mlp_only_layers": [1]}, {"decoder_sparse_step": 2}],
    ids=str,
)
def test_experts_in_both_layouts(tmp_path, fused, options):
    folder = save_model(tmp_path, tokenizer=False, fused=fused, **MOE | options)
    names = load_file(tmp_path / "model.safetensors")
    assert any(name.endswith("experts.gate_up_proj") for name in names) == fused
    expected = reference_logits(folder, TOKENS)
    torch.testing.assert_close(all_logits(make_engine(folder), TOKENS), expected, atol=1e-4, rtol=0)
    assert (all_logits(make_engine(folder, dtype="auto"), TOKENS) - expected).abs().median() < 0.01


@pytest.mark.parametrize("scaling", [None, YARN, LLAMA3, {"type": "linear", "factor": 2.0}])
def test_the_older_spelling_of_rope_settings(tmp_path, scaling):
    folder = save_model(tmp_path, tokenizer=False)
    before = all_logits(make_engine(folder), TOKENS)
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    path.write_text(json.dumps({**config, "rope_theta": 777.0, "rope_scaling": scaling}))
    after = all_logits(make_engine(folder), TOKENS)
    torch.testing.assert_close(after, reference_logits(folder, TOKENS), atol=1e-4, rtol=0)
    assert (after - before).abs().max() > 0.1


def test_a_real_model_in_float32(real):
    engine = make_engine(real)
    tokens = engine.tokenizer.encode(PASSAGES[0])
    expected = reference_logits(real, tokens)
    torch.testing.assert_close(all_logits(engine, tokens), expected, atol=1e-3, rtol=0)
    [result] = generate(engine, [tokens[:20]], greedy(16))
    assert result.outputs[0].token_ids == reference_greedy(real, tokens[:20], 16)


@pytest.mark.skipif(not linear.has_packed_kernels(), reason="needs FBGEMM")
@pytest.mark.parametrize(("quantization", "share"), [(None, 0.99), ("int8", 0.87)])
def test_the_fast_paths_agree_with_transformers_on_a_real_model(real, quantization, share):
    """int8 agrees on about nine tokens in ten, and on a few more or fewer with each kind of CPU."""
    engine = make_engine(real, dtype="auto", quantization=quantization)
    assert engine.runner.model.kernels.packing == (quantization or "float16")
    agree = [
        all_logits(engine, tokens).argmax(-1) == reference_logits(real, tokens).argmax(-1)
        for tokens in map(engine.tokenizer.encode, PASSAGES)
    ]
    assert torch.cat(agree).float().mean() >= share


@pytest.mark.skipif(not linear.has_packed_kernels(), reason="needs FBGEMM")
@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
        {"model_type": "qwen2", "tie_word_embeddings": True},
        {"model_type": "qwen3", "head_dim": 16},
        MOE | {"fused": False},
        MOE | {"fused": True},
    ],
    ids=str,
)
def test_the_basis_of_int8_changes_nothing_but_the_rounding(tmp_path, monkeypatch, options):
    for packer in ("_pack_int8", "Float16Linear"):
        monkeypatch.setattr(linear, packer, lambda w, b: partial(F.linear, weight=w, bias=b))
    folder = save_model(tmp_path, tokenizer=False, **options)
    engine = make_engine(folder, dtype="auto", quantization="int8")
    engine.runner.watch(SimpleNamespace(hidden_layers=[0, 1], wants_logits=False))
    logits = all_logits(engine, TOKENS)
    with torch.inference_mode():
        expected = reference(folder)(torch.tensor([TOKENS]), output_hidden_states=True)
    torch.testing.assert_close(logits, expected.logits[0], atol=1e-4, rtol=0)
    states = torch.stack(expected.hidden_states[:2], 2)[0]
    torch.testing.assert_close(engine.runner.seen.hidden, states, atol=1e-4, rtol=0)


@pytest.mark.skipif(not linear.has_packed_kernels(), reason="needs FBGEMM")
def test_a_large_int8_layer_is_accurate_beside_large_channels_and_rows():
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(1024 + 4, 4096, generator=generator).split([1024, 4])
    x[:3, 7], x[3] = 50, 0
    x[0] *= 1000
    bias = weight[:, 0].clone()
    layer = linear.choose_kernels(x.device, "auto", "int8").linear(weight, bias, outliers=True)
    expected = F.linear(x, weight, bias)
    errors = (layer(x) - expected).norm(dim=1) / expected.norm(dim=1)
    assert 1e-3 < errors.max() < 0.03  # rounded, but no more than Gaussian numbers would be
    assert layer(x[:0]).shape == (0, 1024)


def test_builds_without_packed_kernels_fall_back(target, monkeypatch, caplog):
    monkeypatch.setattr(linear, "has_packed_kernels", lambda: False)
    logits = all_logits(make_engine(target, dtype="auto"), TOKENS)
    torch.testing.assert_close(logits, reference_logits(target, TOKENS), atol=1e-4, rtol=0)
    assert "no packed float16 kernels" in caplog.text
    with pytest.raises(ValueError, match="int8 needs"):
        make_engine(target, quantization="int8")
