"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import EntryNotFoundError

from minispec.errors import CheckpointError


class ModelFiles:
    """Downloads files one by one, so a repository's pickles and other formats are never fetched."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.local = Path(name).expanduser().is_dir()
        if self.local:
            self.folder = Path(name).expanduser()
        elif name.startswith((".", "/", "~")) or Path(name).exists():
            raise CheckpointError(f"the model {name} is not a folder")
        else:
            try:
                self.folder = Path(hub.hf_hub_download(name, "config.json")).parent
            except Exception as error:  # the hub client's errors share no base class
                raise CheckpointError(
                    f"{name} is neither a folder nor a hub model within reach: {first_line(error)}"
                ) from error

    def find(self, file: str) -> Path | None:
        if (self.folder / file).is_file():
            return self.folder / file
        if self.local:
            return None
        try:
            return Path(hub.hf_hub_download(self.name, file))
        except EntryNotFoundError:
            return None
        except Exception as error:
            raise CheckpointError(
                f"cannot download {file} of {self.name}: {first_line(error)}"
            ) from error

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise CheckpointError(f"{self.name} has no {file}")

    def read_json(self, file: str) -> dict[str, Any]:
        path = self.require(file)
        refuse_lfs_pointer(path)
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} does not hold a JSON object")
        return content


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise CheckpointError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
