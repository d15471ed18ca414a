"""The pools of a benchmark's servers, on a mocked card at the published sizes."""

import pytest

from minispec.api.errors import ConfigError
from minispec.bench.methods import Method
from minispec.bench.room import make_room
from minispec.config import EngineConfig, SpeculativeConfig
from tests.engine.runner.test_memory import CONFIGS, Card

TARGET = EngineConfig(str(CONFIGS / "Qwen3-8B"), load_format="dummy")
SMALL, OTHER, HEAD = (
    str(CONFIGS / name) for name in ("Qwen3-0.6B", "R1-Distill-Qwen-1.5B", "Qwen3-8B-eagle3")
)


def room(*names, **flags):
    return make_room(
        TARGET, SpeculativeConfig(**flags), {name: Method.parse(name) for name in names}
    )


def test_a_head_beside_a_draft_model_gets_room_once(monkeypatch):
    Card(monkeypatch, 80)
    alone, _, nobody = room("plain", "standalone", model=SMALL)
    heads = [f"standalone@{HEAD}", f"standalone-auto@{HEAD}"]
    target, speculative, [head] = room("plain", f"standalone@{SMALL}", *heads)
    assert nobody == [] and head["model"] == HEAD
    assert speculative.model is None and speculative.num_kv_blocks == target.num_kv_blocks
    per_block = 16 * 2 * 2 * (36 + 28) * 8 * 128
    assert 0.8e9 < (alone.num_kv_blocks - target.num_kv_blocks) * per_block < 6e9  # 0.4B weights


def test_two_draft_models_on_the_targets_gpu_need_their_shares(monkeypatch):
    Card(monkeypatch, 80)
    with pytest.raises(ConfigError, match="several draft models"):
        room("hybrid", f"hybrid@{OTHER}", model=SMALL)
    assert room("hybrid", f"hybrid@{OTHER}", model=SMALL, device="cuda:1")[0] == TARGET


def test_each_drafter_of_a_sweep_gets_room(monkeypatch):
    Card(monkeypatch, 80)
    sweeps = ["hybrid"], ["hybrid", "auto(tree_nodes=4)"], ["hybrid", "auto(max_branches=0)"]
    one, same, two = (room(*names, model=SMALL)[0].num_kv_blocks for names in sweeps)
    assert one == same > two


def test_a_head_is_no_remote_drafter():
    with pytest.raises(ConfigError, match="hybrid needs a draft model, but .* is a head"):
        room("standalone", "hybrid", model=HEAD)
