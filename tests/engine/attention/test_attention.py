"""Each attention back end against the textbook. The Triton kernels run in Triton's interpreter."""

import functools
import itertools
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minispec.engine.attention import layout, sdpa
from minispec.engine.attention.flash import FlashAttention
from minispec.engine.attention.paged import TritonAttention
from minispec.engine.attention.sdpa import SdpaAttention
from minispec.engine.batch import Batch, Move, View
from minispec.engine.model.attention import CacheShape
from minispec.engine.model.linear import Kernels
from tests.support.attention import (
    LAYER,
    add_windows,
    by_slot,
    make_batch,
    random_batch,
    random_span,
    worst_error,
)

CPU = torch.device("cpu")
EXACT, HALF = Kernels(CPU, torch.float32), Kernels(CPU, torch.float16)
SHAPE = CacheShape(num_layers=2, num_heads=6, num_kv_heads=2, head_dim=8)


@pytest.mark.parametrize("runs", [10**9, 0], ids=["in place", "copied"])
@pytest.mark.parametrize("seed", range(3))
def test_sdpa(seed, runs, monkeypatch):
    monkeypatch.setattr(sdpa, "FEW_RUNS", runs)
    assert worst_error(SdpaAttention, SHAPE, EXACT, 4, *random_batch(seed, 4, 300, 40)) < 1e-5


def test_sdpa_as_it_reads_on_a_gpu(monkeypatch):
    monkeypatch.setattr(SdpaAttention, "_cpu_reader", SdpaAttention._gpu_reader)
    assert worst_error(SdpaAttention, SHAPE, EXACT, 4, *random_batch(0, 4, 300, 40)) < 1e-5


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size", "kernels"),
    [
        (6, 2, 8, 4, EXACT),
        (2, 2, 24, 5, EXACT),
        (5, 1, 128, 16, HALF),
        (4, 2, 64, 256, HALF),
        (16, 1, 16, 1, HALF),
    ],
)
def test_triton_on_mixed_batches(heads, kv_heads, dim, block_size, kernels):
    shape, batch = CacheShape(2, heads, kv_heads, dim), random_batch(heads, block_size, 300, 16)
    error = worst_error(TritonAttention, shape, kernels, block_size, *batch, normed=heads != 5)
    assert error < (1e-5 if kernels is EXACT else 3e-3)


@pytest.mark.parametrize(
    ("backend", "sliding"),
    [("in place", LAYER), ("in place", 0), ("copied", LAYER), ("triton", LAYER), ("triton", 0)],
)
def test_windows_apply_in_the_sliding_layers_alone(backend, sliding, monkeypatch):
    if backend == "copied":
        monkeypatch.setattr(SdpaAttention, "_cpu_reader", SdpaAttention._gpu_reader)
    make = TritonAttention if backend == "triton" else SdpaAttention
    batch, pool = random_batch(1, 4, 400, 12)
    add_windows(batch, random.Random(0))
    shape = CacheShape(2, 2, 1, 8, sliding=(sliding,))
    assert worst_error(make, shape, EXACT, 4, batch, pool) < 1e-5


def test_triton_on_a_tree_of_256_nodes():
    rng = random.Random(0)
    batch = make_batch([random_span(rng, "tree", 200, 256)], 16, rng)
    assert worst_error(TritonAttention, CacheShape(2, 1, 1, 16), HALF, 16, *batch) < 3e-3


def test_triton_splits_one_long_context_as_far_as_it_can():
    batch, pool = make_batch([(4200, 2, None), (3, 1, None)], 16, random.Random(0))
    shape = CacheShape(2, 2, 1, 16)
    pieces = TritonAttention(shape, pool, 16, HALF).planner.lay_out(batch).pieces
    assert len(pieces) == layout.MAX_SPLITS + 1
    assert worst_error(TritonAttention, shape, HALF, 16, batch, pool) < 3e-3


@given(
    st.lists(st.tuples(st.integers(0, 40_000), st.integers(1, 40)), min_size=1, max_size=60),
    st.sampled_from([1, 8, 12]),
    st.sampled_from([1, 7, 66]),
)
def test_pieces_fit_the_grid_and_the_room_for_partial_results(spans, tile_tokens, busy_pieces):
    planner, batch = layout.Planner(4096, tile_tokens, busy_pieces), Batch()
    for start, size in spans:
        batch.add([0] * size, start, range(10), 0)
    pieces = planner.lay_out(batch).pieces
    assert len(pieces) <= planner.max_pieces(len(batch.tokens), len(spans))
    assert (np.flatnonzero(pieces[:, layout.PARTS] > 1) < planner.max_split_pieces).all()
    assert pieces[pieces[:, layout.PART] == 0, layout.COUNT].sum() == len(batch.tokens)


