"""What SIGTERM and Ctrl-C do to a server. The first drains it, and any other ends it at once.

No handler raises. An exception at a random line of an import or a constructor prints a traceback,
is swallowed, or leaves a socket file that nobody yet knows of.
"""

import contextlib
import os
import signal
import socket
import threading
import time
from pathlib import Path
from typing import NoReturn

import psutil

from minispec.engine.children import end_children

SIGNALS = (signal.SIGTERM, signal.SIGINT)
LAST_WORDS_S = 0.5  # for open requests to get their errors


def exit_on_signal() -> None:
    """For a server that has no requests yet. Call it before the slow imports."""
    for number in SIGNALS:
        signal.signal(number, lambda *_: exit_now())


def exit_now(status: int = 0) -> NoReturn:
    """End without waiting for any thread, and leave no child, socket file or scratch folder."""
    try:
        _remove_socket_files()
        end_children()
    finally:
        os._exit(status)


class Signals:
    """Counts signals in a thread, as Python runs no handler while the main thread is inside C."""

    def __init__(self) -> None:
        self.can_drain = False
        self.first = threading.Event()
        self.second = threading.Event()

    def watch(self) -> None:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        for number in SIGNALS:
            signal.signal(number, lambda *_: None if self.can_drain else exit_now())
        threading.Thread(target=self._count, args=[reader], daemon=True).start()

    def _count(self, reader: int) -> None:
        for event in (self.first, self.second):
            while os.read(reader, 1)[0] not in SIGNALS:
                pass
            event.set()
            if not self.can_drain:
                break
        # The main thread gets its chance first: while it is in a handler, it binds nothing new.
        time.sleep(LAST_WORDS_S)
        exit_now()


def _remove_socket_files() -> None:
    for connection in psutil.Process().net_connections("unix"):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as found:
            inherited = os.get_inheritable(connection.fd)  # its file is somebody else's
            path = found.getsockname()  # bytes if it is abstract, and empty if it is not bound
            if not inherited and isinstance(path, str) and Path(path).is_socket():
                os.unlink(path)
