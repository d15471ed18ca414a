"""The KV pools of the paper's models, built on the meta device against a mocked card."""

import dataclasses
import re
import shlex
import weakref
from pathlib import Path

import pytest
import torch
from fastapi.testclient import TestClient
from torch.utils._python_dispatch import TorchDispatchMode

from minispec import LLM, ConfigError, SamplingParams
from minispec.assemble import share_gpu
from minispec.cli.command import ServerParser
from minispec.cli.flags import from_flags
from minispec.config import DrafterConfig, EngineConfig, ServerConfig, SpeculativeConfig
from minispec.engine.batch import Batch
from minispec.engine.device import hardware
from minispec.engine.model.files import ModelFiles
from minispec.engine.runner import graphs, memory, roofline, tails
from minispec.engine.runner.runner import Runner
from minispec.engine.sampling import picks, rows
from minispec.server.routes.app import create_app
from minispec.server.worker import Worker
from tests.support.quantized import save_quantized

META = torch.device("meta")
CONFIGS = Path(__file__).parents[3] / "tools" / "configs"
README = Path(__file__).parents[3] / "README.md"
CARDS = {24: 24_217 * 2**20, 80: 81_079 * 2**20, 141: 143_155 * 2**20}  # RTX 4090, H100, H200
CONTEXT = 6 * 10**8  # what the driver takes for a process
QWEN = ("Qwen3-32B", "Qwen3-0.6B")
FP8 = ("Qwen3-32B-FP8", "Qwen3-0.6B")
R1 = ("R1-Distill-Qwen-32B", "R1-Distill-Qwen-1.5B")


class Card(TorchDispatchMode):
    """Stands in for `torch.cuda`'s figures, by counting the bytes of the live meta tensors."""

    def __init__(self, monkeypatch, gigabytes, others=0):
        super().__init__()
        self.total, self.others = CARDS[gigabytes], CONTEXT + others
        self.used = self.peak = 0
        self._live = set()
        monkeypatch.setattr(hardware, "choose_device", lambda *_: META)
        monkeypatch.setattr(Runner, "seconds", lambda *_: 0.02)  # there is no result to wait for
        for name, function in {
            "memory_allocated": lambda _: self.used,
            "memory_reserved": lambda _: self.used,
            "max_memory_allocated": lambda _: self.peak,
            "reset_peak_memory_stats": lambda _: setattr(self, "peak", self.used),
            "mem_get_info": lambda _: (self.total - self.others - self.used, self.total),
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        result = operator(*args, **keywords or {})
        if torch.is_tensor(result) and result.is_meta:
            storage = result.untyped_storage()
            if id(storage) not in self._live:
                self._live.add(id(storage))
                self.used += storage.nbytes()
                self.peak = max(self.peak, self.used)
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        if self.others + self.used > self.total:
            raise torch.OutOfMemoryError
        return result

    def _free(self, key, size):
        self._live.remove(key)
        self.used -= size


def configs(pair, speculative=None, **options):
    target = EngineConfig(str(CONFIGS / pair[0]), load_format="dummy", **options)
    return target, SpeculativeConfig(model=str(CONFIGS / pair[1]), **speculative or {})


def pools(pair, speculative=None, **options):
    """In tokens: the target's, and the drafter's."""
    target, speculative = share_gpu(*configs(pair, speculative, **options))
    return 16 * target.num_kv_blocks, 16 * speculative.engine_config(target).num_kv_blocks


def largest_steps(runner, copies, num_logits):
    batch = Batch()
    batch.add([0] * runner.max_batched_tokens, 0, range(512), num_logits)
    logits = runner.forward(batch)
    return [logits.clone() for _ in range(copies - 1)]


@pytest.mark.parametrize(
    ("pair", "gigabytes", "least_tokens", "options"),
    [
        (QWEN, 80, 13_000, {}),
        (R1, 80, 8_192, {}),
        (QWEN, 141, 165_000, {}),
        (R1, 141, 205_000, {}),
        (FP8, 80, 90_000, {}),
        (FP8, 80, 180_000, {"kv_cache_dtype": "fp8"}),
        (QWEN, 80, 90_000, {"quantization": "int8"}),
    ],
)
def test_a_pair_starts_with_default_flags_and_stays_within_its_share(
    monkeypatch, pair, gigabytes, least_tokens, options
):
    target, drafter = (str(CONFIGS / name) for name in pair)
    with (
        Card(monkeypatch, gigabytes) as card,
        LLM(target, {"model": drafter}, load_format="dummy", **options) as llm,
    ):
        ours, theirs = llm.engine.runner, llm.engine.proposer.drafter.engine.runner
        largest_steps(ours, 4, ours.max_picks + 256)
        largest_steps(theirs, 2, theirs.max_picks)
    print(f"{pair[0]} on {gigabytes} GB, {options}: {ours.num_blocks * 16} tokens")
    assert ours.num_blocks == theirs.num_blocks >= least_tokens / 16
    assert 0.87 * card.total < card.peak <= 0.9 * card.total


@torch.inference_mode()
def test_the_reserve_covers_what_the_graphs_of_logits_and_draws_keep(monkeypatch):
    """A graph's pool keeps its peak. A small model's logits outweigh its activations."""
    config = EngineConfig(str(CONFIGS / QWEN[1]), load_format="dummy", num_kv_blocks=1)
    monkeypatch.setattr(tails, "SIZES", [graphs.LOGIT_ROWS])
    with Card(monkeypatch, 80) as card:
        runner = Runner(config, ModelFiles(config.model))
        before = card.peak = card.used
        graphs.Graphs(runner.model, runner.attention, runner.limits, lambda run: run(), [128, 1024])
        kept, card.peak = card.peak - before, card.used
        draws = tails.Tails(runner.arch.vocab_size, META, lambda: lambda run: run())
        for tail in picks.USUAL:
            draws.record(tail, rows.EXAMPLE)
        kept += card.peak - before
    eager = dataclasses.replace(config, enforce_eager=True)
    reserves = [memory.estimate_needs(each, META).reserve for each in (config, eager)]
    assert kept < reserves[0] - reserves[1] < 1.5 * kept


@pytest.mark.parametrize("name", ["fp8-block", "awq"])
def test_a_checkpoint_loads_without_a_second_copy_and_takes_what_was_counted(
    monkeypatch, tmp_path, name
):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 4}
    folder, _ = save_quantized(tmp_path, name, sizes)
    config = EngineConfig(folder, num_kv_blocks=1)
    with Card(monkeypatch, 80) as card:
        runner = Runner(config, ModelFiles(folder))
    weights = card.used - sum(
        t.nbytes for t in vars(runner.attention).values() if torch.is_tensor(t)
    )
    assert card.peak < card.used + weights / 10
    by_config = memory.estimate_needs(dataclasses.replace(config, load_format="dummy"), META)
    assert by_config.weights == pytest.approx(weights, rel=0.01)
    card = roofline.CARDS["h100"]
    assert roofline.Roofline(runner.arch, card).weight_bytes == pytest.approx(weights, rel=0.01)


