"""Quantized checkpoints: what loads gives its float twin's logits, and the rest is refused."""

import copy
import queue
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from minispec import LLM, CheckpointError, ConfigError
from minispec.engine.attention.sdpa import SdpaAttention
from minispec.engine.batch import Batch
from minispec.engine.model.architecture import read_architecture
from minispec.engine.model.files import ModelFiles
from minispec.engine.model.formats import load_decoder
from minispec.engine.model.linear import Kernels, has_packed_kernels
from minispec.engine.model.quantized import quantize, unpack
from minispec.engine.model.weights import SafetensorsWeights
from minispec.engine.parallel.shard import Shard
from tests.spec.heads.support import head_files, save_head, use_head
from tests.support.engines import (
    EXACT,
    all_logits,
    generate,
    greedy,
    make_engine,
    random_prompts,
    token_ids,
)
from tests.support.models import (
    MOE,
    edit_json,
    make_model,
    reference_greedy,
    reference_logits,
    save_model,
)
from tests.support.quantized import DENSE, EXPERTS, FORMATS, FP8, GPTQ, compressed, packed
from tests.support.quantized import save_quantized as save

GOLDEN = Path(__file__).parents[4] / "shared" / "quantized"
[TOKENS] = random_prompts([24])
UP = "model.layers.0.mlp.up_proj"
needs_fbgemm = pytest.mark.skipif(not has_packed_kernels(), reason="needs FBGEMM")


def logits_on_ranks(folder, tokens, size):
    """Threads stand in for the ranks' processes, which take seconds to start."""
    files, kernels = ModelFiles(str(folder)), Kernels(torch.device("cpu"), torch.float32)
    mail = [[queue.Queue() for _ in range(size)] for _ in range(size)]

    @torch.inference_mode()
    def run(rank):
        def exchange(tensor):
            for box in mail[rank]:
                box.put(tensor.clone())
            return [boxes[rank].get(timeout=60) for boxes in mail]

        def allreduce(tensors):
            return SimpleNamespace(wait=lambda: tensors[0].copy_(sum(exchange(tensors[0]))))

        def allgather(outputs, tensors):
            pairs = zip(outputs[0], exchange(tensors[0]), strict=True)
            return SimpleNamespace(wait=lambda: [output.copy_(each) for output, each in pairs])

        shard = Shard(rank, size, SimpleNamespace(allreduce=allreduce, allgather=allgather))
        model = load_decoder(read_architecture(files), SafetensorsWeights(files), kernels, shard)
        batch = Batch()
        batch.add(tokens, 0, [0], len(tokens))
        attention = SdpaAttention(model.cache_shape, 1, len(tokens), kernels)
        return model.logits(model(*attention.prepare(batch)))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))[0]


@pytest.mark.skipif(not GOLDEN.is_dir(), reason="needs the checkpoints made by the formats' tools")
def test_the_makers_checkpoints_give_their_golden_logits():
    folders = sorted(GOLDEN.glob("*/golden.safetensors"))
    assert len(folders) >= 18
    for path in folders:
        golden = load_file(path)
        for size in (1, 2):
            logits = logits_on_ranks(path.parent, golden["input_ids"].tolist(), size)
            assert (logits - golden["logits"]).abs().max() < 1e-3, (path.parent.name, size)


