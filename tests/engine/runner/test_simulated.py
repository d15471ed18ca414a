"""The simulated device, on a clock that moves only when someone sleeps."""

import gc
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from minispec import LLM, ConfigError, Draft, Proposer
from minispec.config import EngineConfig
from minispec.engine.core import Engine
from minispec.engine.device import collector
from minispec.engine.runner import memory, simulated
from minispec.engine.runner.simulated import PREFERRED_TOKEN
from minispec.spec.drafter.guess import GuessBatch
from minispec.spec.drafter.synthetic import spoil
from tests.support.engines import greedy, token_ids

MODEL = Path(__file__).parents[3] / "tools" / "configs" / "simulated"
LARGE, SMALL = MODEL.with_name("Qwen3-32B"), MODEL.with_name("Qwen3-0.6B")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(simulated, "time", clock)
    return clock


def test_a_launch_returns_at_once_and_reading_waits_for_the_curve(clock):
    class Busy(Proposer):
        def meanwhile(self, ready):
            assert not ready()
            clock.sleep(0.015)

    with LLM(MODEL, Busy(), simulated_pass_ms="1:20,101:30") as llm:
        results = llm.generate([[5] * 17] * 3, greedy(10, temperature=0.6, top_k=20))
    assert token_ids(results) == [[PREFERRED_TOKEN] * 10] * 3
    assert clock.now == pytest.approx(0.025 + 9 * 0.0202, abs=2e-5)


def test_the_sampler_is_the_real_one(clock):
    with LLM(MODEL, simulated_pass_ms="1") as llm:
        [result] = llm.generate([5], greedy(4, logit_bias={77: 100}, logprobs=1))
    assert token_ids([result]) == [[77] * 4]
    assert result.outputs[0].logprobs[0][PREFERRED_TOKEN].rank == 1


def test_text_is_reported_during_the_next_pass_but_step_returns_its_own(clock):
    with LLM(MODEL, Idle(), simulated_pass_ms="20") as llm:
        engine, reports = llm.engine, []
        result = engine.add_request("a", [5], greedy(4))
        assert engine.step() == [result] and len(result.outputs[0].pieces) == 1

        def report(results):
            reports.extend((round(clock.now, 3), len(r.outputs[0].pieces)) for r in results)

        while engine.has_unfinished_requests():
            engine.step_overlapped(report)
        assert reports == [(0.04, 2), (0.06, 3), (0.08, 4)] and result.finished

        aborted = engine.add_request("b", [5], greedy(9))
        for _ in range(2):
            engine.step_overlapped(report)
        engine.abort("b")
        assert (token_ids([aborted]), aborted.outputs[0].finish_reason) == ([[10] * 2], "abort")
        assert engine.step() == []


def test_synthetic_acceptance_sets_the_hit_rate(clock):
    drafter = {"model": MODEL, "simulated_pass_ms": "2", "synthetic_acceptance": 0.8}
    with LLM(MODEL, drafter | {"policy": "ordinary"}, simulated_pass_ms="20", seed=0) as llm:
        llm.generate([[5]] * 32, greedy(300, temperature=0.6, top_k=20, top_p=0.95))
        length = llm.engine.stats.speculation.accepted_length
    assert length == pytest.approx(1 + 0.8 + 0.8**2 + 0.8**3, abs=0.06)


def test_a_synthetic_miss_is_recovered_as_often_as_with_real_models():
    right, none = torch.full((100_000, 1), 10), torch.zeros(100_000, 0)
    ranked = spoil(GuessBatch(right, none, none, none), 0.8, 264, np.random.default_rng(0))[0]
    within = (ranked == 10).float().mean(0).cumsum(0)
    assert within.tolist() == pytest.approx([0.8, 0.91, 0.94, 0.96], abs=0.004)


@pytest.mark.parametrize("curve", ["", "fast", "1:0", "0:5", "1:nan", "1:20;2:30"])
def test_a_bad_curve_is_named(curve):
    with pytest.raises(ConfigError, match="simulated_pass_ms must be positive COUNT:MS"):
        LLM(MODEL, simulated_pass_ms=curve)


class Idle(Proposer):
    """Any proposer makes a step wait for the one before."""


def test_first_tokens_and_ends_are_not_put_off(clock):
    with LLM(MODEL, Idle(), simulated_pass_ms="20") as llm:
        short, long = (llm.engine.add_request(str(n), [5], greedy(n)) for n in (2, 9))
        for written in ([1, 1], [2, 1]):
            llm.engine.step_overlapped(lambda results: None)
            assert list(map(len, token_ids([short, long]))) == written
        assert short.finished


@pytest.mark.parametrize("drafter", [None, {"model": MODEL, "simulated_pass_ms": "1"}])
def test_closing_gives_the_garbage_collector_its_settings_back(drafter):
    before = gc.get_threshold()
    with LLM(MODEL, simulated_pass_ms="1", speculative_config=drafter):
        assert gc.get_freeze_count()
    assert (gc.get_threshold(), gc.get_freeze_count()) == (before, 0)


