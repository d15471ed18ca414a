"""The circuit breaker that stops a target from waiting for a failing drafter."""

import math
from dataclasses import dataclass
from typing import Literal

MAX_BACKOFF = 8


@dataclass
class Breaker:
    """Closed: use the drafter. Open: leave it alone. Probing: one timeout opens it again."""

    failures: int
    cooldown_s: float
    _misses: int = 0  # in a row
    _backoff: int = 1
    _open_until_s: float = -math.inf

    def state(self, now_s: float) -> Literal["closed", "open", "probing"]:
        if self._misses < self.failures:
            return "closed"
        return "open" if now_s < self._open_until_s else "probing"

    def hit(self) -> None:
        """Drafts came in time."""
        self._misses, self._backoff = 0, 1

    def close_if_probing(self, now_s: float) -> None:
        """Drafts came that nobody waited for. A policy that never waits has no other hits."""
        if self.state(now_s) == "probing":
            self._misses = 0  # the back-off stays until a wait is met

    def miss(self, now_s: float) -> bool:
        """A wait ran out. Returns whether that opened the breaker."""
        self._misses += 1
        if self._misses < self.failures:
            return False
        self._open_until_s = now_s + self.cooldown_s * self._backoff
        self._backoff = min(2 * self._backoff, MAX_BACKOFF)  # a failed probe costs a whole wait
        return True
