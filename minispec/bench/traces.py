"""Reads the traces that `--trace` writes."""

import logging
import re
from pathlib import Path

import msgspec

from minispec.api.errors import ConfigError
from minispec.spec.target.trace import VERSION

log = logging.getLogger(__name__)

# How every round begins. It cannot stand in a JSON string, where quotes are escaped.
ROUND_START = re.compile(rb'(?=\{"version":)')


class TracedRound(msgspec.Struct):
    version: int
    start_s: float
    verify_s: float
    wait_s: float
    mode: str
    prefill: bool
    tokens: int
    drafted: list[int]
    accepted: list[int]
    drafter_steps: list[tuple[float, float]]
    rollback_ratio: float | None = None
    critical_ratio: float | None = None
    depth: list[int] = []
    request_ids: list[str] = []
    simulated: bool = False
    warm_up: bool = False
    dataset: str | None = None
    concurrency: int | None = None

    def __post_init__(self) -> None:
        self.depth = self.depth or self.drafted  # a trace without depths has only chains
        if not len(self.drafted) == len(self.accepted) == len(self.depth):
            raise ValueError("drafted, accepted and depth differ in length")

    @property
    def end_s(self) -> float:
        return self.start_s + self.verify_s

    @property
    def gained(self) -> int:
        """The tokens that it committed, if no output ended among its drafts."""
        return sum(self.accepted) + len(self.accepted)


def read_trace(path: str | Path) -> list[TracedRound]:
    """All of its rounds, but those that a full disk has cut short."""
    try:
        lines = Path(path).read_bytes().split(b"\n")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    rounds, cut = [], []
    for number, line in enumerate(lines, 1):
        try:
            for piece in _pieces(line):
                if piece.startswith(b"{") and not _is_json(piece):
                    cut.append(number)
                elif piece.strip():
                    rounds.append(msgspec.json.decode(piece, type=TracedRound))
        except (msgspec.MsgspecError, UnicodeDecodeError) as error:
            if number < len(lines) or not rounds:  # a last line without its end is being written
                raise ConfigError(f"{path}, line {number}: not a trace: {error}") from None
    if not rounds:
        raise ConfigError(f"{path} holds no rounds")
    if (newest := max(each.version for each in rounds)) > VERSION:
        raise ConfigError(f"{path} has version {newest}; this release reads up to {VERSION}")
    if cut:
        log.warning("%s, line %d: a cut round is left out (%d in all)", path, cut[0], len(cut))
    return rounds


def _pieces(line: bytes) -> list[bytes]:
    """A writer may have appended its first round to a line that was cut."""
    return [line] if _is_json(line) else ROUND_START.split(line)


def _is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except msgspec.DecodeError:
        return False
    return True