def test_modules_that_a_checkpoint_leaves_float_are_counted(tmp_path):
    folder, _ = save_quantized(tmp_path, "awq", chosen=lambda module: module.endswith("k_proj"))
    stored = Path(folder, "model.safetensors").stat().st_size
    assert memory.estimate_needs(EngineConfig(folder), META).weights == stored


def test_a_child_leaves_room_for_its_own_context_and_step(monkeypatch):
    Card(monkeypatch, 80)
    (local, _), (ours, theirs) = pools(QWEN), pools(QWEN, {"method": "remote"})
    per_token = 2 * 2 * (64 + 28) * 8 * 128
    assert ours == theirs and CONTEXT < (local - ours) * per_token < 3 * CONTEXT


def test_a_benchmark_leaves_room_for_a_local_and_a_remote_drafter(monkeypatch):
    Card(monkeypatch, 80)
    target, speculative = share_gpu(*configs(QWEN), own_process=[False, True])
    engines = [target, *[speculative.engine_config(target)] * 2]
    needs = [(memory.estimate_needs(each, META), 16 * each.num_kv_blocks) for each in engines]
    used = CONTEXT + sum(n.weights + n.reserve + tokens * n.per_token for n, tokens in needs)
    assert used == pytest.approx(0.9 * torch.cuda.mem_get_info(META)[1], rel=0.01)


@pytest.mark.parametrize(("gigabytes", "ranks"), [(80, 8), (141, 4), (141, 8)])
def test_the_largest_pair_fits_its_ranks(monkeypatch, gigabytes, ranks):
    Card(monkeypatch, gigabytes)
    ours, theirs = pools(("Qwen3-235B-A22B", "Qwen3-0.6B"), tensor_parallel_size=ranks)
    print(f"Qwen3-235B-A22B on {ranks} x {gigabytes} GB: {ours} tokens")
    assert ours == theirs > 40_960


def test_a_given_pool_is_kept(monkeypatch):
    Card(monkeypatch, 80)
    assert pools(QWEN, num_kv_blocks=100) == (1600, 1600)
    ours, theirs = pools(QWEN, {"num_kv_blocks": 100})
    assert theirs == 1600 and ours > pools(QWEN)[0]


