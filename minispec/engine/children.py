"""Child processes that need no `__main__` guard, and that end when their parent does."""

import contextlib
import json
import logging
import os
import pkgutil
import secrets
import select
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from minispec.api.errors import MinispecError

_SCRATCH_PREFIX = f"minispec-{secrets.token_hex(4)}"  # a process id may recur, in another container


class Child:
    """A fresh interpreter that calls one of our functions, and never imports the parent's script.

    `function` is named as `module:name`, and gets `keywords` as JSON turns them out. However the
    parent ends, the child does too, and removes the `leftovers` and their folder.
    """

    def __init__(self, function: str, leftovers: Sequence[Path], **keywords: Any) -> None:
        paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, function, *leftovers],
            stdin=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
            start_new_session=True,  # Ctrl-C in a notebook interrupts a cell, not the child
        )
        print(json.dumps(keywords), file=self.process.stdin, flush=True)

    def close(self) -> None:
        self.process.kill()  # it holds nothing worth a graceful end, and may be frozen
        self.process.wait()
        assert self.process.stdin
        self.process.stdin.close()


def scratch_folder() -> Path:
    """A new private folder to share with a child. The caller removes it, or `end_children` does."""
    return Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX))


def end_children() -> None:
    """For a process that is about to exit with no time to close what it has made."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        shutil.rmtree(folder, ignore_errors=True)


def _exit_with_parent(leftovers: Sequence[Path]) -> None:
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


def _main(function: str, *leftovers: str) -> None:
    keywords = json.loads(sys.stdin.readline())
    _exit_with_parent([Path(each) for each in leftovers])
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        pkgutil.resolve_name(function)(**keywords)
    except MinispecError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    _main(*sys.argv[1:])
