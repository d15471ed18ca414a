"""A remote drafter in a child process that starts and ends with its target."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from minispec.config import DrafterConfig, EngineConfig, SpeculativeConfig
from minispec.engine.core import Engine
from minispec.errors import MinispecError
from minispec.flags import to_flags
from minispec.net.security import read_keys
from minispec.net.transport import Listener
from minispec.spec.remote import RemoteProposer


class OwnedProposer(RemoteProposer):
    """Starts the child at once, so that the two models load side by side.

    The child is a fresh interpreter that never imports the caller's script, so no `__main__` guard
    is needed. It watches its standard input, which closes however this process ends.
    """

    def __init__(self, config: SpeculativeConfig, drafter: EngineConfig) -> None:
        DrafterConfig(context_keep_ratio=config.context_keep_ratio)  # fail here, not in the child
        keys = read_keys(drafter.cluster_secret_file)
        self._folder = Path(tempfile.mkdtemp(prefix="minispec-"))
        try:
            address = config.listen or f"ipc://{self._folder}/link"
            listener = Listener(address, keys, config.allow_insecure)
            super().__init__(config, listener)
        except BaseException:
            shutil.rmtree(self._folder)
            raise
        command = [
            *(sys.executable, "-P", "-m", "minispec.draft", *to_flags(drafter)),
            f"--target={listener.address.replace('//0.0.0.0:', '//127.0.0.1:')}",
            f"--context-keep-ratio={config.context_keep_ratio}",
            f"--owner-folder={self._folder}",
        ]
        paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
            start_new_session=True,  # Ctrl-C in a notebook interrupts a cell, not the drafter
        )

    def attach(self, engine: Engine) -> None:
        """Returns once the child is connected."""
        super().attach(engine)
        while not self.link.peers:
            if self.link.counts["refused"]:
                raise MinispecError(
                    f"the tokenizers of {engine.config.model} and {self.config.model} differ"
                )
            if (code := self.process.poll()) is not None:
                note = self._folder / "error"
                cause = note.read_text() if note.exists() else f"exit status {code}"
                raise MinispecError(f"the drafter did not start: {cause}")
            time.sleep(0.02)

    def close(self) -> None:
        self.process.kill()  # it holds nothing worth a graceful end, and may be frozen
        self.process.wait()
        assert self.process.stdin
        self.process.stdin.close()
        super().close()
        shutil.rmtree(self._folder, ignore_errors=True)
