"""Lays a trace's rounds out in time. A live server's pauses and prompts would dwarf its rounds."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from minispec.bench.traces import TracedRound

LONG_ROUNDS = 4  # a stretch longer than this many usual rounds is shortened
SHORTENED_ROUNDS = 2  # to this many


class Cut(NamedTuple):
    start: float  # as drawn
    width: float
    real_s: float
    idle: bool  # else it is a pass or a wait


class Timeline:
    """Maps the target's clock to the picture's axis, which starts at 0 and is in seconds too."""

    def __init__(self, rounds: Sequence[TracedRound]) -> None:
        self.rounds = list(_on_one_clock(rounds))
        decoding = [each for each in self.rounds if not each.prefill] or self.rounds
        usual_s = statistics.median(each.wait_s + each.verify_s for each in decoding)
        # Three times for each round, so that a wait, a pass and a pause follow one another.
        times = [(each.start_s - each.wait_s, each.start_s, each.end_s) for each in self.rounds]
        self._real = list(itertools.accumulate(itertools.chain(*times), max))
        self._drawn = [0.0]
        self.cuts: list[Cut] = []
        for index, (from_s, to_s) in enumerate(itertools.pairwise(self._real)):
            width = to_s - from_s
            if width > LONG_ROUNDS * usual_s > 0:
                width = SHORTENED_ROUNDS * usual_s
                self.cuts.append(Cut(self._drawn[-1], width, to_s - from_s, idle=index % 3 == 2))
            self._drawn.append(self._drawn[-1] + width)

    @property
    def width(self) -> float:
        return self._drawn[-1]

    def place(self, time_s: float) -> float:
        return float(np.interp(time_s, self._real, self._drawn))

    def span(self, start_s: float, duration_s: float) -> tuple[float, float]:
        """Start and width, as drawn."""
        start = self.place(start_s)
        return start, self.place(start_s + duration_s) - start


def _on_one_clock(rounds: Sequence[TracedRound]) -> Iterator[TracedRound]:
    """A trace is appended to, so a later run's clock may be behind. That run is moved up."""
    shift_s, previous = 0.0, rounds[0]
    for each in rounds:
        if each.start_s < previous.start_s:
            shift_s += previous.end_s - (each.start_s - each.wait_s)
        previous = each
        steps = [(end_s + shift_s, took_s) for end_s, took_s in each.drafter_steps]
        yield msgspec.structs.replace(each, start_s=each.start_s + shift_s, drafter_steps=steps)