@pytest.mark.parametrize("options", [DENSE, EXPERTS], ids=["dense", "experts"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_with_biases_partial_blocks_and_zeros_of_0(tmp_path, name, options):
    folder, twin = save(tmp_path, name, options)
    expected = reference_logits(twin, TOKENS)
    for size in (1, 2, 4):
        found = logits_on_ranks(folder, TOKENS, size)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["fp8-block", "gptq"])
def test_any_module_may_be_quantized_or_not(tmp_path, name):
    def chosen(module):
        return module.endswith(("lm_head", "embed_tokens", "mlp.gate", "k_proj", "1.up_proj"))

    folder, twin = save(tmp_path, name, EXPERTS, chosen)
    expected = reference_logits(twin, TOKENS)
    torch.testing.assert_close(logits_on_ranks(folder, TOKENS, 2), expected, atol=1e-3, rtol=0)


def test_a_quantized_pair_on_real_ranks(tmp_path):
    folder, twin = save(tmp_path, "ct-w4a16")
    drafts = {"model": folder, "policy": "ordinary", "quantization": "compressed-tensors"}
    with LLM(folder, drafts, **EXACT, tensor_parallel_size=2) as llm:
        [result] = llm.generate(TOKENS, greedy(9), use_tqdm=False)
    assert token_ids([result]) == [reference_greedy(twin, TOKENS, 9)]
    assert result.speculation.accepted == result.speculation.drafted > 0


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_float_head_beside_a_quantized_target(tmp_path, kind):
    folder, twin = save(tmp_path, "awq", DENSE | {"num_hidden_layers": 2})
    engine = make_engine(folder, quantization="awq_marlin", kv_cache_dtype="fp8")
    expected = token_ids(generate(engine, [TOKENS], greedy(8)))
    use_head(engine, save_head(tmp_path, *head_files(twin, kind)))
    assert token_ids(generate(engine, [TOKENS], greedy(8))) == expected
    assert engine.stats.speculation.drafted


@needs_fbgemm
@pytest.mark.parametrize(("quantization", "tolerance"), [(None, 0.01), ("int8", 0.3)])
def test_a_cpu_unpacks_into_its_own_kernels(tmp_path, quantization, tolerance):
    folder, twin = save(tmp_path, "awq")
    engine = make_engine(folder, dtype="auto", quantization=quantization)
    assert engine.runner.model.kernels.packing == (quantization or "float16")
    assert (all_logits(engine, TOKENS) - reference_logits(twin, TOKENS)).abs().mean() < tolerance


@pytest.mark.parametrize(("kind", "levels"), [("int8", 127), ("int4", 7), ("fp8", 14)])
def test_quantizing_errs_by_half_a_level_of_each_group(kind, levels):
    """FP8's largest numbers lie a fourteenth of its range apart."""
    weight = torch.randn(5, 300, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1, 128:256], weight[2, 299] = 0, weight[1, 128:256] * 1e-4, 1e3
    weight[3, 0] = torch.nan
    rounded = unpack(quantize(weight, kind))
    assert rounded.isnan().nonzero().tolist() == [[3, column] for column in range(128)]
    for ours, true in zip(rounded.split(128, 1), weight.split(128, 1), strict=True):
        assert not ((ours - true).abs() > 0.501 * true.abs().amax(1, True) / levels).any()


def test_fp8_while_loading_rounds_the_projections_alone(tmp_path):
    model = make_model(**MOE)
    folder = save_model(tmp_path / "float", model, tokenizer=False)
    for name, weight in model.named_parameters():
        if "_proj" in name:  # no row has more than one group
            scale = weight.data.abs().amax(-1, keepdim=True) / 448
            weight.data = (weight.data / scale).to(FP8).float() * scale
    expected = reference_logits(save_model(tmp_path / "twin", model, tokenizer=False), TOKENS)
    found = all_logits(make_engine(folder, quantization="fp8"), TOKENS)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@needs_fbgemm
@pytest.mark.parametrize("number", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "name", [f"{UP}.weight", "model.layers.1.input_layernorm.weight", "lm_head.weight"]
)
def test_int8_on_a_cpu_refuses_weights_that_it_would_make_finite(tmp_path, name, number):
    model = make_model()
    model.get_parameter(name).data.view(-1)[3] = number
    with pytest.raises(CheckpointError, match=f"{name} .*not finite"):
        make_engine(save_model(tmp_path, model, tokenizer=False), quantization="int8")


def with_group_format(layout):
    config = copy.deepcopy(packed()) | {"format": "mixed-precision"}
    config["config_groups"]["group_0"]["format"] = layout
    return config


@pytest.mark.parametrize(
    ("config", "field"),
    [
        ("fp8", "quantization_config must be an object"),
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "quant_method 'modelopt'"),
        ({"bits": 4}, "quant_method None"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size [128, 0]"),
        (FORMATS["awq"] | {"version": "gemv"}, "version 'gemv'"),
        (FORMATS["awq"] | {"bits": 8}, "bits 8"),
        (FORMATS["awq"] | {"zero_point": False}, "zero_point False"),
        (FORMATS["awq"] | {"group_size": "128"}, "group_size '128'"),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format True"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}, "+:.*up.*": {"bits": 2}}}, "+:.*up.*.bits 2"),
        (compressed("nvfp4-pack-quantized"), "format 'nvfp4-pack-quantized'"),
        (with_group_format("mxfp4-pack-quantized"), "group_0.format 'mxfp4-pack-quantized'"),
        (compressed("int-quantized", num_bits=4), "group_0.weights.num_bits 4"),
        (packed(num_bits=2), "group_0.weights.num_bits 2"),
        (packed(type="float"), "group_0.weights.type 'float'"),
        (packed(strategy="tensor_group"), "strategy 'tensor_group'"),
        (packed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (packed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_scheme_that_no_reader_handles_is_named(target, tmp_path, config, field):
    (tmp_path / "config.json").write_text(Path(target, "config.json").read_text())
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(CheckpointError, match=re.escape(field)):
        make_engine(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("fp8-block", "weight_scale_inv", None, "weight in .* is F8_E4M3.*needs its scales"),
        ("fp8-block", "weight_scale_inv", lambda t: t.T, "weight_scale_inv .* has shape"),
        ("fp8-block", "weight", lambda t: t.float(), "weight in .* is F32, not F8_E4M3"),
        ("ct-fp8", "weight", lambda t: t.float().to(torch.float8_e5m2), "weight .* F8_E5M2"),
        ("ct-fp8", "weight_global_scale", lambda _: torch.ones(1), "global_scale .* not supported"),
        ("ct-w8a8", "weight_zero_point", lambda _: torch.ones(1).char(), "zero_point .* not supp"),
        ("ct-w4a16", "weight_zero_point", None, "no tensor .*weight_zero_point"),
        ("ct-w4a16", "weight_g_idx", None, "no tensor .*weight_g_idx"),
        ("ct-w4a16", "weight_packed", lambda t: t[:, :6], "packed .* neither 4 nor 8 bits"),
        ("gptq", "g_idx", lambda t: t - 1, "g_idx .* other groups"),
        ("gptq", "g_idx", lambda t: t + 1, "g_idx .* other groups"),
        ("gptq", "qzeros", lambda t: t.short(), "qzeros .* is I16"),
        ("awq", "g_idx", lambda _: torch.ones(64).int(), "g_idx .* not supported"),
        ("awq", "scales", None, "no tensor .*up_proj.scales"),
        ("awq", "qweight", lambda t: t.T, "qweight .* has shape"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, name, tensor, change, message):
    folder, _ = save(tmp_path, name)
    stored = load_file(Path(folder, "model.safetensors"))
    before = stored.pop(f"{UP}.{tensor}", None)
    if change:
        stored[f"{UP}.{tensor}"] = change(before).contiguous()
    save_file(stored, tmp_path / "new")
    (tmp_path / "new").replace(Path(folder, "model.safetensors"))
    with pytest.raises(CheckpointError, match=message):
        make_engine(folder)


@pytest.mark.parametrize(
    ("name", "message"), [("ct-fp8", "F8_E4M3.*quantization_config"), ("gptq", "only .*qweight")]
)
def test_codes_whose_config_is_elsewhere_are_refused(tmp_path, name, message):
    folder, _ = save(tmp_path, name)
    edit_json(Path(folder, "config.json"), quantization_config=None)
    for quantization in (None, "fp8"):
        with pytest.raises(CheckpointError, match=message):
            make_engine(folder, quantization=quantization)


def test_the_setting_must_fit_the_checkpoint(tmp_path):
    folder, twin = save(tmp_path, "gptq")
    make_engine(folder, quantization="gptq_marlin")
    for model, quantization in ((folder, "awq"), (folder, "fp8"), (twin, "gptq")):
        with pytest.raises(ConfigError, match=f"quantization is {quantization}, but"):
            make_engine(model, quantization=quantization)
