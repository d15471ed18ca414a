"""A remote drafter in a child process that starts and ends with its target."""

import dataclasses
import shutil
import time

from minispec.api.errors import MinispecError
from minispec.cli.flags import to_flags
from minispec.config.settings import EngineConfig, SpeculativeConfig
from minispec.engine.children import Child, scratch_folder
from minispec.engine.core import Engine
from minispec.net.security import read_keys
from minispec.net.transport import Listener
from minispec.spec.target.remote import RemoteProposer


class OwnedProposer(RemoteProposer):
    """Starts the child at once, so that the two models load side by side."""

    def __init__(self, config: SpeculativeConfig, drafter: EngineConfig) -> None:
        drafting = dataclasses.replace(
            config.drafter_config(), allow_insecure=config.allow_insecure
        )
        flags = [*to_flags(drafter), *to_flags(drafting)]
        keys = read_keys(drafter.cluster_secret_file)
        self._folder = scratch_folder()
        try:
            address = config.listen or f"ipc://{self._folder}/link"
            listener = Listener(address, keys, config.allow_insecure)
            super().__init__(config, listener)
        except BaseException:
            shutil.rmtree(self._folder)
            raise
        flags.append(f"--target={listener.address.replace('//0.0.0.0:', '//127.0.0.1:')}")
        self.child = Child("minispec.draft", [*flags, f"--owner-folder={self._folder}"])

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
