"""Tensor parallelism, with real gloo processes."""

import os
import signal
import socket
import sys

import psutil
import pytest
import torch

from minispec import LLM, ConfigError
from minispec.api.errors import UnavailableError
from tests.support.engines import (
    EXACT,
    TreeOracle,
    all_logits,
    generate,
    greedy,
    make_engine,
    random_prompts,
    token_ids,
)
from tests.support.models import MOE, reference_greedy, reference_logits, save_model
from tests.support.servers import PATIENCE_S, Server

PROMPTS = random_prompts([12, 7, 15])
# Two KV heads are fewer than four ranks, and no number of ranks divides this vocabulary.
DENSE = {"vocab_size": 267, "attention_bias": True, "mlp_bias": True, "intermediate_size": 50}


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("options", [DENSE, MOE], ids=["dense", "experts"])
def test_tokens_equal_one_ranks_and_transformers(tmp_path, options, ranks):
    model = save_model(tmp_path / "target", fused=ranks == 2, **options)
    drafter = save_model(tmp_path / "drafter", noise=0.05, **options)
    speculative = {
        "method": "remote",
        "model": drafter,
        "policy": "hybrid",
        "draft_timeout_ms": 5000,
    }
    with LLM(
        model, speculative, **EXACT | {"num_kv_blocks": 16}, tensor_parallel_size=ranks
    ) as llm:
        assert len(psutil.Process().children()) == ranks
        results = llm.generate(PROMPTS, greedy(24))
        assert llm.engine.scheduler.preemptions and llm.engine.stats.speculation.accepted
    assert not psutil.Process().children()
    assert token_ids(results) == token_ids(generate(make_engine(model), PROMPTS, greedy(24)))
    assert token_ids(results) == [reference_greedy(model, prompt, 24) for prompt in PROMPTS]


def test_every_rank_moves_the_kv_of_a_trees_accepted_path(target):
    expected = [reference_greedy(target, prompt, 40) for prompt in PROMPTS]
    oracle = TreeOracle([prompt + ids for prompt, ids in zip(PROMPTS, expected, strict=True)])
    with LLM(target, oracle, **EXACT, tensor_parallel_size=2) as llm:
        assert token_ids(llm.generate(PROMPTS, greedy(40))) == expected
        assert llm.engine.stats.speculation.accepted > 60


def test_packed_kernels_then_a_killed_rank_fails_the_call(target):
    with LLM(target, **EXACT | {"dtype": "auto"}, tensor_parallel_size=2) as llm:
        logits, expected = all_logits(llm.engine, PROMPTS[0]), reference_logits(target, PROMPTS[0])
        torch.testing.assert_close(logits, expected, atol=0.05, rtol=0)
        psutil.Process().children()[0].kill()
        for _ in range(2):
            with pytest.raises(UnavailableError, match="rank has failed"):
                llm.generate(PROMPTS, greedy())


@pytest.mark.parametrize("busy", [True, False])
def test_a_killed_rank_ends_the_server(target, busy):
    with Server("target", target, "--tensor-parallel-size=2") as server:
        assert server.get("/health").status_code == 200
        [rank] = psutil.Process(server.process.pid).children()
        if busy:
            next(stream := server.stream(prompt=PROMPTS[0], max_tokens=1000))
        rank.kill()
        if busy:
            assert list(stream)[-1]["error"]["message"] == "the engine has died"
        assert server.process.wait(PATIENCE_S) == 1 and "rank has failed" in server.log


def test_two_torchrun_nodes(target):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

    def node(rank):
        launcher = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "minispec.target"]
        return Server("target", target, "--tensor-parallel-size=2", launcher=launcher, env=env)

    with node(0) as first, node(1) as second:
        [choice] = first.complete(PROMPTS[0], 24)["choices"]
        assert choice["token_ids"] == reference_greedy(target, PROMPTS[0], 24)
        [leader] = psutil.Process(first.process.pid).children()
        leader.send_signal(signal.SIGTERM)
        assert [each.process.wait(PATIENCE_S) for each in (first, second)] == [0, 0], second.log


def test_a_size_that_does_not_divide_the_heads(target):
    with pytest.raises(
        ConfigError, match="size 3 does not divide 4 attention heads.*can use 1, 2, 4"
    ):
        LLM(target, tensor_parallel_size=3)
    assert not psutil.Process().children()
