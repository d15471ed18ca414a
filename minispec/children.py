"""Child processes that need no `__main__` guard, and that end when their parent does."""

import contextlib
import os
import select
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path


class Child:
    """A fresh interpreter that runs one of our modules, and never imports the parent's script."""

    def __init__(self, module: str, arguments: Sequence[str]) -> None:
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
            start_new_session=True,  # Ctrl-C in a notebook interrupts a cell, not the child
        )

    def close(self) -> None:
        self.process.kill()  # it holds nothing worth a graceful end, and may be frozen
        self.process.wait()
        assert self.process.stdin
        self.process.stdin.close()


def exit_with_parent(leftovers: Sequence[Path]) -> None:
    """Call in the child. However the parent ends, it removes these files and their folder."""
    parent = os.getppid()

    def watch() -> None:
        # The pipe closes at once, unless a fork of the parent still holds it.
        while os.getppid() == parent and not select.select([sys.stdin], [], [], 0.5)[0]:
            pass
        for path in leftovers:
            path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                path.parent.rmdir()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
