"""The graphs of the draws, replayed on the CPU."""

import pytest
import torch

from minispec.api.params import SamplingParams
from minispec.engine.request import Request
from minispec.engine.runner.tails import Tails
from minispec.engine.sampling import picks, rows
from minispec.engine.sampling.sampler import Sampler
from minispec.engine.work import Work

VOCAB = 3000


def make_tails(replays):
    """Like a graph, a replay takes no arguments: it sees only the buffers of its recording."""
    return Tails(VOCAB, torch.device("cpu"), lambda: lambda run: lambda: replays.append(run()))


def work_of(settings, count):
    samplers = [
        Sampler(SamplingParams(**settings[key % len(settings)]), 1, key=key) for key in range(count)
    ]
    return [Work(Request([0], 9, each, None), 0, 1, [0], 1) for each in samplers]


@pytest.mark.parametrize(
    ("settings", "replayed"),
    [
        ([{"temperature": 0.6, "top_k": 20, "top_p": 0.95}], True),
        ([{"top_k": 50, "min_p": 0.1}, {"temperature": 0}, {"top_k": 2}], True),
        ([{"temperature": 0.6, "top_p": 0.9}], True),
        ([{"top_k": 100}], False),
    ],
)
def test_a_replay_picks_what_the_eager_draw_picks(settings, replayed):
    tails, generator = make_tails(replays := []), torch.Generator().manual_seed(0)
    for tail in picks.USUAL:
        tails.record(tail, rows.EXAMPLE)
    results = []
    for count in (7, 1, 5, 128, 300):  # the third reuses the first's graph, and the last has none
        work, logits = work_of(settings, count), 4 * torch.randn(count, VOCAB, generator=generator)
        with torch.inference_mode():
            results.append([picks.Picker(work, run).pick(logits) for run in (tails, rows.eagerly)])
    assert all(torch.equal(*pair) for pair in results)
    assert len(replays) == 4 * replayed
