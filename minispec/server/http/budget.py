"""Counts the memory and the sequences of all open requests. Any thread may use it."""

import threading

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from minispec.api.errors import OverloadedError, RequestError

MB = 10**6
SMALL_BYTES = 4 * MB
LARGE_SHARE = 0.75  # the rest is for small requests, and for answers that are under way


class Budget:
    def __init__(self, max_bytes: int, max_request_bytes: int, max_sequences: int) -> None:
        self.max_bytes = max_bytes
        self.max_large_bytes = int(max_bytes * LARGE_SHARE)
        self.max_request_bytes = min(max_request_bytes, self.max_large_bytes)
        self.max_sequences = max_sequences
        self.bytes = 0
        self.sequences = 0
        self.lock = threading.Lock()

    def metrics(self, model_name: str) -> bytes:
        registry = CollectorRegistry()
        for name, text, value in (
            ("request_memory_bytes", "Memory that open requests have claimed.", self.bytes),
            ("open_sequences", "Sequences that count against the queue's limit.", self.sequences),
        ):
            gauge = Gauge(f"minispec:{name}", text, ["model_name"], registry=registry)
            gauge.labels(model_name).set(value)
        return generate_latest(registry)


class ClientLeftError(Exception):
    """Ends the work on a request that nobody waits for."""


class Claim:
    """One request's part of the budget. Each piece of work is claimed before it is done.

    Its sequences go back when the client leaves. Its memory goes back once every thread that
    holds the request's data has let go too.
    """

    def __init__(self, budget: Budget) -> None:
        self.bytes = 0
        self.peak_bytes = 0
        self.limit = budget.max_request_bytes
        self.room = budget.max_large_bytes  # for all large requests together
        self._budget = budget
        self._sequences = 0
        self._holders = 1
        self._closed = False

    def resize(self, size: int, under_way: bool = False) -> None:
        """Raises RequestError if it can never fit, and OverloadedError if it does not now."""
        budget = self._budget
        self.check(size)
        favoured = under_way or size <= SMALL_BYTES
        limit = budget.max_bytes if favoured else budget.max_large_bytes
        with budget.lock:
            self._require_open()
            if size > self.bytes and budget.bytes + size - self.bytes > limit:
                raise OverloadedError(
                    f"open requests hold {budget.bytes // MB} MB of the server's "
                    f"{budget.max_bytes // MB}, and this one needs {-(-size // MB)}; try again"
                )
            budget.bytes += size - self.bytes
            self.bytes, self.peak_bytes = size, max(size, self.peak_bytes)

    def check(self, size: int) -> None:
        if size > self.limit:
            raise RequestError(
                f"this request needs {-(-size // MB)} MB of memory or more, and the limit is "
                f"{self.limit // MB}; send fewer or shorter prompts, or lower n or max_tokens"
            )

    def queue(self, sequences: int) -> None:
        budget, limit = self._budget, self._budget.max_sequences
        if sequences > limit:
            raise RequestError(
                f"n times the number of prompts is {sequences}; the limit is {limit}"
            )
        with budget.lock:
            self._require_open()
            if budget.sequences + sequences - self._sequences > limit:
                raise OverloadedError(f"the queue is at its limit of {limit} sequences; try again")
            budget.sequences += sequences - self._sequences
            self._sequences = sequences

    def hold(self) -> None:
        """Keep the memory claimed until a matching `let_go`."""
        with self._budget.lock:
            self._holders += 1

    def let_go(self) -> None:
        with self._budget.lock:
            self._holders -= 1
            if not self._holders:
                self._budget.bytes -= self.bytes
                self.bytes = 0

    def close(self) -> None:
        """The client has its answer, or has left. From now on, claiming raises ClientLeftError."""
        with self._budget.lock:
            self._closed = True
            self._budget.sequences -= self._sequences
            self._sequences = 0
        self.let_go()

    def _require_open(self) -> None:
        if self._closed:
            raise ClientLeftError
