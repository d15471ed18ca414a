"""How much work a grammar may be given, so that a server can queue cheap and dear ones apart."""

from dataclasses import dataclass
from enum import IntEnum

QUICK_S = 0.05  # of CPU time, in which dozens of strict tools compile


class Effort(IntEnum):
    """Each allows those before it."""

    KNOWN = 1  # it has had its trial, and compiles within `QUICK_S`
    SHORT_TRIAL = 2  # it is new, and gets `QUICK_S` in a child process
    KNOWN_SLOW = 3
    FULL_TRIAL = 4


class MoreEffortError(Exception):
    """Ask again, and allow this much."""

    def __init__(self, effort: Effort) -> None:
        self.effort = effort


@dataclass(frozen=True)
class Terms:
    salt: str = ""  # only equal salts share trials, since a known grammar is answered sooner
    effort: Effort = Effort.FULL_TRIAL

    def require(self, effort: Effort) -> None:
        if effort > self.effort:
            raise MoreEffortError(effort)


UNLIMITED = Terms()
