"""Curves from a number of tokens to the time of a pass, as flags give them: `1:20,256:25`."""

import bisect
import functools
import math
from collections.abc import Callable, Mapping

from minispec.api.errors import ConfigError

Curve = Callable[[int], float]  # seconds


def parse_points(name: str, text: str | None) -> dict[int, float]:
    """Seconds by count, from milliseconds. `name` is the flag or keyword, for the error."""
    try:
        pairs = [point.rpartition(":") for point in text.split(",")] if text is not None else []
        points = {int(count or 1): float(ms) / 1000 for count, _, ms in pairs}
        if all(count > 0 and 0 < seconds < math.inf for count, seconds in points.items()):
            return points
    except ValueError:
        pass
    raise ConfigError(
        f"{name} must be positive COUNT:MS pairs like 1:160,4:170, not {text!r}", name
    )


def curve(points: Mapping[int, float]) -> Curve:
    """Straight lines between the points: flat before the first, and going on after the last."""
    xs = sorted(points)

    def cost(x: int) -> float:
        if x <= xs[0] or len(xs) == 1:
            return points[xs[0]]
        right = min(bisect.bisect_left(xs, x), len(xs) - 1)
        # Past the end, two close and noisy points would give a wild slope.
        left = right - 1 if x <= xs[-1] else max(0, bisect.bisect_right(xs, xs[-1] / 2) - 1)
        slope = (points[xs[right]] - points[xs[left]]) / (xs[right] - xs[left])
        return points[xs[right]] + (x - xs[right]) * (max(0, slope) if x > xs[-1] else slope)

    return functools.cache(cost)