def test_an_engine_that_was_dropped_unclosed_leaves_the_gpu_to_the_next(request):
    class InACycle(Proposer):
        def attach(self, engine):
            self.engine = engine

    request.addfinalizer(collector.calm())
    engine = Engine(EngineConfig(str(MODEL), simulated_pass_ms="1"))
    engine.use(InACycle())
    runner = weakref.ref(engine.runner)
    del engine
    memory.forget_closed_engines(torch.device("cuda"))
    assert runner() is None


# Qwen3-32B on an H200, by hand from the model card and the data sheet.
LAYER_WEIGHTS, OUTPUT_WEIGHTS, KV_BYTES = 31.206e9, 151_936 * 5120, 64 * 2 * 8 * 128 * 2
BYTES_PER_S, FLOPS = 0.8 * 4.8e12, 0.6 * 989e12


@pytest.mark.parametrize(("batch", "prompt"), [(1, 8), (32, 100), (4, 2000)])
def test_a_simulated_card_prices_weights_and_contexts(clock, batch, prompt):
    def product_s(weights, rows):
        return max(2 * weights / BYTES_PER_S, 2 * weights * rows / FLOPS)

    fixed_s = 64 * 50e-6 + product_s(OUTPUT_WEIGHTS, batch)
    attention_s = max(prompt * KV_BYTES / BYTES_PER_S, 2 * prompt**2 * 64 * 64 * 128 / FLOPS)
    prefill_s = fixed_s + product_s(LAYER_WEIGHTS, batch * prompt) + batch * attention_s
    decode_s = fixed_s + product_s(LAYER_WEIGHTS, batch) + batch * prompt * KV_BYTES / BYTES_PER_S
    with LLM(LARGE, simulated_gpu="h200", enable_prefix_caching=False) as llm:
        llm.generate([[150_000] * prompt] * batch, greedy(11), use_tqdm=False)
        assert llm.engine.pool.num_blocks * 16 == pytest.approx(265_600, rel=0.02)
    assert clock.now == pytest.approx(prefill_s + 10 * decode_s, rel=0.002)


def test_the_device_does_not_wait_for_the_host_between_plain_steps(clock):
    with LLM(MODEL, simulated_pass_ms="20") as llm:
        llm.engine.add_request("a", [5], greedy(10))
        while llm.engine.has_unfinished_requests():
            llm.engine.step_overlapped(lambda results: None)
            clock.sleep(0.015)
    assert clock.now == pytest.approx(10 * 0.020 + 0.015, abs=1e-3)


def test_a_simulated_card_takes_every_token_of_the_real_vocabulary(clock):
    class Drawn(Proposer):
        def propose(self, requests):
            for request in requests:
                request.proposal = [Draft(150_000, [150_000], [1.0])]

    with LLM(LARGE, Drawn(), simulated_gpu="h100") as llm:

        def tokens(**params):
            return token_ids(llm.generate([[140_000] * 3], greedy(3, **params), use_tqdm=False))[0]

        assert tokens(logit_bias={150_001: 100}) == [150_001] * 3
        assert tokens(prompt_logprobs=1) == tokens(temperature=1) == [PREFERRED_TOKEN] * 3


def test_a_draft_model_follows_its_target_onto_the_card_and_shares_its_memory(clock):
    with LLM(LARGE, {"model": SMALL, "policy": "ordinary"}, simulated_gpu="h200") as llm:
        llm.generate([5], greedy(9), use_tqdm=False)
        engine, drafter = llm.engine, llm.engine.proposer.drafter.engine
        assert engine.stats.speculation.accepted and drafter.runner.busy_s
    free = 0.9 * 141 * 2**30 - 65.52e9 - 1.19e9
    tokens = pytest.approx(free / (KV_BYTES * (64 + 28) / 64), rel=0.01)
    assert engine.pool.num_blocks * 16 == drafter.pool.num_blocks * 16 == tokens


def test_a_model_too_large_for_the_card_needs_more_ranks(clock):
    largest = MODEL.with_name("Qwen3-235B-A22B")
    with pytest.raises(ConfigError, match="no room.*raise --tensor-parallel-size"):
        LLM(largest, simulated_gpu="h200")
    with LLM(largest, simulated_gpu="h200", tensor_parallel_size=8) as llm:
        assert token_ids(llm.generate([5], greedy(2), use_tqdm=False)) == [[PREFERRED_TOKEN] * 2]


@pytest.mark.parametrize("context", [100, 4000])
def test_a_policy_knows_a_passs_cost_before_the_first_request(clock, context):
    with LLM(LARGE, {"model": SMALL}, simulated_gpu="h200") as llm:
        meter, roofline = llm.engine.proposer.meter, llm.engine.runner.roofline
    meter.context_tokens, starts = 32 * context, np.full(32, context)
    for each in (1, 4, 8, 16):
        priced_s = roofline.batch_s(starts, starts + each, 32 * each)
        assert meter.pass_s(32 * each) == pytest.approx(priced_s, rel=0.05)
