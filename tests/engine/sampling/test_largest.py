"""Top-k by chunks, against a sort."""

from unittest import mock

import pytest
import torch

from minispec.engine.sampling import largest


@pytest.mark.parametrize("size", [128 * 80, 128 * 80 + 1, 50_257])
@pytest.mark.parametrize("k", [1, 16, 80])
def test_chunks_give_the_largest_values_at_distinct_ids(size, k):
    scores = torch.randn(9, size + 5, generator=torch.Generator().manual_seed(0))[:, 5:]
    scores[1] = scores[1].round()  # ties
    scores[2] = 0
    scores[3] = scores[4, :-3] = -torch.inf
    scores[5] = scores[6, [7, 900, -1]] = torch.nan
    scores[7, 256:384] += 100  # all in one chunk
    scores[8, -k:] += 100
    values, ids = largest.by_chunks(scores, k)
    for expected in (scores.sort(descending=True).values[:, :k], scores.gather(1, ids)):
        torch.testing.assert_close(values, expected, atol=0, rtol=0, equal_nan=True)
    assert all(len(set(row)) == k for row in ids.tolist())


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize(
    ("device", "size", "k", "chunked"),
    [
        ("meta", 151_936, 64, True),
        ("meta", 50_257, 1, True),
        ("meta", 151_936, 1024, False),
        ("meta", 100, 1, False),
        ("cpu", 151_936, 64, False),
    ],
)
def test_chunks_serve_only_a_small_k_on_a_gpu_and_never_wait(rows, device, size, k, chunked):
    """A meta tensor has no values, so a wait for one would raise."""
    with mock.patch.object(largest, "by_chunks", wraps=largest.by_chunks) as by_chunks:
        values, ids = largest.largest(torch.zeros(rows, size, device=device), k)
    assert values.shape == ids.shape == (rows, k)
    assert by_chunks.called == chunked
