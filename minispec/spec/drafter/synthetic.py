"""For benchmarks: makes a drafter that is always right err at a chosen rate."""

import itertools

import numpy as np

from minispec.drafts import Draft

# Of real models' misses, the shares in which the second, third or fourth choice is right. Their
# first 1, 2, 3 and 4 choices hold the right token 0.80, 0.91, 0.94 and 0.96 of the time.
RECOVERED = (0.55, 0.15, 0.10)
_BOUNDS = tuple(itertools.accumulate(RECOVERED))


def spoil(
    drafts: list[Draft], rate: float, vocab_size: int, rng: np.random.Generator, branching: bool
) -> list[Draft]:
    """A miss puts another token first, and the right one among the alternatives or nowhere."""
    misses = rng.random(len(drafts)) >= rate
    ranks = np.where(misses, 1 + np.searchsorted(_BOUNDS, rng.random(len(drafts))), 0)
    spoiled = []
    for draft, rank in zip(drafts, ranks.tolist(), strict=True):
        right, q_ids, q_probs = draft[:3]
        token, alternatives = (right + 1) % vocab_size if rank else right, []
        if rank and q_ids:
            q_ids = [{right: token, token: right}.get(each, each) for each in q_ids]
        if branching:
            alternatives = [
                (right if place == rank else (right + 1 + place) % vocab_size, share)
                for place, share in enumerate(RECOVERED, 1)
            ]
        spoiled.append(Draft(token, q_ids, q_probs, rate, alternatives))
    return spoiled
