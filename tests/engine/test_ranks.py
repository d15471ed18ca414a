"""What rank 0 sends to the other ranks, and how it treats NCCL, for which a mock stands in."""

import os
import weakref
from array import array
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from minispec.config import EngineConfig
from minispec.engine.batch import Batch, Move, View
from minispec.engine.device.ranks import Ranks, decode, encode
from minispec.engine.model.files import ModelFiles
from minispec.engine.runner import Runner
from minispec.errors import UnavailableError


def test_a_batch_arrives_whole():
    batch = Batch(moves=[Move(70, 3), Move(3, 4)])
    batch.add([5, 6], 7, array("i", [2, 0, 2**20]), 1)
    batch.add(
        [8, 9], 300, array("i", range(76)), 2, [View(47, 47, 2**253), View(48, 46, 2**255 + 1)]
    )
    assert decode(encode(batch)) == batch
    assert decode(encode(Batch())) == Batch()


@pytest.fixture
def on_nccl(target, tmp_path, monkeypatch):
    """A runner, and its NCCL group."""
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as under torchrun
    monkeypatch.setattr(dist, "ProcessGroupNCCL", mock.Mock(), raising=False)
    runner = Runner(EngineConfig(target, device="cpu", num_kv_blocks=1), ModelFiles(target))
    runner.ranks = Ranks.beside(tmp_path / "store", 0, 1)
    group = runner.ranks.connect(torch.device("cuda")).group
    group.get_error.return_value = ErrorType.SUCCESS
    return runner, group


def test_results_of_an_aborted_pass_are_never_used(on_nccl):
    runner, group = on_nccl
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "2"
    assert runner.download([torch.ones(1)]).wait() == [1]
    under_way = runner.download([torch.ones(1)])
    group.get_error.return_value = ErrorType.TIMEOUT
    for call in (under_way.wait, runner.check_ranks):
        with pytest.raises(UnavailableError, match="rank has failed"):
            call()


def test_graphs_are_deleted_before_their_group(on_nccl):
    (runner, group), events = on_nccl, []
    runner.graphs = lambda: None
    weakref.finalize(runner.graphs, events.append, "graphs")
    group.abort.side_effect = lambda: events.append("group")
    runner.close()
    assert events == ["graphs", "group"]
