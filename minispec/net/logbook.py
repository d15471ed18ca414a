"""A log that peers and clients cannot flood."""

import logging
from collections import deque
from collections.abc import Callable

PERIOD_S = 60.0
LINES = 100  # in a period
LINE_CHARS = 300


class Logbook:
    def __init__(self, log: logging.Logger, clock: Callable[[], float]) -> None:
        self._log = log
        self._clock = clock
        self._started_s = clock()
        self._lines = 0  # in this period, with those left out
        self._warnings: deque[str] = deque(maxlen=16)  # logged lately

    def info(self, text: str) -> None:
        self.write(logging.INFO, text)

    def warn_once(self, text: str) -> None:
        if text not in self._warnings and self.write(logging.WARNING, text):
            self._warnings.append(text)

    def write(self, level: int, text: str) -> bool:
        """Returns whether the line was let through."""
        if self._clock() - self._started_s >= PERIOD_S:
            self._started_s, self._lines = self._clock(), 0
        self._lines += 1
        if self._lines <= LINES:
            self._log.log(level, "%s", text[:LINE_CHARS])
        elif self._lines == LINES + 1:
            self._log.warning("peers cause too many log lines; leaving them out for up to a minute")
        return self._lines <= LINES
