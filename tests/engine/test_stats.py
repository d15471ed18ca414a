"""The histograms have vLLM's meanings, on a clock that only passes move."""

import pytest

from minispec import Draft, Proposer, SamplingParams
from minispec.config import EngineConfig
from minispec.engine.core import Engine
from minispec.engine.runner.simulated import PREFERRED_TOKEN


class Oracle(Proposer):
    def propose(self, requests):
        for request in requests:
            request.proposal = [Draft(PREFERRED_TOKEN)] * 3


@pytest.fixture
def engine(target):
    """Each pass takes a second, and reads at most 8 tokens of one request."""
    now = [100.0]
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "enable_prefix_caching": False}
    engine = Engine(EngineConfig(target, simulated_pass_ms="1:0.01", **sizes), lambda: now[0])
    forward = engine.runner.forward
    engine.runner.forward = lambda batch: now.__setitem__(0, now[0] + 1) or forward(batch)
    yield engine
    engine.close()


def totals(engine):
    """The count and the sum of each histogram."""
    found = {}
    for name, histogram in engine.stats.histograms.items():
        samples = {s.name.rpartition("_")[2]: s.value for s in histogram.collect()[0].samples}
        found[name.removeprefix("request_")] = samples["count"], samples["sum"]
    return found


def test_two_choices_in_turn_with_drafts(engine):
    """Each takes three passes for its prompt and first token, then two for four tokens each."""
    engine.use(Oracle())
    engine.add_request("a", [5] * 20, SamplingParams(n=2, max_tokens=9, temperature=0))
    while engine.has_unfinished_requests():
        engine.step()
    assert totals(engine) == {
        "time_to_first_token_seconds": (2, 3 + 8),
        "inter_token_latency_seconds": (4, 4),
        "time_per_output_token_seconds": (2, 2 * 2 / 8),
        "e2e_request_latency_seconds": (2, 5 + 10),
        "queue_time_seconds": (2, 0 + 5),
        "prefill_time_seconds": (2, 3 + 3),
        "decode_time_seconds": (2, 2 + 2),
        "inference_time_seconds": (2, 5 + 5),
        "prompt_tokens": (2, 40),
        "generation_tokens": (2, 18),
        "max_num_generation_tokens": (1, 9),
    }
    assert engine.stats.prompt_tokens == 40


def test_one_token_takes_no_time_to_decode_and_an_abort_is_in_no_histogram(engine):
    engine.add_request("short", [5], SamplingParams(max_tokens=1))
    engine.add_request("left", [5], SamplingParams(n=3))
    engine.step()
    engine.abort("left")
    found = totals(engine)
    assert found["time_per_output_token_seconds"] == found["decode_time_seconds"] == (1, 0)
    assert found["e2e_request_latency_seconds"] == (1, 1)
    assert engine.stats.finished == {"length": 1, "abort": 3} and not engine.stats._lengths