@pytest.mark.parametrize("make", [SdpaAttention, TritonAttention])
def test_moves_read_all_before_they_write(make):
    backend = make(SHAPE, 3, 4, EXACT)
    backend.cache.normal_()
    before = by_slot(backend).clone()
    backend.move([Move(9, 1), Move(1, 2), Move(2, 9)])
    assert torch.equal(by_slot(backend), before[[0, 9, 1, 3, 4, 5, 6, 7, 8, 2, 10, 11]])


def documented_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal, block_table
):
    """`flash_attn_varlen_func` with a block table, written from its documentation."""
    assert k.shape == v.shape and k.shape[1] % 256 == 0 and causal
    assert all(t.dtype == torch.int32 for t in (cu_seqlens_q, cu_seqlens_k, block_table))
    assert cu_seqlens_q.is_contiguous() and cu_seqlens_k.is_contiguous()
    assert all(t.stride(-1) == 1 for t in (q, k, v, block_table))
    assert len(block_table) == len(cu_seqlens_q) - 1 and cu_seqlens_q[-1] == len(q)
    outputs = []
    bounds = zip(
        itertools.pairwise(cu_seqlens_q.tolist()), cu_seqlens_k.diff().tolist(), strict=True
    )
    for ((first, last), length), blocks in zip(bounds, block_table, strict=True):
        assert last - first <= max_seqlen_q and length <= max_seqlen_k
        group = q.shape[1] // k.shape[2]
        keys, values = (
            t[blocks].flatten(0, 1)[:length].repeat_interleave(group, 1) for t in (k, v)
        )
        scores = torch.einsum("ihd,jhd->hij", q[first:last], keys) / math.sqrt(q.shape[-1])
        bottom_right = torch.ones(last - first, length).tril(length - (last - first))
        weights = scores.masked_fill(bottom_right == 0, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hij,jhd->ihd", weights, values))
    return torch.cat(outputs)


@pytest.mark.parametrize(("other", "calls"), [("chain", 1), ("tree", 0)])
def test_flash_attn_reads_prompts_unless_a_tree_comes_with_them(other, calls):
    rng, seen = random.Random(0), []
    batch = make_batch([(200, 260, None), random_span(rng, other, 600, 5)], 256, rng)

    def varlen(*args, **keywords):
        seen.append(args)
        return documented_varlen(*args, **keywords)

    make = functools.partial(FlashAttention, varlen=varlen)
    assert worst_error(make, CacheShape(2, 2, 1, 16), HALF, 256, *batch) < 3e-3
    assert len(seen) == calls


TREE = [View(9, 10), View(10, 10, 0b1), View(10, 10, 0b10), View(11, 10, 0b101)]
# The span's start, size and views; its damaged token; the tokens that see that.
DAMAGED = {
    "chain": ((9, 4, None), 2, [2, 3]),
    "tree": ((9, 4, TREE), 1, [1, 3]),
    "prompt": ((0, 130, None), 127, [127, 128, 129]),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of NumPy, in Triton's interpreter
@pytest.mark.parametrize(
    ("heads", "number"),
    [(slice(None), math.nan), (2, math.nan), (2, math.inf), (3, math.nan), (3, -math.inf)],
    ids=["all nan", "key nan", "key inf", "value nan", "value inf"],
)
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *itertools.product(["sdpa", "sdpa as on a gpu"], DAMAGED),
        *[("triton", "chain"), ("triton", "tree"), ("flash", "prompt")],
    ],
)
def test_kv_that_is_not_finite_spoils_only_those_who_see_it(name, heads, number, kind, monkeypatch):
    if name == "sdpa as on a gpu":
        monkeypatch.setattr(SdpaAttention, "_cpu_reader", SdpaAttention._gpu_reader)
    flash = functools.partial(FlashAttention, varlen=documented_varlen)
    make = {"triton": TritonAttention, "flash": flash}.get(name, SdpaAttention)
    backend = make(CacheShape(2, 2, 1, 16), 1, 256, EXACT)
    (start, size, views), damaged, seeing = DAMAGED[kind]
    by_slot(backend).normal_()[start:] = math.nan  # as a freed block may hold

    def attend(qkv, start, views=None):
        batch = Batch()
        batch.add([0] * len(qkv), start, [0], 0, views)
        rotation = torch.ones(len(qkv), 1, 8, dtype=torch.complex64)
        return backend.prepare(batch).attend(LAYER, qkv.clone(), None, rotation)

    qkv = torch.randn(size, 4, 16, generator=torch.manual_seed(0))
    expected, sound = attend(qkv, start, views), [i for i in range(size) if i not in seeing]
    qkv[damaged, heads] = number
    found = attend(qkv, start, views)
    torch.testing.assert_close(found[sound], expected[sound])
    assert found[seeing].isnan().any(1).all()
    # In later passes: a token that follows it, one that skips it, and one that takes its slot.
    slot = start + damaged
    assert not attend(qkv[:1], slot + 1).isfinite().all()
    assert attend(qkv[:1], slot + 1, [View(slot, slot, 0b10)]).isfinite().all()
    assert attend(qkv[:1], slot).isfinite().all()
