"""The settings that stand in for an edited copy of a model's folder, and a container's quota."""

import json
from pathlib import Path

import pytest
import torch

from minispec import LLM, ConfigError
from minispec.cli.flags import Parser, from_flags, to_flags
from minispec.config import EngineConfig
from minispec.engine.device import hardware
from tests.support.engines import EXACT, all_logits, greedy, make_engine, random_prompts, token_ids
from tests.support.models import edit_json, reference_greedy, reference_logits, save_model

[TOKENS] = random_prompts([40])
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LINEAR = {"rope_type": "linear", "factor": 2.0}
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("stored_as", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_scaling": YARN}, YARN),
        ({"rope_parameters": YARN}, YARN),
        ({"rope_parameters": YARN | {"rope_theta": 9.0}}, YARN | {"rope_theta": 9.0}),
        ({"rope_theta": 9.0}, LINEAR | {"rope_theta": 9.0}),
        ({"rope_scaling": None}, {"rope_type": "default"}),
    ],
)
def test_rope_is_overridden_in_either_spelling(tmp_path, stored_as, overrides, meant):
    folder, edited = (
        save_model(tmp_path / name, tokenizer=False, rope_parameters={"rope_theta": 50.0} | rope)
        for name, rope in (("stored", LINEAR), ("edited", meant))
    )
    if stored_as == "rope_scaling":
        older = {"rope_parameters": None, "rope_scaling": LINEAR, "rope_theta": 50.0}
        edit_json(Path(folder, "config.json"), **older)
    engine = make_engine(folder, hf_overrides=overrides)
    expected = reference_logits(edited, TOKENS)
    torch.testing.assert_close(all_logits(engine, TOKENS), expected, atol=1e-4, rtol=0)
    assert engine.runner.max_model_len == (4096 if meant["rope_type"] == "yarn" else 1024)


def test_a_draft_model_has_overrides_of_its_own(target, tmp_path):
    edited = save_model(tmp_path, tokenizer=False, rope_parameters=dict(YARN))
    yarn = {"hf_overrides": {"rope_scaling": YARN}}
    with LLM(target, {"model": target, "policy": "ordinary", **yarn}, **EXACT, **yarn) as llm:
        [result] = llm.generate(TOKENS, greedy(12), use_tqdm=False)
    assert token_ids([result]) == [reference_greedy(edited, TOKENS, 12)]
    assert result.speculation.accepted == result.speculation.drafted > 0


def test_sampling_defaults_are_overridden_one_by_one(tmp_path, caplog):
    folder = save_model(tmp_path)
    edit_json(tmp_path / "generation_config.json", temperature=0.6, top_k=20, top_p=7)
    given = {"temperature": 0, "top_p": None, "max_new_tokens": 3, "num_beams": 2}
    with LLM(folder, **EXACT, override_generation_config=given) as llm:
        assert llm.engine.defaults.sampling == {"temperature": 0, "top_k": 20, "max_tokens": 3}
        results = llm.generate(TOKENS, use_tqdm=False)
    assert token_ids(results) == [reference_greedy(folder, TOKENS, 3)]
    assert "ignoring ['num_beams']" in caplog.text


def test_a_request_beats_the_templates_defaults(target):
    with LLM(target, **EXACT, default_chat_template_kwargs={"enable_thinking": True}) as llm:
        for own, thinks in ((None, True), ({"enable_thinking": False}, False), ({"a": 1}, True)):
            [result] = llm.chat(HELLO, greedy(1), False, own)
            assert ("<think>" in llm.engine.tokenizer.decode(result.prompt_token_ids)) == thinks


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hf_overrides": lambda config: config}, "hf_overrides must be a JSON object"),
        ({"hf_overrides": "{a: 1}"}, "hf_overrides must be a JSON object"),
        ({"override_generation_config": {"top_p": 7}}, "top_p in override_generation_config"),
        ({"default_chat_template_kwargs": {"eos_token": "x"}}, "must not hold 'eos_token'"),
    ],
)
def test_a_bad_override_is_named_at_the_start(target, settings, message):
    with pytest.raises(ConfigError, match=message):
        make_engine(target, **settings)


def test_overrides_pass_through_a_childs_flags():
    config = EngineConfig("m", hf_overrides={"a": {"b": None, "c": "it's"}})
    parser = Parser()
    parser.add_config(EngineConfig)
    again = from_flags(EngineConfig, parser.parse_args(to_flags(config)))
    assert {config: 1}[again] and json.loads(again.hf_overrides) == {"a": {"b": None, "c": "it's"}}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "450000 100000\n"}, 4),
        ({"cpu.max": "20000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "150000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 3),
    ],
)
def test_threads_follow_a_containers_quota(target, tmp_path, monkeypatch, files, threads):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    counts = [16]
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda _: range(32))
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    make_engine(target, threads=None)
    assert counts[-1] == hardware.count_cores() == threads
    make_engine(target, threads=8)
    assert counts[-1] == 8
