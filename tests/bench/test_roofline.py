"""Derived costs, against `transformers`' own models and the paper's measurements."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from minispec.api.errors import ConfigError
from minispec.bench.deployment import PlanConfig
from minispec.bench.plan import predict
from minispec.engine.model.architecture import read_architecture
from minispec.engine.model.files import ModelFiles
from minispec.engine.runner.roofline import CARDS, LAYER_S, Card, Roofline

CONFIGS = Path(__file__).parents[2] / "tools" / "configs"
SMALL, LARGE, SPARSE = (str(CONFIGS / f"Qwen3-{size}") for size in ("0.6B", "32B", "235B-A22B"))
FREE = float("inf")


def roofline(model, card=CARDS["h200"], ranks=1):
    return Roofline(read_architecture(ModelFiles(model)), card, ranks)


def theirs(model):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))


@pytest.mark.parametrize("model", [SMALL, LARGE, SPARSE])
def test_the_weights_are_those_of_transformers(model):
    assert roofline(model).weight_bytes == pytest.approx(2 * theirs(model).num_parameters(), 1e-3)


def test_a_prompts_arithmetic_is_what_torch_counts():
    model, length = theirs(SMALL).model, 4000
    with FlopCounterMode(display=False) as counter, torch.device("meta"), torch.no_grad():
        mask = torch.zeros(1, 1, length, length, dtype=model.dtype)
        model(torch.zeros(1, length, dtype=torch.long), attention_mask=mask, use_cache=False)
    flops = counter.get_flop_counts()["Global"]
    products, attention = flops[torch.ops.aten.mm], flops[torch.ops.aten.bmm]
    ours = roofline(SMALL, Card(FREE, FREE, 1, FREE))
    assert ours.prefill_s(length) == pytest.approx(products + attention / 2, 1e-3)  # causal
    assert ours.prefill_s(length, cached=3000) == pytest.approx(
        ours.prefill_s(length) - ours.prefill_s(3000)
    )


def test_a_token_reads_only_its_experts_and_a_large_batch_reads_all():
    ours = roofline(SPARSE, Card(FREE, 1e12, FREE, FREE))
    embedding = 151936 * 4096
    read = [(ours.pass_s(tokens) - 94 * LAYER_S) * 1e12 / 2 + embedding for tokens in (1, 4096)]
    assert read == pytest.approx([22e9, 235e9], rel=0.01)  # as its name says


def test_ranks_share_the_weights_but_repeat_kv_heads_and_add_traffic():
    one, eight = roofline(SPARSE), roofline(SPARSE, ranks=8)
    assert one.kv_bytes_per_token == 4 * eight.kv_bytes_per_token == 94 * 2 * 4 * 128 * 2
    assert eight.weight_bytes == pytest.approx(one.weight_bytes / 8, rel=0.01)
    slow = roofline(SPARSE, CARDS["h200"]._replace(link_bytes_per_s=1e9), 8)
    assert one.pass_s(128) / 8 < eight.pass_s(128) < one.pass_s(128) < slow.pass_s(128)


def test_the_papers_long_prompts_are_predicted_within_15_percent():
    """ShareGPT in its Table 1, set up as in its appendix E.1."""
    config = PlanConfig(
        gpu="h200",
        model=LARGE,
        draft_model=SMALL,
        input_len=4000,
        output_len=1024,
        acceptance=0.839,  # three drafts then give Standalone's accepted length, 3.13 in Table 3
        num_speculative_tokens="3",
        methods="plain,standalone,hybrid",
        concurrency="32,64,128",
    )
    rows, paper = predict(config), [(753, 994, 1185), (807, 1015, 1353), (790, 1048, 1359)]
    measured = [speed for speeds in paper for speed in speeds]
    speedups = [speed / speeds[0] for speeds in paper for speed in speeds]
    assert [row["output_tokens_per_s"] for row in rows] == pytest.approx(measured, rel=0.15)
    assert [row["speedup"] for row in rows] == pytest.approx(speedups, rel=0.15)


def test_the_batch_is_no_larger_than_the_pool():
    config = PlanConfig(gpu="h100", model=LARGE, draft_model=SMALL, methods="plain,standalone")
    config = replace(config, input_len=3744, concurrency="64")
    # 77.3 GB, less 65.5 of weights, at 1.05 a request. The drafter takes 1.2, and 0.46 of each.
    assert [row["batch"] for row in predict(config)] == [11, 7]
    assert [row["batch"] for row in predict(replace(config, shared_prefix_len=3700))] == [64, 64]
    [row] = predict(replace(config, methods="plain", request_rate=3))
    assert (row["batch"], row["latency_s"]) == (11, FREE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpu": "h800"}, "'a100', 'h100' or 'h200'"),
        ({"gpu": None}, "--model needs --gpu"),
        ({"model": None}, "--gpu needs --model"),
        ({"draft_model": None}, "needs --draft-model or --drafter-ms"),
        ({"target_ms": "20"}, "both give the target's costs"),
        ({"shared_prefix_len": 1024}, "a part of --input-len"),
        ({"tensor_parallel_size": 3}, "does not divide"),
        ({"model": SPARSE}, "takes 470 GB of each h100.* --tensor-parallel-size"),
        ({"input_len": 40_000}, "standalone: both models on one h100 leave no room"),
    ],
)
def test_a_deployment_that_cannot_be_gets_the_cause(settings, message):
    usual = {"gpu": "h100", "model": LARGE, "draft_model": SMALL, "methods": "plain,standalone"}
    with pytest.raises(ConfigError, match=message):
        predict(PlanConfig(**usual | settings))


def test_pearl_leads_only_where_the_others_are_held_to_fewer_drafts():
    """Its window is 5 here, whatever the flag says, and so it is `parallel` with four drafts."""
    config = PlanConfig(gpu="h200", model=LARGE, draft_model=SMALL, methods="pearl,parallel")
    config = replace(config, input_len=4000, output_len=1024, acceptance=0.839, concurrency="32")
    pearl, held = predict(replace(config, num_speculative_tokens="3"))
    _, free = predict(replace(config, num_speculative_tokens="3,4"))
    assert pearl["best"] and free["drafts"] == 4
    assert held["latency_s"] > free["latency_s"] == pytest.approx(pearl["latency_s"], rel=0.01)
