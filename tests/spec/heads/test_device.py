"""What can be checked of a head's GPU path without a GPU."""

import numpy as np
import pytest
import torch

from minispec import ConfigError
from minispec.config import EngineConfig, SpeculativeConfig
from minispec.engine.device import hardware, transfer
from minispec.spec.heads import head as heads
from minispec.spec.heads.proposer import HeadProposer
from tests.engine.runner.test_gpu_path import CONFIGS, META, Operators
from tests.spec.heads.support import (
    KINDS,
    head_files,
    open_llm,
    record_proposals,
    save_head,
    use_head,
)
from tests.support.engines import generate, greedy, make_engine, random_prompts


@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_replays_on_the_triton_kernels_draft_the_trees_of_eager_passes(
    target, tmp_path, kind, monkeypatch
):
    """Three requests in a graph for four, with logits in two parts. The target stays on sdpa."""
    head, replays, found = save_head(tmp_path, *head_files(target, kind)), [], []
    params = [
        greedy(4),
        greedy(4, temperature=1, seed=1),
        greedy(4, top_k=9, temperature=2, seed=1),
    ]
    for graphed in (False, True):
        engine = make_engine(target, max_num_seqs=4)
        use_head(engine, head, tree_nodes=4, num_speculative_tokens=2)
        if graphed:
            monkeypatch.setattr(heads, "LOGIT_ROWS", 4)
            monkeypatch.setattr(hardware, "describe_gpu", lambda _: hardware.Gpu(processors=1))
            engine.runner.recorder = lambda: lambda run: lambda: replays.append(run())
            engine.config = EngineConfig(target, attention_backend="triton", block_size=4)
            engine.proposer.attach(engine)
        proposals = record_proposals(engine)
        for index, prompt in enumerate(random_prompts([3, 4, 7])):
            engine.add_request(str(index), prompt, params[index])
        engine.step()
        engine.step()
        found.append([draft for [proposal] in proposals.values() for draft in proposal])
    assert len(replays) == (2 if kind == "eagle3" else 1)
    eager, replayed = ([(d.token, d.parent, d.confidence) for d in each] for each in found)
    assert len(eager) == 12
    np.testing.assert_allclose(replayed, eager, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_chain_waits_once_and_its_operators_do_not_grow_with_the_batch(
    target, tmp_path, monkeypatch, kind
):
    """A meta tensor has no values, so all that waits for one must go through `Download`."""
    waits = []

    def download(self, tensors, check=None):
        waits.append(tensors)
        self._copied = self._check = None
        self._shapes = [tensor.shape for tensor in tensors]
        self._host = torch.zeros(sum(tensor.numel() for tensor in tensors))

    head = save_head(tmp_path, *head_files(target, kind))
    monkeypatch.setattr(hardware, "choose_device", lambda *_: META)
    monkeypatch.setattr(transfer.Download, "__init__", download)
    counted = []
    with open_llm(target, head, load_format="dummy", num_kv_blocks=1024) as llm:
        engine = llm.engine
        for count in (2, 64):
            for index, prompt in enumerate(random_prompts([5] * count)):
                engine.add_request(f"{count} {index}", prompt, greedy(9, temperature=index % 2))
            engine.step()
            waits.clear()
            with Operators() as operators:
                engine.proposer.propose(list(engine.scheduler.running))
            assert len(waits) == 1 and set(operators.uploads) == {True}
            counted.append(len(operators.names))
    assert counted[0] == counted[1]


@pytest.mark.parametrize(
    ("kind", "parameters", "per_token"),
    [
        ("eagle3", 399_523_840, 2 * 8 * 128 * 2 + 4096 * 2 // 16),
        ("dflash", 1_048_626_432, 5 * 2 * 8 * 128 * 2),
    ],
)
def test_the_published_shapes_and_the_room_that_they_ask_for(
    monkeypatch, kind, parameters, per_token
):
    monkeypatch.setattr(hardware, "choose_device", lambda *_: META)
    target = EngineConfig(str(CONFIGS / "Qwen3-8B"), load_format="dummy")
    proposer = HeadProposer(target, SpeculativeConfig(model=str(CONFIGS / f"Qwen3-8B-{kind}")))
    twice = proposer.head.arch.num_layers * 2 * 1024 * (8192 if kind == "eagle3" else 4096)
    assert proposer.head.elements == pytest.approx(parameters + twice, abs=1000)  # k and v
    assert proposer.kv_bytes_per_token == per_token
    assert proposer.loaded_bytes == 2 * proposer.head.elements
    assert 1e9 < proposer.reserved_bytes < 5e9


def test_the_pool_counts_a_heads_kv(target, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: 10**7)
    head = save_head(tmp_path, *head_files(target, "dflash"))
    plain = make_engine(target, num_kv_blocks=None)
    with open_llm(target, head, num_kv_blocks=None) as llm:
        caches = [llm.engine.runner.attention.cache, llm.engine.proposer.head.cache.attention.cache]
        per_slot = sum(cache.nbytes // cache.shape[2] for cache in caches)
        taken = llm.engine.pool.num_blocks * 4 * per_slot
    assert taken == pytest.approx(plain.runner.attention.cache.nbytes, rel=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_drafts_nearly_as_float32_does(target, tmp_path, kind):
    head, found = save_head(tmp_path, *head_files(target, kind)), []
    for dtype in ("float32", "bfloat16"):
        with open_llm(target, head, {"tree_nodes": 8}, dtype=dtype) as llm:
            proposals = record_proposals(llm.engine)
            generate(llm.engine, random_prompts([9]), greedy(3, logit_bias={7: 100}))
        found.append(proposals["0"][0][0])
    assert found[0].token == found[1].token
    assert found[1].confidence == pytest.approx(found[0].confidence, rel=0.15)


def test_a_large_batch_shares_a_steps_drafts_equally(target, tmp_path):
    head = save_head(tmp_path, *head_files(target, "dflash"))
    with open_llm(target, head, max_num_batched_tokens=12) as llm:
        proposals = record_proposals(llm.engine)
        generate(llm.engine, random_prompts([2] * 4), greedy(9))
    assert [len(own[0]) for own in proposals.values()] == [2] * 4


def test_a_head_that_does_not_fit_says_so(target, tmp_path, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(heads, "HeadCache", refuse)
    with pytest.raises(ConfigError, match="does not fit on its target's GPU"):
        open_llm(target, save_head(tmp_path, *head_files(target, "dflash")))
