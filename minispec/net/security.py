"""Who may join the draft link: checks of its addresses, and the keys behind a cluster secret."""

import hashlib
import ipaddress
import re
import socket
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from minispec.errors import ConfigError


class Keys(NamedTuple):
    """CURVE keys in Z85. Both pairs follow from the secret, so holding it proves membership."""

    target_secret: bytes
    target_public: bytes
    drafter_secret: bytes
    drafter_public: bytes


def read_keys(secret_file: str | None) -> Keys | None:
    if secret_file is None:
        return None
    try:
        secret = Path(secret_file).read_bytes().strip()
    except OSError as error:
        raise ConfigError(f"cannot read the cluster secret: {error}") from error
    if not secret:
        raise ConfigError(f"the cluster secret file {secret_file} is empty")
    if not zmq.has("curve"):
        raise ConfigError("a cluster secret needs CURVE, which this build of ZeroMQ lacks")
    material = hashlib.scrypt(secret, salt=b"minispec draft link", n=2**14, r=8, p=1, dklen=64)
    target, drafter = z85.encode(material[:32]), z85.encode(material[32:])
    return Keys(target, zmq.curve_public(target), drafter, zmq.curve_public(drafter))


def is_local(address: str) -> bool:
    """Whether only this machine can reach the address. Raises ConfigError for a malformed one."""
    if re.fullmatch(r"ipc://.+", address):
        return True
    match = re.fullmatch(r"tcp://\[?([^\]/]+)\]?:(\d+|\*)", address)
    if not match or (match[2] != "*" and int(match[2]) > 65535):
        raise ConfigError(f"a draft address is tcp://HOST:PORT or ipc://PATH, not {address!r}")
    try:
        return ipaddress.ip_address(match[1]).is_loopback
    except ValueError:
        return match[1] == "localhost"


def check_listen_address(address: str, secured: bool) -> None:
    if not is_local(address) and not secured:
        raise ConfigError(
            f"prompts would cross {address} in the clear, and anyone could join as a drafter; "
            "give --cluster-secret-file, or accept that with --allow-insecure-draft-link"
        )
    # ZeroMQ would delete whatever is at an IPC path, be it a file or another target's socket.
    if address.startswith("ipc://") and (path := Path(address[6:])).exists():
        if not path.is_socket():
            raise ConfigError(f"cannot listen at {address}: that path exists and is no socket")
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == 0:
                raise ConfigError(f"cannot listen at {address}: another process listens there")
