"""Top-k over a vocabulary. A GPU's `topk` reads each row several times; this reads it once."""

import torch

CHUNK = 128
MAX_SHARE = 1 / 8  # of a row that is searched again; the copies of more would use up the gain


def largest(scores: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """As `scores.topk(k)` for [rows, vocabulary]: a NaN is largest, and ties have no set order."""
    if scores.is_cpu or k * CHUNK > MAX_SHARE * scores.shape[1]:
        return scores.topk(k)
    return by_chunks(scores, k)


def by_chunks(scores: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The k largest lie in the k chunks with the largest maxima, or past the last whole chunk."""
    (rows, size), device = scores.shape, scores.device
    whole = size - size % CHUNK
    maxima = scores[:, :whole].unflatten(1, (-1, CHUNK)).amax(2)
    chunks = maxima.topk(k, sorted=False).indices
    ids = torch.arange(CHUNK, device=device).add(chunks[..., None], alpha=CHUNK).flatten(1)
    if whole < size:
        ids = torch.cat([ids, torch.arange(whole, size, device=device).expand(rows, -1)], 1)
    values, order = scores.gather(1, ids).topk(k)
    return values, ids.gather(1, order)
