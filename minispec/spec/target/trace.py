"""Writes a trace: one JSON line a round. docs/traces.md has the fields."""

import logging
import os
from typing import TYPE_CHECKING, Any, BinaryIO

import msgspec

from minispec.api.errors import ConfigError

if TYPE_CHECKING:  # reading a trace needs no torch
    from minispec.engine.core import Engine
    from minispec.engine.proposer import Step

log = logging.getLogger(__name__)

VERSION = 1


class Trace:
    """Appends, so that an earlier run's trace is never lost. Without a path, it does nothing."""

    def __init__(self, path: str | None) -> None:
        self.labels: dict[str, Any] = {}  # written on every line
        try:
            self._file = open(path, "ab", buffering=0) if path else None  # noqa: SIM115
        except OSError as error:
            raise ConfigError(f"cannot write the trace: {error}") from error
        self._line_is_cut = path is not None and _ends_within_a_line(path)
        self._losing = False

    def attach(self, engine: "Engine") -> None:
        if engine.config.simulated:
            self.labels["simulated"] = True

    def round(self, step: "Step", **fields: Any) -> None:
        if self._file is None:
            return
        line = {
            "version": VERSION,
            "start_s": step.started_s,
            "verify_s": step.duration_s,
            "prefill": step.prefill,
            "tokens": step.num_tokens,
            "drafted": [outcome.drafted for outcome in step.outcomes],
            "accepted": [outcome.accepted for outcome in step.outcomes],
            "depth": [outcome.depth for outcome in step.outcomes],
            "request_ids": [outcome.request_id for outcome in step.outcomes],
            **self.labels,
            **fields,
        }
        self._append(self._file, msgspec.json.encode(line) + b"\n")

    def _append(self, file: BinaryIO, line: bytes) -> None:
        """A full disk costs the lines that do not fit, and neither a request nor a later line."""
        rest = b"\n" + line if self._line_is_cut else line
        try:
            while rest:
                count = file.write(rest)
                self._line_is_cut = not rest[:count].endswith(b"\n")
                rest = rest[count:]
        except OSError as error:
            if not self._losing:
                log.warning("the trace loses rounds until it can be written again: %s", error)
        self._losing = bool(rest)

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


def _ends_within_a_line(path: str) -> bool:
    if not (os.path.isfile(path) and os.path.getsize(path)):  # new, or a pipe
        return False
    try:
        with open(path, "rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) != b"\n"
    except OSError:  # it is only writable, and a blank line does no harm
        return True
