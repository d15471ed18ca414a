"""For benchmarks: makes a drafter that is always right err at a chosen rate."""

import numpy as np
import torch

from minispec.engine.device.transfer import upload
from minispec.spec.drafter.guess import GuessBatch

# Of real models' misses, the shares in which the second, third or fourth choice is right. Their
# first 1, 2, 3 and 4 choices hold the right token 0.80, 0.91, 0.94 and 0.96 of the time.
RECOVERED = (0.55, 0.15, 0.10)


def spoil(
    guesses: GuessBatch, rate: float, vocab_size: int, rng: np.random.Generator
) -> GuessBatch:
    """A miss puts another token first, and the right one among the alternatives or nowhere."""
    right, shares = guesses.ranked[:, :1], np.array([rate, *((1 - rate) * s for s in RECOVERED)])
    places = np.searchsorted(shares.cumsum(), rng.random(right.shape), "right")
    columns = np.arange(len(shares))
    arrays = [
        np.where(columns == places, 0, 1 + columns),
        np.tile(shares.astype(np.float32), right.shape),
    ]
    errors, row_shares = upload(arrays, right.device)
    ranked = (right + errors) % vocab_size
    first, q_ids = ranked[:, :1], guesses.q_ids
    if q_ids.numel():
        q_ids = torch.where(q_ids == right, first, torch.where(q_ids == first, right, q_ids))
    return GuessBatch(ranked, row_shares, q_ids, guesses.q_probs)
