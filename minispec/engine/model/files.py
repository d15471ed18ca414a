"""Finds a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import json
from pathlib import Path
from typing import Any, Self

import huggingface_hub as hub
from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)

from minispec.api.errors import CheckpointError, first_line
from minispec.config import EngineConfig
from minispec.config.engine import parse_object

CONFIG, GENERATION = "config.json", "generation_config.json"
GGUF = "is in the GGUF format, which is not supported; use the model's safetensors checkpoint"
# What a folder without a config.json may be, by a file in it.
OTHER_LAYOUTS = {
    "*.gguf": GGUF,
    "adapter_config.json": "is a LoRA adapter; merge it into its base model first",
    "params.json": "is in Meta's own layout; use the checkpoint for transformers",
    f"snapshots/*/{CONFIG}": "is an entry of the hub's cache; name a folder in its snapshots",
}


class ModelFiles:
    """Downloads files one by one, so a repository's pickles and other formats are never fetched."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        download_dir: str | None = None,
        first_file: str = CONFIG,
        overrides: dict[str, dict[str, Any]] | None = None,  # of fields, by file
    ) -> None:
        """On the hub, `first_file` must exist, and fixes the commit of all the other files."""
        self.name = name
        self.overrides = overrides or {}
        self._cache = Path(download_dir).expanduser() if download_dir else None
        path = Path(name).expanduser()
        self.local = path.is_dir()
        if self.local:
            self.folder = path
        elif path.suffix.lower() == ".gguf":
            raise CheckpointError(f"{name} {GGUF}")
        elif path.exists():
            raise CheckpointError(f"the model {name} is not a folder; name the one that holds it")
        elif name.startswith((".", "/", "~")):
            raise CheckpointError(f"the model {name} is not a folder")
        else:
            self.folder = self._find_snapshot(revision, first_file)

    @classmethod
    def of(cls, config: EngineConfig) -> Self:
        settings = {CONFIG: "hf_overrides", GENERATION: "override_generation_config"}
        overrides = {file: parse_object(s, getattr(config, s)) for file, s in settings.items()}
        return cls(config.model, config.revision, config.download_dir, overrides=overrides)

    def find(self, file: str) -> Path | None:
        """None only if the model has no such file, and never because the hub failed to say."""
        if (self.folder / file).is_file():
            return self.folder / file
        if self.local and (self.folder / file).is_symlink():  # a snapshot without its blobs
            raise CheckpointError(f"{self.folder / file} is a link to a file that is missing")
        if self.local or self._is_known_absent(file):
            return None
        try:
            return self._download(file, revision=self.folder.name)
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if isinstance(error, LocalEntryNotFoundError) and status == 404:
                return None  # from a mirror that sends no error code
            hint = "" if hub.is_offline_mode() else "; HF_HUB_OFFLINE=1 uses the cache as it is"
            raise CheckpointError(
                f"cannot download {file} of {self.name}: {_cause(error)}{hint}"
            ) from error

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        if file == CONFIG:
            for pattern, layout in OTHER_LAYOUTS.items():
                if any(self.folder.glob(pattern)):
                    raise CheckpointError(f"{self.name} has no {CONFIG}: it {layout}")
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
        if file == CONFIG and self.overrides.get(file):
            return _with_rope_apart(content) | _with_rope_apart(self.overrides[file])
        return content

    def _find_snapshot(self, revision: str | None, file: str) -> Path:
        try:
            return self._download(file, revision).parent
        except GatedRepoError as error:
            raise CheckpointError(
                f"{self.name} is gated: accept its terms on the hub, and set HF_TOKEN"
            ) from error
        except RevisionNotFoundError as error:
            raise CheckpointError(f"{self.name} has no revision {revision}") from error
        except Exception as error:  # the hub client's errors share no base class
            if "gguf" in self.name.lower():
                raise CheckpointError(f"{self.name} {GGUF}") from error
            wanted = f"{self.name} at revision {revision}" if revision else self.name
            raise CheckpointError(
                f"{wanted} is neither a folder nor a hub model whose {file} is within reach: "
                f"{_cause(error)}"
            ) from error

    def _is_known_absent(self, file: str) -> bool:
        """By the cache's record of a 404, or its list of the commit's files."""
        where: dict[str, Any] = {"revision": self.folder.name, "cache_dir": self._cache}
        if hub.try_to_load_from_cache(self.name, file, **where) is hub._CACHED_NO_EXIST:
            return True
        # Only `snapshot_download` keeps such a list, and only in later versions of the client.
        if hasattr(hub, "get_cached_repo_tree"):
            with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):
                listed = hub.get_cached_repo_tree(self.name, **where)
                return all(entry.path != file for entry in listed)
        return hub.is_offline_mode()  # the user vouches for the cache

    def _download(self, file: str, revision: str | None) -> Path:
        return Path(hub.hf_hub_download(self.name, file, revision=revision, cache_dir=self._cache))


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise CheckpointError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def _with_rope_apart(fields: dict[str, Any]) -> dict[str, Any]:
    """In RoPE's older spelling. Across two, an override could be ignored, or drop `rope_theta`."""
    fields = dict(fields)
    if "rope_parameters" in fields:
        newer = fields.pop("rope_parameters")
        fields["rope_scaling"] = fields.get("rope_scaling") or newer
    if isinstance(rope := fields.get("rope_scaling"), dict) and "rope_theta" in rope:
        fields["rope_scaling"] = rope = dict(rope)
        fields["rope_theta"] = rope.pop("rope_theta")
        if not rope:  # only that was given
            del fields["rope_scaling"]
    return fields


def _cause(error: Exception) -> str:
    """The client reports every failure of the hub as a file that is not in its cache."""
    wrapped = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
    return first_line(wrapped or error)
