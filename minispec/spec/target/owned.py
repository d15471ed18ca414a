"""A remote drafter in a child process that starts and ends with its target."""

import shutil
import time

from minispec.api.errors import MinispecError
from minispec.config import EngineConfig, SpeculativeConfig
from minispec.engine.children import Child, scratch_folder
from minispec.engine.core import Engine
from minispec.net.security import read_keys
from minispec.net.transport import Listener
from minispec.spec.target.remote import RemoteProposer


class OwnedProposer(RemoteProposer):
    """Starts the child at once, so that the two models load side by side."""

    def __init__(self, config: SpeculativeConfig, drafter: EngineConfig) -> None:
        keys = read_keys(drafter.cluster_secret_file)
        self._folder = scratch_folder()
        try:
            address = config.listen or f"ipc://{self._folder}/link"
            listener = Listener(address, keys, config.allow_insecure)
            super().__init__(config, listener)
        except BaseException:
            shutil.rmtree(self._folder)
            raise
        address = listener.address.replace("//0.0.0.0:", "//127.0.0.1:")
        dialling = {"target": [address], "allow_insecure": config.allow_insecure, "name": "child"}
        self.child = Child(
            "minispec.draft:draft_for_owner",
            [self._folder / "link", self._folder / "error"],
            engine=vars(drafter),
            drafter=vars(config.drafter_config()) | dialling,
            error_file=str(self._folder / "error"),
        )

    def attach(self, engine: Engine) -> None:
        """Returns once the child is connected."""
        super().attach(engine)
        while not self.link.peers:
            if self.link.counts["refused"]:
                raise MinispecError(
                    f"the tokenizers of {engine.config.model} and {self.config.model} differ"
                )
            if (code := self.child.process.poll()) is not None:
                note = self._folder / "error"
                cause = note.read_text() if note.exists() else f"exit status {code}"
                raise MinispecError(f"the drafter did not start: {cause}")
            time.sleep(0.02)

    def close(self) -> None:
        self.child.close()
        super().close()
        shutil.rmtree(self._folder, ignore_errors=True)
