"""The graphs' sizes and static buffers, replayed on the CPU with the kernels interpreted."""

import contextlib
import gc
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from minispec.config import EngineConfig
from minispec.engine.batch import Move
from minispec.engine.model.files import ModelFiles
from minispec.engine.runner.graphs import CudaRecorder, Graphs, graph_sizes
from minispec.engine.runner.runner import Runner
from tests.support.attention import make_batch, random_batch
from tests.support.models import save_model

SIZES = [1, 4, 24]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    options = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    return save_model(tmp_path_factory.mktemp("m"), tokenizer=False, model_type="qwen3", **options)


def make_runner(model, backend, replays=None):
    options = {"dtype": "float32", "device": "cpu", "num_kv_blocks": 128, "max_num_seqs": 5}
    runner = Runner(EngineConfig(model, attention_backend=backend, **options), ModelFiles(model))

    def record(forward):
        """Like a graph, a replay takes no arguments: it sees only the buffers of its recording."""
        return lambda: replays.append(forward) or forward()

    if replays is not None:
        runner.graphs = Graphs(runner.model, runner.attention, runner.limits, record, SIZES)
    return runner


def test_replays_equal_eager_passes_of_another_back_end(model, monkeypatch):
    monkeypatch.setattr("minispec.engine.runner.graphs.LOGIT_ROWS", 4)  # so 24 has no output layer
    replays, rng = [], random.Random(0)
    graphed, eager = make_runner(model, "triton", replays), make_runner(model, "sdpa")
    graphed.attention.cache.normal_(generator=torch.Generator().manual_seed(0))

    def as_sdpa_keeps_it():
        return graphed.attention.cache.transpose(2, 3).flatten(1, 2)

    eager.attention.cache.copy_(as_sdpa_keeps_it())
    batches = [
        random_batch(0, 16, 250, 4, ["chain", "tree", "branches", "block", "decode"]),
        make_batch([(300, 1, None)], 16, rng),
        random_batch(1, 16, 100, 5, ["chain", "tree"]),  # the first one's graph, less full
        random_batch(2, 16, 100, 2, ["decode", "tree"]),
        make_batch([(0, 25, None)], 16, rng),  # too many tokens for a graph
        make_batch([(3, 1, None)] * 6, 16, rng),  # too many spans
    ]
    for batch, _ in batches:
        first = batch.spans[0].blocks[0] * 16
        batch.moves = [Move(2000, first), Move(first, 2000)]
        del batch.logit_rows[1:2]
        expected = eager.forward(batch)
        batch.num_fed, batch.fed = 1, torch.tensor(batch.tokens[:1])
        batch.tokens[0] = 0
        torch.testing.assert_close(graphed.forward(batch), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(as_sdpa_keeps_it(), eager.attention.cache)
    assert len(replays) == 4 and len(set(replays)) == 3


def test_padded_is_what_is_computed(model):
    runner = make_runner(model, "triton", [])
    assert runner.padded(np.array([[1, 2, 4], [5, 24, 25]])).tolist() == [[1, 4, 4], [24, 24, 25]]
    assert runner.padded(3) == 4 and make_runner(model, "triton").padded(3) == 3


@pytest.mark.parametrize("largest", [1, 100, 1024, 4096])
def test_padding_is_at_most_a_quarter_from_16_tokens_up(largest):
    sizes = graph_sizes(largest)
    assert sizes[-1] == largest and len(sizes) < 64
    for count in range(16, largest + 1):
        assert min(size for size in sizes if size >= count) <= 1.25 * count


GPU = torch.device("cuda", 1)


@pytest.fixture
def stream(monkeypatch):
    """The only stream of a mocked `torch.cuda`, whose cuBLAS workspace lives as in PyTorch 2.13."""
    stream = SimpleNamespace(device="cpu", wait_stream=lambda _: None, graph=None, workspace=None)

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            self.pool, stream.graph = pool or object(), self

        def capture_end(self):
            stream.graph = None

        def replay(self):
            return self.workspace

        def __del__(self):
            stream.workspace = None

    cuda = mock.Mock(CUDAGraph=Graph, graph_pool_handle=object, stream=contextlib.nullcontext)
    cuda.Stream.return_value = stream
    monkeypatch.setattr(torch, "cuda", cuda)
    return stream


def test_graphs_keep_their_cublas_workspace_in_their_own_pool(stream):
    """Anywhere else, deleting another recorder's graph would free it under them."""

    def multiply():
        stream.workspace = stream.workspace or (stream.graph.pool if stream.graph else "no pool")
        if stream.graph:
            stream.graph.workspace = stream.workspace

    first, second = CudaRecorder(GPU), CudaRecorder(GPU)
    replays = [record(multiply) for record in (first, second, first)]
    assert [replay() for replay in replays] == [replay.__self__.pool for replay in replays]
    assert replays[0]() is replays[2]() is not replays[1]()


def test_a_recording_is_on_its_engines_gpu_whichever_is_current(stream):
    CudaRecorder(GPU)(lambda: None)
    torch.cuda.Stream.assert_called_once_with(GPU)
    torch.cuda.current_stream.assert_called_once_with(stream.device)


def test_a_recording_that_fails_is_ended_and_the_collector_runs_again(stream):
    def forward():
        if stream.graph:
            assert not gc.isenabled()
            raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        CudaRecorder(GPU)(forward)
    assert stream.graph is None and gc.isenabled()
