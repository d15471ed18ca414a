"""What can be checked of the CUDA path without a GPU. `tools/gpu_check.py` does the rest."""

import functools
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minispec import ConfigError
from minispec.config import EngineConfig
from minispec.engine.attention import backends
from minispec.engine.batch import Move
from minispec.engine.device import hardware
from minispec.engine.device.hardware import Gpu
from minispec.engine.model import fused, mlp
from minispec.engine.model.architecture import read_architecture
from minispec.engine.model.decoder import Decoder
from minispec.engine.model.files import ModelFiles
from minispec.engine.model.linear import Kernels
from minispec.engine.model.weights import DummyWeights
from minispec.engine.parallel.shard import Shard
from minispec.engine.runner import memory
from minispec.engine.runner.graphs import Graphs
from minispec.engine.runner.runner import Runner
from tests.support.attention import KINDS, random_batch
from tests.support.models import MOE, VOCAB, save_model

CPU, META = torch.device("cpu"), torch.device("meta")
ROOT = Path(__file__).parents[3]
CONFIGS = ROOT / "tools" / "configs"
ALL_FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
GPU_CHECK = [sys.executable, ROOT / "tools" / "gpu_check.py", "--device=cpu", "--output=."]


@pytest.mark.parametrize("module", [None, fused], ids=["pytorch", "triton"])
def test_grouped_experts_equal_looped_ones(monkeypatch, module):
    generator, kernels = torch.Generator().manual_seed(0), Kernels(CPU, torch.float32)
    random = functools.partial(torch.randn, generator=generator)
    pairs = [(random(32, 24), random(24, 16)) for _ in range(4)]
    rows, counts = random(9, 24), torch.tensor([2, 0, 6, 1])
    looped = mlp.looped_experts(kernels, pairs)
    monkeypatch.setattr(Kernels, "fused", module)
    grouped = mlp.grouped_experts(
        Kernels(CPU, torch.float32), *map(torch.cat, zip(*pairs, strict=True)), 4
    )
    torch.testing.assert_close(grouped(rows, counts), looped(rows, counts), atol=1e-3, rtol=1e-4)


