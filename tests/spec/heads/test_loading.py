"""A head loads rightly, or is refused with the cause."""

import json
import os

import pytest
import torch

from minispec import LLM, CheckpointError, ConfigError
from minispec.config import EngineConfig, SpeculativeConfig
from minispec.engine.model.architecture import read_architecture
from minispec.engine.model.files import ModelFiles
from minispec.spec.heads.formats import is_head, read_head_config
from minispec.spec.heads.load import load_head
from tests.engine.runner.test_gpu_path import CONFIGS
from tests.spec.heads.support import head_files, open_llm, record_proposals, save_head
from tests.support.engines import generate, greedy, random_prompts
from tests.support.hub import serve_hub

SPECULATORS = {"speculators_model_type": "eagle3", "norm_before_residual": True}
SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": 2048}
MODELOPT = {
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "parallel_draft_heads_num_layers": 1,
}


def load(target, head, **settings):
    return load_head(EngineConfig(target, device="cpu"), SpeculativeConfig(model=head, **settings))


def read_for_8b(folder, kind, **changes):
    """The config of the published shape, with these fields changed."""
    raw = json.loads((CONFIGS / f"Qwen3-8B-{kind}" / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(raw | changes))
    target = ModelFiles(str(CONFIGS / "Qwen3-8B"))
    return read_head_config(ModelFiles(str(folder)), read_architecture(target), target)


@pytest.mark.parametrize(
    ("kind", "changes", "layers"),
    [
        ("eagle3", {}, (2, 18, 33)),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [3, 9]}, (3, 9)),
        ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [3, 9]}}, (4, 10)),
        ("eagle3", {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [3, 9]}, (4, 10)),
        ("dflash", {}, (2, 10, 18, 26, 34)),
        ("dflash", {"dflash_config": {"mask_token_id": 1}}, (2, 10, 18, 26, 34)),
        ("dflash", {"dflash_config": {"mask_token_id": 1}, "num_hidden_layers": 1}, (19,)),
        ("dspark", {"target_layer_ids": None, "aux_hidden_state_layer_ids": [5, 1]}, (5, 1)),
    ],
)
def test_which_layers_each_format_means(tmp_path, kind, changes, layers):
    assert read_for_8b(tmp_path, kind, **changes).hidden_layers == layers


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("eagle3", {"target_model_name_or_path": "Qwen/Qwen3-8B"}),
        ("eagle3", {"eagle_config": MODELOPT}),
        ("dflash", {"max_anchors": 3072}),
        ("dflash", {"use_sliding_window": True, "layer_types": ["full_attention"] * 5}),
    ],
)
def test_what_trainers_add_changes_nothing(tmp_path, kind, changes):
    assert read_for_8b(tmp_path, kind, **changes) == read_for_8b(tmp_path, kind)


