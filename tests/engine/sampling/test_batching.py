"""A step's tensor operations, transfers and waits do not grow with the batch."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minispec import Draft, Proposer, SamplingParams
from minispec.config import DrafterConfig, EngineConfig
from minispec.engine.core import Engine
from minispec.engine.device import hardware, transfer
from minispec.net.messages import Hello, Update, Updates
from minispec.spec.drafter.drafter import Drafter
from minispec.spec.target.session import describe

CONFIGS = Path(__file__).parents[3] / "tools" / "configs"
READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal"}  # each waits for the device


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.overloadpacket.__name__] += 1
        return operator(*args, **(kwargs or {}))


class ChainsAndTrees(Proposer):
    def propose(self, requests):
        for index, request in enumerate(requests):
            chain = [Draft(10, [10, 20 + index], [0.5, 0.5]), Draft(11)]
            tree = [Draft(12), Draft(10, parent=-1), Draft(13), Draft(10, parent=1)]
            request.proposal = tree if index % 3 else chain


def params_of(index):
    """No two requests have the same settings, and every eight of them use all that there are."""
    x = index / 1000
    kind = [
        {"temperature": 0},
        {"temperature": 0.5 + x, "top_k": 5 + index, "top_p": 0.9 - x},
        {"temperature": 0.6 + x, "top_p": 0.8 + x, "seed": index},
        {"temperature": 0.7 + x, "logprobs": index % 5},
        {"temperature": 0.8 + x, "min_p": 0.01 + x, "seed": index},
        {"temperature": 0, "logprobs": 1 + index % 7},
        {"temperature": 0.9 + x, "top_k": 3 + index},
        {"temperature": 1.0 + x, "seed": index},
    ][index % 8]
    return SamplingParams(
        **kind,
        max_tokens=50,
        min_tokens=20 + index % 9,
        logit_bias={30 + token: x for token in range(1 + index)},
        repetition_penalty=1.01 + x,
        frequency_penalty=x,
        presence_penalty=-x,
    )


@pytest.fixture(params=["simulated", "meta"])
def make(request, monkeypatch):
    """A device with no pass to count, and a real model's shape on one with no values to read."""
    options = {"model": str(CONFIGS / "simulated"), "simulated_pass_ms": "0.01"}
    waits, wait = [], transfer.Download.wait

    def counted(download):
        waits.append(download)
        if request.param == "meta":
            return [np.full(shape, 10, np.float32) for shape in download._shapes]
        return wait(download)

    monkeypatch.setattr(transfer.Download, "wait", counted)
    if request.param == "meta":
        options = {"model": str(CONFIGS / "Qwen3-0.6B"), "load_format": "dummy"}
        options |= {"num_kv_blocks": 1024, "max_model_len": 256}
        monkeypatch.setattr(hardware, "choose_device", lambda *_: torch.device("meta"))

    def make_engine(batch):
        engine = Engine(EngineConfig(**options))
        request.addfinalizer(engine.close)
        for index in range(batch):
            engine.add_request(str(index), [3 + index, *range(5, 9 + index % 5)], params_of(index))
        return engine

    def count(step):
        waits.clear()
        with Operations() as operations:
            step()
        assert len(waits) == 1 and not READS & operations.counts.keys()
        return operations.counts

    return make_engine, count


def test_a_step_of_the_target(make):
    make_engine, count = make

    def operations(batch):
        engine = make_engine(batch)
        plain = [count(engine.step) for _ in range(2)]
        engine.use(ChainsAndTrees())
        return *plain, count(engine.step), count(engine.step)

    small = operations(16)
    assert small == operations(128) and small[1]["topk"] and small[2].total() > small[1].total()


def test_a_step_of_the_drafter(make):
    make_engine, count = make

    def operations(batch):
        engine = make_engine(batch)
        drafter = Drafter(engine, DrafterConfig(), shared=False)
        updates = [
            Update(index, 1, 0, request.tokens, 3, describe(request))
            for index, request in enumerate(engine.scheduler.waiting)
        ]
        drafter.apply("", Updates(updates), Hello("", engine.vocab_size - 1, 1024, fans=True))
        counts = [count(drafter.step) for _ in range(3)]
        assert drafter.counts["guesses"] == 3 * batch
        return counts

    small = operations(16)
    assert small == operations(128) and small[0]["topk"]
