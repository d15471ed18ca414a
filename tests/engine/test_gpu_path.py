"""What can be checked of the CUDA path without a GPU, and parity tests for when there is one."""

import functools
import itertools
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from minispec import LLM, ConfigError
from minispec.config import EngineConfig
from minispec.engine import verify
from minispec.engine.batch import Batch
from minispec.engine.device import backends, gpu_attention, hardware
from minispec.engine.device.gpu_attention import FlashAttention, GatherAttention
from minispec.engine.device.graphs import Graphs
from minispec.engine.model import mlp
from minispec.engine.model.architecture import read_architecture
from minispec.engine.model.decoder import Decoder
from minispec.engine.model.files import ModelFiles
from minispec.engine.model.linear import Kernels
from minispec.engine.model.shard import Shard
from minispec.engine.model.weights import DummyWeights
from minispec.engine.request import Draft, Request
from minispec.engine.runner import Runner
from minispec.engine.sampling import Sampler
from tests.engine.test_attention import SHAPE, check
from tests.support.engines import (
    Oracle,
    all_logits,
    generate,
    greedy,
    make_engine,
    random_prompts,
    token_ids,
)
from tests.support.models import MOE, reference_greedy, reference_logits, save_model

CPU, META = torch.device("cpu"), torch.device("meta")
CONFIGS = Path(__file__).parents[2] / "tools" / "configs"