@pytest.mark.parametrize("others", [0, 10**10])
def test_an_engine_alone_measures_what_the_estimate_covers(monkeypatch, others):
    """With a small vocabulary's logits, it is the pass that needs the most."""
    monkeypatch.setattr(memory, "SAMPLING_COPIES", 0)
    config, _ = configs(QWEN)
    with Card(monkeypatch, 80, others) as card:
        runner = Runner(config, ModelFiles(config.model))
        largest_steps(runner, 1, 1)
    share = min(0.9 * card.total, card.total - card.others)
    assert share - 10**8 < card.peak <= share
    needs = memory.estimate_needs(config, META)
    estimated = (share - needs.weights - needs.reserve) / needs.per_token
    assert 0.8 < estimated / (runner.num_blocks * 16) < 1  # the mocked card has no graphs


@pytest.mark.parametrize(
    ("target", "ranks", "drafter", "shared"),
    [
        ("auto", 1, "cuda:0", True),
        ("cuda", 1, "cuda:0", True),
        ("cuda:0", 1, "auto", True),
        ("cuda:1", 1, None, True),
        ("cuda", 1, "cuda:1", False),
        ("cuda:1", 2, "cuda:2", True),
        ("cuda:1", 2, "cuda", False),
        ("cuda", 1, "cpu", False),
    ],
)
def test_names_are_compared_as_devices(target, ranks, drafter, shared):
    config, speculative = configs(
        QWEN, {"device": drafter}, device=target, tensor_parallel_size=ranks
    )
    assert speculative.shares_gpu(config) == shared
    assert (speculative.engine_config(config).gpu_memory_utilization < 0.9) == shared


@pytest.mark.parametrize(
    ("options", "others", "named", "unnamed"),
    [
        ({"gpu_memory_utilization": 0.82}, 0, "raise --gpu-memory-utilization", "other processes"),
        ({}, 3 * 10**10, "other processes", "--gpu-memory-utilization"),
        ({"max_num_seqs": 2048}, 0, "lower --max-num-seqs", "--num-kv-blocks"),
        ({"dtype": "float32"}, 0, "--tensor-parallel-size", "--gpu-memory|--max-num"),
        ({"num_kv_blocks": 2000}, 0, "lower --num-kv-blocks", "--max-num-seqs"),
    ],
)
def test_a_pair_that_does_not_fit_is_told_what_helps(monkeypatch, options, others, named, unnamed):
    Card(monkeypatch, 80, others)
    with pytest.raises(ConfigError, match=f"^(?!.*({unnamed})).*{named}.*--draft-device"):
        pools(QWEN, **options)


def test_a_drafter_with_too_small_a_share_names_its_own_flag(monkeypatch):
    target, speculative = share_gpu(*configs(QWEN, {"gpu_memory_utilization": 0.015}))
    drafter = speculative.engine_config(target)
    with Card(monkeypatch, 80):
        with pytest.raises(ConfigError, match="raise --draft-gpu-memory-utilization"):
            Runner(drafter, ModelFiles(drafter.model))
        Runner(dataclasses.replace(drafter, gpu_memory_utilization=0.03), ModelFiles(drafter.model))


def readme_servers():
    """The engines' settings in the README's two commands."""
    engines = []
    for role, cls in (("serve", SpeculativeConfig), ("draft", DrafterConfig)):
        [line] = re.findall(rf"^minispec {role} (.*)", README.read_text().replace("\\\n", ""), re.M)
        parser = ServerParser(role, "")
        for each in (EngineConfig, cls, ServerConfig):
            parser.add_config(each)
        args = parser.read([*shlex.split(line), "--load-format=dummy"])
        engines.append(from_flags(EngineConfig, args))
    return engines


@pytest.mark.parametrize("gigabytes", [24, 80])
def test_the_readmes_servers_share_one_gpu_in_either_order(monkeypatch, gigabytes):
    tokens = []
    for order in (readme_servers(), readme_servers()[::-1]):
        others, pool = 0, {}
        for config in order:
            with Card(monkeypatch, gigabytes, others) as card:
                runner = Runner(config, ModelFiles.of(config))
                largest_steps(runner, 4, runner.max_picks + 256)
            others += CONTEXT + card.peak
            pool[config.model] = runner.num_blocks * runner.block_size
        assert min(pool.values()) > 4 * runner.max_model_len
        tokens.append(pool)
    assert tokens[0] == tokens[1]


def test_auto_is_the_length_that_the_pool_holds(target):
    with LLM(target, max_model_len=-1, num_kv_blocks=20, block_size=16) as llm:
        assert llm.engine.max_model_len == 320
        params = SamplingParams(max_tokens=1000, ignore_eos=True)
        [result] = llm.generate([5] * 310, params, use_tqdm=False)
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (10, "length")


@pytest.mark.parametrize("length", [None, -1, 400])
def test_a_server_states_no_length_that_its_pool_cannot_hold(target, length):
    with LLM(target, max_model_len=length, num_kv_blocks=20, block_size=16) as llm:
        client = TestClient(create_app(Worker(llm.engine, ServerConfig()), ServerConfig()))
        assert client.get("/v1/models").json()["data"][0]["max_model_len"] == 320
