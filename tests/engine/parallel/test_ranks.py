"""How ranks meet, what rank 0 sends them, and how it treats NCCL, for which a mock stands in."""

import itertools
import os
import threading
import weakref
from array import array
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from minispec.api.errors import MinispecError, UnavailableError
from minispec.config import EngineConfig
from minispec.engine.batch import Batch, Move, View
from minispec.engine.model.files import ModelFiles
from minispec.engine.parallel import ranks as ranks_module
from minispec.engine.parallel.ranks import NO_TIMEOUT, Ranks, decode, encode
from minispec.engine.runner.runner import Runner
from tests.support.servers import PATIENCE_S

CPU = torch.device("cpu")


def test_a_batch_arrives_whole():
    batch = Batch(moves=[Move(70, 3), Move(3, 4)])
    batch.add([5, 6], 7, array("i", [2, 0, 2**20]), 1)
    batch.add(
        [8, 9], 300, array("i", range(76)), 2, [View(47, 47, 2**253), View(48, 46, 2**255 + 1)]
    )
    assert decode(encode(batch)) == batch
    assert decode(encode(Batch())) == Batch()


def launched(rank, port):
    """As under torchrun, whose agent holds the store."""
    return Ranks(dist.TCPStore("127.0.0.1", port), rank, 2, (0, 1), loopback=True)


def agents_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


@pytest.fixture
def hours_pass(monkeypatch):
    """An hour goes by at each look at the clock. The event is set once a rank has slept thrice."""
    slept, sleeps = threading.Event(), itertools.count(1)
    clock = mock.Mock(monotonic=itertools.count(0, 3600).__next__)
    clock.sleep = lambda _: next(sleeps) >= 3 and slept.set()
    monkeypatch.setattr(ranks_module, "time", clock)
    return slept


@pytest.mark.parametrize("fate", ["arrives", "dies", "gives up"])
@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_waits_for_anothers_download_unless_that_one_ends(late, fate):
    store, waiting = agents_store(), threading.Event()
    pair = [launched(rank, store.port) for rank in range(2)]
    early, smallest = pair[1 - late], pair[1 - late].smallest

    def watched(value, timeout=NO_TIMEOUT):
        if timeout == NO_TIMEOUT:
            waiting.set()
        return smallest(value, timeout)

    early.smallest = watched
    with ThreadPoolExecutor() as pool:
        list(pool.map(Ranks.join, pair))
        connected = pool.submit(early.connect, CPU)
        assert waiting.wait(PATIENCE_S)
        if fate == "arrives":
            assert pair[late].connect(CPU).rank == late and connected.result().rank == 1 - late
            return
        if fate == "gives up":
            pair[late].close()
        del pair[late]  # which closes its sockets
        with pytest.raises(MinispecError, match="rank ended while starting"):
            connected.result()


def test_a_follower_waits_for_rank_0_as_long_as_its_store_lives(hours_pass):
    store = agents_store()
    with ThreadPoolExecutor() as pool:
        connected = pool.submit(launched(1, store.port).connect, CPU)
        assert hours_pass.wait(PATIENCE_S) and not connected.done()
        del store
        with pytest.raises(MinispecError, match="rank ended while starting"):
            connected.result()


def test_rank_0_names_a_rank_that_never_joins(hours_pass):
    store = agents_store()
    with pytest.raises(MinispecError, match="rank 1 has not joined"):
        launched(0, store.port).join()


def test_under_torchrun_rank_0_joins_before_it_downloads(target, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(Ranks, "form", form := mock.Mock())
    monkeypatch.setattr(
        "minispec.engine.runner.runner.SafetensorsWeights", mock.Mock(side_effect=OSError)
    )
    with pytest.raises(OSError):
        Runner(EngineConfig(target, tensor_parallel_size=2), ModelFiles(target))
    form.return_value.close.assert_called_once()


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
