"""For benchmarks: makes a drafter that is always right err at a chosen rate."""

import numpy as np

from minispec.spec.drafter.guess import Guesses

# Of real models' misses, the shares in which the second, third or fourth choice is right. Their
# first 1, 2, 3 and 4 choices hold the right token 0.80, 0.91, 0.94 and 0.96 of the time.
RECOVERED = (0.55, 0.15, 0.10)


def spoil(guesses: Guesses, rate: float, vocab_size: int, rng: np.random.Generator) -> Guesses:
    """A miss puts another token first, and the right one among the alternatives or nowhere."""
    right, shares = guesses.ranked[:, :1], np.array([rate, *((1 - rate) * s for s in RECOVERED)])
    places = np.searchsorted(shares.cumsum(), rng.random(right.shape), "right")
    columns = np.arange(len(shares))
    ranked = np.where(columns == places, right, (right + 1 + columns) % vocab_size)
    first, q_ids = ranked[:, :1], guesses.q_ids
    q_ids = np.where(q_ids == right, first, np.where(q_ids == first, right, q_ids))
    shares = np.broadcast_to(shares, ranked.shape)
    return Guesses(ranked, shares, shares[:, 0], q_ids, guesses.q_probs)
