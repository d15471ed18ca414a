"""Checkpoints as they are published, and as they get broken."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from minispec import LLM, CheckpointError, ConfigError, RequestError, SamplingParams
from minispec.engine.model.linear import Kernels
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
    BOS,
    EOS,
    MOE,
    REAL,
    edit_json,
    make_model,
    reference_greedy,
    reference_logits,
    save_model,
)

[TOKENS] = random_prompts([20])


def edit_tensors(folder, edit):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def sharded(tmp_path):
    make_model().save_pretrained(tmp_path, max_shard_size="40KB")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    return shards


def test_shards_load(sharded, target):
    logits = all_logits(make_engine(str(sharded[0].parent)), TOKENS)
    torch.testing.assert_close(logits, reference_logits(target, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "has no"),
        (lambda path: path.unlink() or path.symlink_to("../blobs/1f"), "a link to a file that is"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
    ],
)
def test_a_bad_shard_is_named(sharded, damage, cause):
    damage(sharded[1])
    with pytest.raises(CheckpointError, match=cause) as error:
        make_engine(str(sharded[1].parent))
    assert sharded[1].name in str(error.value)


def test_a_bad_or_missing_index_is_named(sharded):
    index = sharded[0].with_name("model.safetensors.index.json")
    edit_json(index, weight_map=[])
    with pytest.raises(CheckpointError, match="index.json .* has no weight_map"):
        make_engine(str(index.parent))
    index.unlink()
    with pytest.raises(CheckpointError, match=f"index.json, only files such as {sharded[0].name}"):
        make_engine(str(index.parent))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type"),
        ({"intermediate_size": 64}, "gate_proj.weight"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_an_unsupported_config_names_its_field(tmp_path, changes, named):
    save_model(tmp_path, tokenizer=False)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(CheckpointError, match=named):
        make_engine(str(tmp_path))


def test_a_tied_head_loads_whether_or_not_it_is_stored(tmp_path):
    folder = save_model(tmp_path, tie_word_embeddings=True)
    without = all_logits(make_engine(folder), TOKENS)
    embedding = "model.embed_tokens.weight"
    edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": t[embedding].clone()}))
    assert torch.equal(all_logits(make_engine(folder), TOKENS), without)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("model.embed_tokens", "lm_head"),
        lambda name: name.removeprefix("model."),
    ],
    ids=["only the head", "as AutoModel saves it"],
)
def test_a_tied_model_loads_under_other_names(tmp_path, rename):
    folder = save_model(tmp_path, tie_word_embeddings=True, tokenizer=False)
    expected = reference_logits(folder, TOKENS).clone()
    edit_tensors(tmp_path, lambda t: t.update({rename(name): t.pop(name) for name in list(t)}))
    torch.testing.assert_close(all_logits(make_engine(folder), TOKENS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("rename", "cause"),
    [
        (lambda name: name.replace("embed_tokens", "lost"), "no tensor model.embed_tokens.weight$"),
        (lambda name: f"_orig_mod.{name}", r"no tensor (\S+), only _orig_mod\.\1$"),
    ],
)
def test_an_untied_model_needs_its_own_embedding(tmp_path, rename, cause):
    folder = save_model(tmp_path, tokenizer=False)
    edit_tensors(tmp_path, lambda t: t.update({rename(name): t.pop(name) for name in list(t)}))
    with pytest.raises(CheckpointError, match=cause):
        make_engine(folder)


def test_an_index_that_an_earlier_save_left_behind(sharded):
    folder = sharded[0].parent
    index = (folder / "model.safetensors.index.json").read_text()
    save_model(folder, seed=1, tokenizer=False)
    (folder / "model.safetensors.index.json").write_text(index)
    logits, expected = (
        all_logits(make_engine(str(folder)), TOKENS),
        reference_logits(folder, TOKENS),
    )
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [{"model_type": "qwen2"}, {"model_type": "qwen3"}, MOE], ids=str)
def test_a_sliding_window_loads_where_it_hides_nothing(tmp_path, kind):
    window = {"use_sliding_window": True, "sliding_window": len(TOKENS), "max_window_layers": 1}
    folder = save_model(tmp_path, tokenizer=False, **kind, **window)
    logits = all_logits(make_engine(folder, max_model_len=20), TOKENS)
    torch.testing.assert_close(logits, reference_logits(folder, TOKENS), atol=1e-4, rtol=0)
    for length in (None, 21):
        with pytest.raises(CheckpointError, match="sliding_window.*max_model_len to 20 or less"):
            make_engine(folder, max_model_len=length)
    edit_json(tmp_path / "config.json", sliding_window=1024)
    assert make_engine(folder).max_model_len == 1024


@pytest.mark.parametrize("name", ["mlp.up_proj", "self_attn.o_proj"])
def test_weights_beyond_float16_are_kept_or_refused(tmp_path, name):
    model = make_model()
    weight = model.get_parameter(f"model.layers.0.{name}.weight").data
    weight *= 1e6
    folder = save_model(tmp_path, model, tokenizer=False)
    logits = all_logits(make_engine(folder, dtype="auto"), TOKENS)
    torch.testing.assert_close(logits, reference_logits(folder, TOKENS), atol=0.05, rtol=0)
    with pytest.raises(ConfigError, match="too large for float16; set dtype to bfloat16"):
        Kernels(torch.device("meta"), torch.float16).linear(weight)  # as on a GPU


def test_a_missing_untied_head_is_an_error(tmp_path):
    folder = save_model(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(CheckpointError, match="lm_head.weight"):
        make_engine(folder)


def test_quantized_tensors_are_refused(tmp_path):
    folder = save_model(tmp_path)
    edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": t["lm_head.weight"].char()}))
    with pytest.raises(CheckpointError, match="lm_head.weight.*quantized"):
        make_engine(folder)


def test_pickles_and_remote_code_are_never_loaded(tmp_path):
    folder = save_model(tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(tmp_path / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit_json(tmp_path / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", None]})
    make_engine(folder)
    assert not (tmp_path / "ran").exists()
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="pickled weights are never loaded"):
        make_engine(folder)


def test_a_missing_folder_or_config(tmp_path):
    with pytest.raises(CheckpointError, match="is not a folder"):
        make_engine(str(tmp_path / "absent"))
    with pytest.raises(CheckpointError, match="has no config.json"):
        make_engine(str(tmp_path))


@pytest.mark.parametrize(
    ("file", "given", "cause"),
    [
        ("q4.gguf", "q4.gguf", "GGUF format"),
        ("q4.gguf", "", "GGUF format"),
        ("adapter_config.json", "", "LoRA adapter"),
        ("params.json", "", "Meta's own layout"),
        ("snapshots/1f/config.json", "", "a folder in its snapshots"),
        ("model.safetensors", "model.safetensors", "the one that holds it"),
    ],
)
def test_another_format_is_named(tmp_path, file, given, cause):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    with pytest.raises(CheckpointError, match=cause):
        make_engine(str(tmp_path / given))


def test_the_tokenizers_end_token_counts_too(tmp_path):
    engine = make_engine(save_model(tmp_path, eos_token_id=7))
    params = [greedy(ignore_eos=False, logit_bias={token: 100}) for token in (7, EOS)]
    assert token_ids(generate(engine, [TOKENS] * 2, params)) == [[7], [EOS]]


def test_unusual_generation_defaults(tmp_path, target):
    folder, path = save_model(tmp_path), tmp_path / "generation_config.json"
    edit_json(path, top_p=0, max_new_tokens=5, eos_token_id=[-1, None])
    with LLM(folder, **EXACT) as llm:
        results = llm.generate(TOKENS, use_tqdm=False) + llm.generate(TOKENS, greedy(9), False)
    assert token_ids(results) == [reference_greedy(target, TOKENS, count) for count in (5, 9)]
    edit_json(path, repetition_penalty=0)
    with pytest.raises(CheckpointError, match="repetition_penalty in generation_config.json"):
        LLM(folder, **EXACT)
    path.write_text('{"do_sample": false, "temperature": 5.0}')
    with LLM(folder, **EXACT, seed=0) as llm:
        first, second = token_ids(llm.generate([TOKENS] * 2, use_tqdm=False))
    assert first != second, "vLLM samples, too"


def test_generation_config_gives_end_tokens_and_defaults(tmp_path, target):
    expected = reference_greedy(target, TOKENS, 6)
    folder = save_model(tmp_path)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[1, expected[4]], top_k=1)
    with LLM(folder, **EXACT) as llm:
        [result] = llm.generate([TOKENS], use_tqdm=False)
    assert result.outputs[0].token_ids == expected[: expected.index(expected[4]) + 1]
    assert result.outputs[0].finish_reason == "stop"


def test_a_template_file_that_writes_its_own_bos(target):
    assert os.path.exists(f"{target}/chat_template.jinja")
    with LLM(target, **EXACT) as llm:
        [chat] = llm.chat([{"role": "user", "content": "Hi"}], greedy(1), use_tqdm=False)
        [plain] = llm.generate("Hi", greedy(1), use_tqdm=False)
    assert chat.prompt == "<s><turn>user: Hi\n<turn>assistant: "
    assert chat.prompt_token_ids.count(BOS) == plain.prompt_token_ids.count(BOS) == 1


def test_without_a_tokenizer_token_ids_still_work(tmp_path, target):
    engine = make_engine(save_model(tmp_path, tokenizer=False))
    with pytest.raises(RequestError, match="no tokenizer.json"):
        engine.add_request("text", "Hello", SamplingParams())
    [result] = generate(engine, [TOKENS], greedy(4))
    assert result.outputs[0].token_ids == reference_greedy(target, TOKENS, 4)


def test_dummy_weights_need_only_a_config(tmp_path):
    make_model().config.save_pretrained(tmp_path)
    first, second = (
        all_logits(make_engine(str(tmp_path), load_format="dummy"), TOKENS) for _ in "12"
    )
    assert torch.equal(first, second) and first.isfinite().all() and first.std() > 0


def test_a_script_works_offline_and_may_end_in_the_middle_of_a_stream(real):
    script = (
        "from minispec import LLM, SamplingParams;"
        f"llm = LLM({REAL!r});"
        "[result] = llm.generate('The capital of France is', "
        "SamplingParams(temperature=0, max_tokens=1));"
        "print(result.outputs[0].text);"
        "pieces = llm.stream('Hi', SamplingParams(max_tokens=900, ignore_eos=True));"
        "next(pieces)"
    )
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == (" Paris\n", 0), done.stderr
    assert "Exception" not in done.stderr
    assert "1/1" in done.stderr, "the progress bar"
