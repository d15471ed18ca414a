"""Follows the addresses behind a host name, so that targets can come and go under it."""

import logging
import socket
import threading
from collections.abc import Callable

from minispec.net.addresses import resolve_all

log = logging.getLogger(__name__)

RESOLVE_S = 5.0


class Name:
    """Looks its address up in a thread of its own, so that slow DNS delays nothing else."""

    def __init__(self, address: str, on_change: Callable[[], None]) -> None:
        self.address = address
        self.numeric: list[str] = []  # replaced, never changed: any thread may read it
        self._on_change = on_change
        self._closed = threading.Event()
        threading.Thread(target=self._follow, name="minispec-names", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _follow(self) -> None:
        warned = False
        while not self._closed.is_set():
            try:
                self.numeric, warned = resolve_all(self.address), False
                self._on_change()
            except (OSError, UnicodeError) as error:
                if getattr(error, "errno", None) != socket.EAI_AGAIN:  # else only DNS is down
                    self.numeric = []
                if not warned:
                    log.warning("cannot look up %s, and will keep trying: %s", self.address, error)
                warned = True
            self._closed.wait(RESOLVE_S)