class Operators(TorchDispatchMode):
    """Lists the operators that run. Only a copy may take tensors of two devices."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.uploads = []  # for each, whether it leaves the host free

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        result = operator(*args, **keywords or {})
        self.names.append(str(operator))
        values = torch.utils._pytree.tree_leaves((args, keywords, result))
        if len({each.device for each in values if torch.is_tensor(each) and each.dim()}) > 1:
            assert operator.overloadpacket.__name__ in ("to", "_to_copy", "copy_"), operator
            self.uploads.append(any(each is True for each in values))
        return result


def meta_runner(folder, monkeypatch, **options):
    monkeypatch.setattr(hardware, "choose_device", lambda *_: META)
    config = EngineConfig(folder, load_format="dummy", num_kv_blocks=4096, **options)
    return Runner(config, ModelFiles(folder))


@pytest.mark.parametrize("options", [{"model_type": "qwen2"}, MOE], ids=["dense", "experts"])
@pytest.mark.parametrize(("graphed", "settings"), [(False, {}), (True, {}), (True, ALL_FP8)])
def test_a_pass_never_waits_and_its_operators_do_not_grow_with_the_batch(
    tmp_path, monkeypatch, options, graphed, settings
):
    """A meta tensor has no values, so a pass that waited for one would raise."""
    runner = meta_runner(save_model(tmp_path, tokenizer=False, **options), monkeypatch, **settings)
    if graphed:
        runner.graphs = Graphs(runner.model, runner.attention, runner.limits, lambda run: run)
    counted = []
    for kinds in (["tree"], ["decode", "chain", "tree", "branches"] * 32):
        batch, _ = random_batch(0, 16, 300, 8, kinds)
        batch.moves = [Move(index + 1, index) for index in range(len(kinds))]
        with Operators() as operators:
            logits = runner.forward(batch)
        assert (logits.shape, logits.dtype) == ((len(batch.tokens), VOCAB), torch.float32)
        assert operators.uploads == [True] * 3  # the moves, the layout and the rows of logits
        counted.append(len(operators.names))
    assert counted[0] == counted[1]


def test_a_chunk_of_a_prompt_needs_no_logits(tmp_path, monkeypatch):
    batch, _ = random_batch(0, 16, 300, 8, ["prefill"])
    batch.logit_rows = []
    assert meta_runner(save_model(tmp_path), monkeypatch).forward(batch).shape == (0, VOCAB)


def test_the_fallback_never_waits_either(tmp_path, monkeypatch):
    runner = meta_runner(save_model(tmp_path), monkeypatch, attention_backend="sdpa")
    with Operators() as operators:
        assert runner.forward(random_batch(0, 16, 300, 8, KINDS)[0]).is_meta
    assert set(operators.uploads) == {True}


@pytest.mark.parametrize(
    ("major", "installed", "options", "chosen"),
    [
        (9, "triton", {}, ("triton", 16)),
        (9, "triton flash_attn", {}, ("triton", 16)),
        (9, "triton flash_attn", {"attention_backend": "flash"}, ("flash", 256)),
        (8, "triton", {}, ("triton", 16)),
        (8, "triton flash_attn", {}, ("triton", 16)),
        (8, "triton flash_attn", {"attention_backend": "flash"}, ("flash", 256)),
        (8, "triton flash_attn", {"block_size": 32}, ("triton", 32)),
        (7, "triton", {}, ("sdpa", 16)),
        (9, "", {}, ("sdpa", 16)),
        (9, "", {"attention_backend": "triton"}, "needs the package triton"),
        (9, "triton", {"attention_backend": "flash"}, "needs the package flash-attn"),
        (9, "flash_attn", {"attention_backend": "flash", "block_size": 16}, "multiple of 256"),
    ],
)
def test_the_choice_of_a_back_end(monkeypatch, major, installed, options, chosen):
    monkeypatch.setattr(hardware, "describe_gpu", lambda _: Gpu(major))
    monkeypatch.setattr(backends, "find_spec", lambda name: name in installed.split())
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=print))
    config, kernels = EngineConfig("", **options), Kernels(META, torch.bfloat16)
    if isinstance(chosen, str):
        with pytest.raises(ConfigError, match=chosen):
            backends.choose_backend(config, kernels)
    else:
        assert backends.choose_backend(config, kernels)[::2] == chosen


def test_triton_on_a_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(ConfigError, match="TRITON_INTERPRET=1"):
        backends.choose_backend(
            EngineConfig("", attention_backend="triton"), Kernels(CPU, torch.float32)
        )


@pytest.mark.parametrize(
    ("name", "ranks", "parameters"),
    [
        ("Qwen3-0.6B", 1, 596_049_920),
        ("Qwen3-32B", 1, 32_762_123_264),
        ("Qwen3-235B-A22B", 8, 235_093_634_560),
        ("R1-Distill-Qwen-1.5B", 1, 1_777_088_000),
        ("R1-Distill-Qwen-32B", 1, 32_763_876_352),
    ],
)
def test_the_papers_models_build_with_their_published_sizes(name, ranks, parameters):
    whole, held = {}, []

    class Counting(DummyWeights):
        def read(self, name, shape, part=()):
            whole[name] = math.prod(shape)
            held.append((tensor := super().read(name, shape, part)).numel())
            return tensor

    arch = read_architecture(ModelFiles(str(CONFIGS / name)))
    model = Decoder(arch, Counting(META), Kernels(META, torch.bfloat16), Shard(ranks - 1, ranks))
    assert sum(whole.values()) == parameters
    assert parameters <= sum(held) * ranks <= 1.005 * parameters  # routers and KV heads repeat
    assert model.cache_shape.num_kv_heads == max(1, arch.num_kv_heads // ranks)
    config = EngineConfig(str(CONFIGS / name), tensor_parallel_size=ranks)
    assert memory.estimate_needs(config, META).weights == pytest.approx(2 * sum(held), rel=1e-3)


def test_the_kernels_compile_for_ampere_and_hopper_without_spills():
    command = [sys.executable, "-m", "tests.support.compile_kernels"]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    lines = subprocess.check_output(command, cwd=ROOT, env=env, text=True).splitlines()
    # Two GPUs: five models' kernels, and those of experts, an FP8 cache, a window and products.
    assert len(lines) == 2 * (5 * 5 + 2 + 3 + 1 + 8)
    for found in map(json.loads, lines):
        assert found["shared"] <= {8: 99, 9: 227}[found["major"]] * 1024, found
        assert found["spilled"] == 0, found
        assert found["pipelined"] or found["kernel"] not in ("attend", "product"), found


def test_gpu_check_passes_on_a_cpu(tmp_path):
    """Its parity stage is the whole engine on the Triton kernels, against `transformers`."""
    done = subprocess.run(GPU_CHECK, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    kernels = ("triton, float32", "add and norm, float16", "routing, float32", "top-k, float32")
    kernels += ("int4 product, float16", "awq, trees", "awq, FP8 cache")
    for check in (*kernels, "qwen3_moe, trees", "qwen3, remote drafter", "dspark, trees"):
        assert re.search(f"{check} +ok", done.stdout), done.stdout
    assert "of the bandwidth" in done.stdout and "x plain" in done.stdout
    assert "µs, fp8 " in done.stdout and "x 16 bits" in done.stdout
    assert done.stdout.count("ms to draft") == 8
    assert len(re.findall(r"(plain|chain), ahead +ok", done.stdout)) == 2
    assert re.search(r"simulated drafter.* [1-9]\d* of \d+ drafts accepted", done.stdout)
    profiled = re.findall(r"a (\w+ \w+), 2 streams +\d+% idle.*\n.*kernel 1 .* \w+::", done.stdout)
    assert profiled == ["plain step", "remote round", "plain step", "standalone round"]
    assert done.stdout.count("ms by the warm-up") == done.stdout.count("roofline") == 2


def test_gpu_check_goes_on_after_a_stage_that_does_not_end(tmp_path):
    command = [*GPU_CHECK, "--stages=kernel:float32,speed", "--timeout-s=0.01"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.findall(r"(\S+) +FAILED +no end within", done.stdout) == ["kernel-float32", "speed"]
