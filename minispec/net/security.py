"""Who may join the draft link: which secret guards an address, and the keys behind a secret."""

import contextlib
import functools
import hashlib
import logging
import os
import secrets
import tempfile
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from minispec.api.errors import ConfigError
from minispec.net.addresses import is_local, socket_file

log = logging.getLogger(__name__)


class Keys(NamedTuple):
    """CURVE keys in Z85. Both pairs follow from the secret, so holding it proves membership."""

    target_secret: bytes
    target_public: bytes
    drafter_secret: bytes
    drafter_public: bytes
    file: str  # of the secret


def read_keys(secret_file: str | None) -> Keys | None:
    if secret_file is None:
        return None
    try:
        return _derive(Path(secret_file).read_bytes(), secret_file)
    except OSError as error:
        raise ConfigError(f"cannot read the cluster secret: {error}") from error


def default_keys(address: str, allow_insecure: bool) -> Keys | None:
    """Without a cluster secret, the user's own guards what the machine's other users can reach."""
    if not is_local(address) or socket_file(address) or allow_insecure:
        return None
    try:
        path = _config_folder() / "minispec" / "secret"
        if not os.path.lexists(path):
            _make_secret(path)
        return _derive(_read_private(path), str(path))
    except (OSError, RuntimeError) as error:  # the second: there is no home folder
        raise ConfigError(
            f"cannot make or read the secret that keeps other users from {address}: {error}. "
            f"Mend that, or set XDG_CONFIG_HOME to a folder of your own, or give both sides "
            "the same --cluster-secret-file, or use an ipc://PATH address"
        ) from error


def check_listen_address(address: str, secured: bool) -> None:
    if not is_local(address) and not secured:
        raise ConfigError(
            f"prompts would cross {address} in the clear, and anyone could join as a drafter; "
            "give --cluster-secret-file, or accept that with --allow-insecure-draft-link"
        )


def mismatch_advice(keys: Keys | None) -> str:
    """What to do about a failed handshake. Neither side learns which secret the other has."""
    if keys:
        return (
            f"This side's is in {keys.file}: give the other side that file, or a copy, with "
            "--cluster-secret-file. Or let anyone join: start both sides with "
            "--allow-insecure-draft-link, where they have that flag, and with no secret file"
        )
    return (
        "This side has none. If the link stays down, give both sides the same "
        "--cluster-secret-file, or start the other side with --allow-insecure-draft-link and "
        "no secret file"
    )


@functools.cache  # scrypt is slow on purpose
def _derive(saved: bytes, file: str) -> Keys:
    try:
        saved = saved.decode("utf-8-sig").replace("\r\n", "\n").encode()
    except UnicodeDecodeError:  # random bytes make a good secret, and may look like UTF-16
        log.warning(
            "the cluster secret file %s is binary or UTF-16, not UTF-8, so it counts byte for "
            "byte: the other side needs an exact copy",
            file,
        )
    if not (secret := saved.strip()):
        raise ConfigError(f"the cluster secret file {file} is empty")
    if not zmq.has("curve"):
        raise ConfigError("a cluster secret needs CURVE, which this build of ZeroMQ lacks")
    material = hashlib.scrypt(secret, salt=b"minispec draft link", n=2**14, r=8, p=1, dklen=64)
    target, drafter = z85.encode(material[:32]), z85.encode(material[32:])
    return Keys(target, zmq.curve_public(target), drafter, zmq.curve_public(drafter), file)


def _config_folder() -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    return folder if folder.is_absolute() else Path.home() / ".config"  # as XDG specifies


def _make_secret(path: Path) -> None:
    """A link appears whole and replaces nothing, so processes that start together agree."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as new:  # its mode is 600
        print(secrets.token_hex(32), file=new, flush=True)
        os.fsync(new.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(new.name, path)


def _read_private(path: Path) -> bytes:
    """A symbolic link is refused: another user might have aimed it at a file that they know."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        if status.st_mode & 0o077:
            raise PermissionError(f"{path} is open to other users; delete it to get a new one")
        return file.read()