def documented_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal, block_table
):
    """`flash_attn_varlen_func` with a block table, written from its documentation."""
    assert k.shape == v.shape and k.shape[1] % 256 == 0 and causal
    assert all(t.dtype == torch.int32 for t in (cu_seqlens_q, cu_seqlens_k, block_table))
    assert cu_seqlens_q.is_contiguous() and cu_seqlens_k.is_contiguous()
    assert all(t.stride(-1) == 1 for t in (q, k, v, block_table))
    assert len(block_table) == len(cu_seqlens_q) - 1 and cu_seqlens_q[-1] == len(q)
    outputs = []
    bounds = zip(
        itertools.pairwise(cu_seqlens_q.tolist()), cu_seqlens_k.diff().tolist(), strict=True
    )
    for ((first, last), length), blocks in zip(bounds, block_table, strict=True):
        assert last - first <= max_seqlen_q and length <= max_seqlen_k
        group = q.shape[1] // k.shape[2]
        keys, values = (
            t[blocks].flatten(0, 1)[:length].repeat_interleave(group, 1) for t in (k, v)
        )
        scores = torch.einsum("ihd,jhd->hij", q[first:last], keys) / math.sqrt(q.shape[-1])
        bottom_right = torch.ones(last - first, length).tril(length - (last - first))
        weights = scores.masked_fill(bottom_right == 0, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hij,jhd->ihd", weights, values))
    return torch.cat(outputs)


FLASH = functools.partial(FlashAttention, varlen=documented_varlen)


def test_the_arguments_for_flash_attn():
    schedule = ((300, 3, 600), (1, 1, 1), (4, 520, 5), (1, 4, 1))
    check(FLASH(SHAPE, 20, 256, Kernels(CPU, torch.float32)), 256, schedule)


@pytest.mark.parametrize("limit", [2**28, 1500, 100], ids=["one call", "by spans", "by rows"])
def test_gathered_attention(limit, monkeypatch):
    monkeypatch.setattr(gpu_attention, "GATHER_ELEMENTS", limit)
    check(GatherAttention(SHAPE, 20, 4, Kernels(CPU, torch.float32)), 4)


@pytest.mark.parametrize(
    ("make", "block_size"), [(GatherAttention, 4), (FLASH, 256)], ids=["gather", "flash"]
)
def test_the_static_buffers_that_graphs_replay(target, make, block_size):
    prompts = random_prompts([3, 250, 505, 9, 20])
    expected = [reference_greedy(target, prompt, 20) for prompt in prompts]
    oracle = Oracle(prompts[1] + expected[1], wrong={255, 262})
    engine = make_engine(target, oracle, block_size=block_size)
    runner, replays = engine.runner, []

    def record(forward):
        """Like a graph, a replay takes no arguments: it sees only the buffers of its recording."""
        forward()
        return lambda: replays.append(forward) or forward()

    runner.attention = make(runner.model.cache_shape, 256, block_size, runner.model.kernels)
    runner.graphs = Graphs(runner.model, runner.attention, record)
    params = [greedy(count) for count in (20, 20, 20, 7, 12)]
    results = generate(engine, prompts, params)
    assert token_ids(results) == [
        ids[: p.max_tokens] for ids, p in zip(expected, params, strict=True)
    ]
    assert len(replays) > 2 * len(set(replays)) > 4


def test_grouped_experts_equal_looped_ones():
    generator, kernels = torch.Generator().manual_seed(0), Kernels(CPU, torch.float32)
    random = functools.partial(torch.randn, generator=generator)
    pairs = [(random(32, 24), random(24, 16)) for _ in range(4)]
    rows, counts = random(9, 24), torch.tensor([2, 0, 6, 1])
    grouped, looped = (make(kernels, pairs) for make in (mlp.grouped_experts, mlp.looped_experts))
    torch.testing.assert_close(grouped(rows, counts), looped(rows, counts), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("options", [{"model_type": "qwen2"}, MOE], ids=["dense", "experts"])
@pytest.mark.parametrize("graphed", [False, True])
def test_a_step_on_another_device_mixes_no_devices_and_reads_no_values(
    tmp_path, monkeypatch, options, graphed
):
    folder = save_model(tmp_path, tokenizer=False, **options)
    monkeypatch.setattr(hardware, "choose_device", lambda *_: META)
    runner = Runner(EngineConfig(folder, load_format="dummy", num_kv_blocks=8), ModelFiles(folder))
    if graphed:
        runner.graphs = Graphs(runner.model, runner.attention, lambda forward: forward)
    everything = {
        "top_k": 9,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 1.2,
        "min_tokens": 9,
    }
    samplers = [
        Sampler(greedy(), 2),
        Sampler(greedy(temperature=1.0, logit_bias={3: 1.0}, **everything), 2, [1]),
        Sampler(greedy(temperature=1.0), 2, noise_key=5),
    ]
    requests = [Request([5, 6, 7], 99, s, None, [Draft(4, [4, 8], [0.5, 0.5])]) for s in samplers]
    batch = Batch()
    for block, start in enumerate((2, 2, 0)):
        batch.add([5, 6, 7, 4][start:], start, [block], 2)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.inference_mode():
        logits = runner.forward(batch)
        picks = verify.pick_tokens(logits, requests, None)
        with pytest.raises(RuntimeError, match="device"):
            logits + torch.ones(logits.shape)
    assert (logits.shape, picks.shape, picks.device) == ((6, 264), (6,), META)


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


def test_the_pool_takes_what_the_weights_and_a_step_leave_of_the_share(target, monkeypatch):
    gb, model = 10**9, make_engine(target).runner.model
    model.kernels = Kernels(META, torch.bfloat16)
    memory = SimpleNamespace(free=15 * gb)
    for name, value in {
        "empty_cache": lambda: None,
        "reset_peak_memory_stats": lambda _: None,
        "memory_allocated": lambda _: 64 * gb,
        "memory_reserved": lambda _: 64 * gb,
        "max_memory_allocated": lambda _: 66 * gb,
        "mem_get_info": lambda _: (memory.free, 80 * gb),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(backends, "_largest_step", lambda *_: None)
    size = functools.partial(
        backends.pool_bytes, EngineConfig(target, enforce_eager=True), model, FLASH, 256, 512
    )
    assert size() == (72 - 64 - 2) * gb
    memory.free = 5 * gb  # another process holds the rest
    assert size() == 3 * gb
    memory.free = gb
    with pytest.raises(ConfigError, match="no memory is left for the KV cache"):
        size()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", [{"model_type": "qwen2"}, MOE], ids=["dense", "experts"])
class TestOnAGpu:
    @pytest.mark.parametrize("block_size", [16, 256], ids=["gather", "flash if installed"])
    def test_bfloat16_logits_eager_and_graphed(self, tmp_path, options, block_size):
        folder = save_model(tmp_path, **options)
        engine = make_engine(folder, device="cuda", dtype="auto", block_size=block_size)
        for tokens in random_prompts([300, 4, 1, 3]):
            error = all_logits(engine, tokens).cpu() - reference_logits(folder, tokens)
            assert error.abs().median() < 0.1

    @pytest.mark.parametrize("eager", [True, False])
    @pytest.mark.parametrize("ranks", [1, 2])
    def test_float32_tokens_with_a_drafter(self, tmp_path, drafter, options, eager, ranks):
        if ranks > torch.cuda.device_count():
            pytest.skip("needs two GPUs")
        folder, prompts = save_model(tmp_path, **options), random_prompts([5, 40, 300])
        settings = {"dtype": "float32", "enforce_eager": eager, "tensor_parallel_size": ranks}
        speculative = {"method": "remote", "model": drafter, "policy": "hybrid"}
        with LLM(folder, speculative, device="cuda", **settings) as llm:
            results = llm.generate(prompts, greedy(40))
            seeded = [greedy(40, temperature=1.0, seed=1, speculative=on) for on in (True, False)]
            with_drafts, without = token_ids(llm.generate(prompts[:1] * 2, seeded))
        assert token_ids(results) == [reference_greedy(folder, prompt, 40) for prompt in prompts]
        assert with_drafts == without and results[0].speculation.drafted