def test_defaults_and_precedence(tmp_path):
    eagle = read_for_8b(tmp_path, "eagle3", rope_theta=None, head_dim=None, model_type="qwen3")
    assert eagle.arch.rope_frequencies[32] == pytest.approx(10_000**-0.5)
    assert (eagle.arch.head_dim, eagle.arch.qk_norm) == (128, False)
    nested = {"transformer_layer_config": {"model_type": "qwen3"}, **SPECULATORS}
    assert read_for_8b(tmp_path, "eagle3", **nested).arch.qk_norm
    own = {"mask_token_id": 1, "block_size": 10, "causal": True}
    block = read_for_8b(tmp_path, "dflash", dflash_config=own)
    assert (block.block_size, block.causal, block.first_slot) == (10, True, 1)
    assert not read_for_8b(tmp_path, "jetspec", is_causal=False).causal
    plain = read_for_8b(tmp_path, "dspark", markov_rank=0, enable_confidence_head=False)
    assert (plain.kinds, plain.first_slot) == (("dflash", "dspark"), 0)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("eagle3", {"hidden_size": 2560}, "hidden_size 2560 is for another target.*has 4096"),
        ("eagle3", {"target_hidden_size": 5120}, "target_hidden_size 5120 is for another target"),
        ("eagle3", {"vocab_size": 128256}, "vocab_size 128256 is for another target"),
        ("eagle3", {"num_hidden_layers": 2}, "num_hidden_layers 2 is not supported"),
        (
            "eagle3",
            {"eagle_config": {"use_aux_hidden_state": False}},
            "eagle_config.use_aux_hidden",
        ),
        (
            "eagle3",
            {**SPECULATORS, "norm_before_residual": None},
            "norm_before_residual is missing",
        ),
        ("eagle3", {"speculators_model_type": "peagle"}, "speculators_model_type 'peagle' is not"),
        ("eagle3", {"fc_norm": "false"}, "fc_norm 'false' must be of type bool"),
        ("eagle3", {"attention_bias": True}, "attention_bias True is not supported"),
        ("eagle3", {"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ("eagle3", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ("eagle3", {"parallel_drafting": True}, "parallel_drafting True is unknown"),
        ("dflash", {"num_target_layers": 40}, "num_target_layers 40 is for another target"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "architectures .*DFlash2"),
        ("dflash", {"layer_types": ["linear_attention"] * 5}, "layer_types .* is not supported"),
        ("dflash", {"layer_types": ["sliding_attention"] * 5}, "sliding_window is missing"),
        ("dflash", SLIDING, "layer_types .* each of the 5 layers"),
        ("eagle3", SLIDING | {"use_sliding_window": False}, "use_sliding_window False is not"),
        ("eagle3", {"use_sliding_window": True}, "use_sliding_window True needs layer_types"),
        *[
            (
                "eagle3",
                {"eagle_config": MODELOPT | {name: other}},
                f"eagle_config.{name} {other} is not",
            )
            for name, other in zip(MODELOPT, [False, False, False, 2, 2], strict=True)
        ],
        ("dflash", {"dflash_config": {}}, "mask_token_id is missing"),
        ("dflash", {"dflash_config": {"mask_token_id": 10**6}}, "mask_token_id 1000000 is outside"),
        (
            "dflash",
            {"dflash_config": {"mask_token_id": 1, "shift_label": True}},
            "config.shift_label",
        ),
        ("dflash", {"projector_type": "domino"}, "projector_type 'domino' is not supported"),
        ("dflash", {"block_size": 1}, "block_size 1 must be at least 2"),
        ("dflash", {"aux_hidden_state_layer_ids": [1]}, "target_layer_ids .* contradicts aux_"),
        ("dspark", {"target_layer_ids": [1, 35]}, r"target_layer_ids \[1, 35\] is for another"),
        ("dspark", {"markov_head_type": "lstm"}, "markov_head_type 'lstm' is not supported"),
        ("dspark", {"markov_head_type": "rnn", "sample_from_anchor": False}, "'rnn' is supported"),
        ("dspark", {"speculators_model_type": "dspark"}, "sample_from_anchor is missing"),
    ],
)
def test_a_config_that_would_load_wrongly_is_refused(tmp_path, kind, changes, message):
    with pytest.raises(CheckpointError, match=message):
        read_for_8b(tmp_path, kind, **changes)
    assert is_head(str(tmp_path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fc_norm.0.weight": torch.ones(32)}, "gives no use to: fc_norm.0.weight"),
        ({"d2t": None}, "has no tensor d2t"),
        ({"d2t": torch.arange(262)}, "d2t .* holds no offsets"),  # ids in their place
        ({"fc.weight": torch.ones(32, 96)}, r"fc.weight .* \[32, 96\]; .* \[32, 32\]"),
        ({"norm.weight": torch.ones(32, dtype=torch.int8)}, "a quantized checkpoint"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(target, tmp_path, changes, message):
    config, tensors = head_files(target, "eagle3")
    tensors = {name: each for name, each in (tensors | changes).items() if each is not None}
    with pytest.raises(CheckpointError, match=message):
        load(target, save_head(tmp_path, config, tensors))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "jetspec"}, "of the kind dflash, but method is jetspec"),
        ({"method": "remote"}, "cannot be remote"),
        ({"num_kv_blocks": 8}, "drop the draft num_kv_blocks"),
    ],
)
def test_settings_that_a_head_cannot_follow_are_refused(target, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        open_llm(target, save_head(tmp_path, *head_files(target, "dflash")), settings)


def test_a_model_is_no_head_and_a_head_no_target(target, drafter, tmp_path):
    assert not is_head(drafter)
    with pytest.raises(ConfigError, match="method is eagle3, but .* is no draft head"):
        open_llm(target, drafter, {"method": "eagle3"})
    with pytest.raises(CheckpointError):
        LLM(save_head(tmp_path, *head_files(target, "dflash")))


def test_a_pickle_is_read_only_on_request_and_runs_no_code(target, tmp_path):
    def proposals(**settings):  # with the default kernels, too
        with open_llm(target, head, {"method": "eagle3", **settings}, dtype="auto") as llm:
            found = record_proposals(llm.engine)
            generate(llm.engine, random_prompts([5]), greedy(6))
        return found["0"]

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "trapped"),)

    config, tensors = head_files(target, "eagle3")
    head, pickle = save_head(tmp_path, config, tensors), tmp_path / "pytorch_model.bin"
    expected = proposals()
    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors, pickle)
    with pytest.raises(CheckpointError, match="--draft-load-format pt"):
        proposals()
    assert proposals(load_format="pt") == expected
    pickle.write_bytes(pickle.read_bytes()[:1000])
    with pytest.raises(CheckpointError, match="truncated or damaged"):
        load(target, head, load_format="pt")
    torch.save({**tensors, "trap": Trap()}, pickle)
    with pytest.raises(CheckpointError, match="holds more than tensors"):
        load(target, head, load_format="pt")
    assert not (tmp_path / "trapped").exists()


def test_a_head_comes_from_the_revision_that_is_asked_for(target, tmp_path):
    folders = {}
    for revision, kind in {"main": "eagle3", "v2": "dflash"}.items():
        (tmp_path / revision).mkdir()
        folders["org/head", revision] = save_head(tmp_path / revision, *head_files(target, kind))
    config = EngineConfig(target, device="cpu", download_dir=str(tmp_path / "downloads"))
    with serve_hub(folders):
        head = load_head(config, SpeculativeConfig(model="org/head", revision="v2"))
    assert head.config.kinds[0] == "dflash"


@pytest.mark.parametrize(("meant_for", "warns"), [("org/other", True), ("org/Target", False)])
@pytest.mark.parametrize("field", ["speculators_config", "target_model_name_or_path"])
def test_a_head_for_another_model_loads_with_a_warning(tmp_path, caplog, field, meant_for, warns):
    raw = json.loads((CONFIGS / "Qwen3-8B-eagle3" / "config.json").read_text())
    raw[field] = {"verifier": {"name_or_path": meant_for}} if "config" in field else meant_for
    (tmp_path / "config.json").write_text(json.dumps(raw))
    target = ModelFiles(str(CONFIGS / "Qwen3-8B"))
    arch = read_architecture(target)
    target.name, target.local = "org/target", False  # as from the hub
    assert read_head_config(ModelFiles(str(tmp_path)), arch, target).hidden_layers
    assert (f"was trained for {meant_for}, not org/target" in caplog.text) == warns
