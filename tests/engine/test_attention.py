"""Paged attention against the textbook formula, however the blocks lie."""

import pytest
import torch

from minispec.engine.batch import Batch
from minispec.engine.device import attention
from minispec.engine.device.attention import CacheShape, InPlaceAttention
from minispec.engine.model.linear import Kernels

SHAPE = CacheShape(num_layers=2, num_heads=6, num_kv_heads=2, head_dim=8)
TABLES = [[0, 1, 2, 3, 4], [9, 10, 11, 6, 7], [19, 17, 15, 13, 12]]


def textbook(q, kv):
    k, v = (half.repeat_interleave(3, 1) for half in kv.chunk(2, 1))
    scores = torch.einsum("ihd,jhd->hij", q, k) / 8**0.5
    scores += torch.full(scores.shape[1:], -torch.inf).triu(1)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1), v).flatten(1)


def check(backend, block_size, schedule=((9, 3, 11), (1, 1, 1), (4, 1, 5), (1, 13, 1))):
    """Three sequences advance together, each by the given numbers of tokens."""
    generator = torch.Generator().manual_seed(0)
    q, kv = (torch.randn(3, 5 * block_size, heads, 8, generator=generator) for heads in (6, 4))
    expected, done = [textbook(*pair) for pair in zip(q, kv, strict=True)], [0, 0, 0]
    for counts in schedule:
        batch, parts = Batch(), []
        for index, count in enumerate(counts):
            batch.add([0] * count, done[index], TABLES[index], 0)
            parts.append((index, slice(done[index], done[index] + count)))
            done[index] += count
        inputs = [torch.cat([tensor[part] for part in parts]) for tensor in (q, kv)]
        wanted = torch.cat([expected[index][rows] for index, rows in parts])
        torch.testing.assert_close(backend.prepare(batch)(1, *inputs), wanted)


@pytest.mark.parametrize("threshold", [0, 10**9], ids=["merged", "copied"])
def test_in_place_attention(threshold, monkeypatch):
    monkeypatch.setattr(attention, "MERGE_ABOVE_ELEMENTS", threshold)
    check(InPlaceAttention(SHAPE, 20, 4, Kernels(torch.device("cpu"), torch.float32)), 4)
