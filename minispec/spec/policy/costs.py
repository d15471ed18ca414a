"""Learns what a pass costs by its number of tokens, from the passes that happen anyway."""

import math
from typing import Any

import numpy as np

# The curve has steps, so it is free to bend at every small count.
KNOTS = np.append(np.arange(1, 16), 2 ** np.arange(4, 14.5, 0.5))
NOISE = 0.05  # of one timing, as a share of it
DRIFT = 0.02  # of all costs together, from one pass to the next
SLOPE = 0.05  # of log cost by log tokens. A hopeful start: a count that looks cheap gets tried


class CostCurve:
    """A Kalman filter over log cost: a level, and a rise from each knot to the next.

    The level follows the machine's load and the length of the contexts, which move all costs
    alike. An average for each count would mistake that movement for the shape of the curve.
    """

    def __init__(self) -> None:
        self._starts, self._widths = np.log(KNOTS[:-1]), np.diff(np.log(KNOTS))
        self._mean = np.append(0, SLOPE * self._widths)
        # Nearby slopes are alike, so a count that never ran continues the slope before it.
        likeness = np.exp(-np.abs(self._starts[:, None] - self._starts) / 2)
        likeness += np.diag(2.0 * (KNOTS[:-1] < 16))
        doubt = np.minimum(0.05 + KNOTS[:-1] / 32, 0.4) * self._widths
        self._prior = np.pad(likeness * np.outer(doubt, doubt), (1, 0))
        self._covariance = self._prior.copy()
        self._covariance[0, 0] = 100
        self._costs = np.zeros(len(KNOTS))
        self._largest = 0

    def add(self, tokens: int, seconds: float) -> None:
        self._covariance += self._prior / 2000  # the shape may change too, slowly
        self._covariance[0, 0] += DRIFT**2
        weights = np.append(1, np.clip((math.log(tokens) - self._starts) / self._widths, 0, 1))
        spread = self._covariance @ weights
        variance = weights @ spread + NOISE**2
        error = math.log(max(seconds, 1e-9)) - weights @ self._mean
        variance = max(variance, abs(error) * math.sqrt(variance) / 2)  # a hiccup counts for less
        self._mean += spread * error / variance
        self._covariance -= np.outer(spread, spread) / variance
        levels = np.cumsum(self._mean)
        rising = np.maximum.accumulate(levels) + np.minimum.accumulate(levels[::-1])[::-1]
        # Hope goes only so far: past twice the largest pass so far, tokens cost in proportion.
        self._largest = max(self._largest, tokens)
        self._costs = np.exp(rising / 2) * np.maximum(1, KNOTS / (2 * self._largest + 8))

    def doubt_level(self) -> None:
        """Keep the shape, and let the next passes say how high it lies."""
        self._covariance[0, 0] += (4 * NOISE) ** 2

    def __call__(self, tokens: int | np.ndarray) -> Any:
        """Seconds for a pass of each count, or 0 before the first. More never cost less."""
        return np.interp(tokens, KNOTS, self._costs)
