"""The draft link's addresses: what they mean, and the socket that a target listens on."""

import contextlib
import errno
import ipaddress
import os
import re
import secrets
import socket
import tempfile
from pathlib import Path

import psutil

from minispec.api.errors import ConfigError

IPC = "ipc://"


def split_tcp(address: str) -> tuple[str, int]:
    """The host and the port, which is 0 for `*`."""
    match = re.fullmatch(r"tcp://\[?([^\]/]+)\]?:(\d+|\*)", address)
    if not match or (match[2] != "*" and int(match[2]) > 65535):
        raise ConfigError(f"a draft address is tcp://HOST:PORT or ipc://PATH, not {address!r}")
    return match[1], 0 if match[2] == "*" else int(match[2])


def is_local(address: str) -> bool:
    """Whether only this machine can reach the address. Raises ConfigError for a malformed one."""
    if address.startswith(IPC) and address != IPC:
        return True
    host, _ = split_tcp(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def socket_file(address: str) -> Path | None:
    """An ipc address has one, unless it is in Linux's abstract namespace."""
    if address.startswith(IPC) and not address.startswith(f"{IPC}@"):
        return Path(address.removeprefix(IPC))
    return None


def is_own(address: str) -> bool:
    """Whether this user's processes listen at a local address, and nobody else's do."""
    try:
        if address.startswith(IPC):
            name = address.removeprefix(IPC)
            pids = {each.pid for each in psutil.net_connections("unix") if str(each.laddr) == name}
        else:
            _, port = split_tcp(address)
            pids = {
                each.pid
                for each in psutil.net_connections("tcp")
                if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port
            }
        # The system hides the pid of another user's socket.
        users = {psutil.Process(pid).uids().effective if pid else None for pid in pids}
    except (psutil.Error, OSError):
        return False
    return users == {os.geteuid()}


def has_name(address: str) -> bool:
    """Whether it can be dialled only once its host is looked up."""
    if address.startswith(IPC):
        return False
    host, port = split_tcp(address)
    return bool(port and re.fullmatch(r"[\w.-]+", host) and re.search(r"[^\d.]", host))


def resolve_all(address: str) -> list[str]:
    """The address with each of its host's numbers. This may take seconds."""
    host, port = split_tcp(address)
    return [_join_tcp(number, port) for number in _resolve(host)]


def listen_at(address: str) -> tuple[socket.socket, str]:
    """A listening socket, and its address with no wildcard left."""
    try:
        return _listen_ipc(address) if address.startswith(IPC) else _listen_tcp(address)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen at {address}: {error}") from error


def _listen_tcp(address: str) -> tuple[socket.socket, str]:
    host, port = split_tcp(address)
    of_interface = [
        each.address
        for each in psutil.net_if_addrs().get(host, ())
        if each.family == socket.AF_INET
    ]
    number = (of_interface or _resolve("0.0.0.0" if host == "*" else host))[0]
    family, _, _, _, place = socket.getaddrinfo(number, port, type=socket.SOCK_STREAM)[0]
    listening = socket.create_server(place, family=family, dualstack_ipv6=number == "::")
    return listening, _join_tcp(number, listening.getsockname()[1])


def _listen_ipc(address: str) -> tuple[socket.socket, str]:
    if address == f"{IPC}*":
        address = f"{IPC}{tempfile.gettempdir()}/minispec-{secrets.token_hex(8)}"
    path = socket_file(address)
    with contextlib.ExitStack() as on_failure:
        listening = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        if path:
            _remove_stale_socket(path)
            listening.bind(os.fspath(path))
            on_failure.callback(path.unlink)
            path.chmod(0o600)  # before `listen`, so that no other user can have connected
        else:
            listening.bind(address.replace(f"{IPC}@", "\0", 1))
        listening.listen()
        on_failure.pop_all()
    return listening, address


def _remove_stale_socket(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_socket():
        raise OSError("that path exists and is no socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)  # a target that is loading accepts nobody
        if probe.connect_ex(os.fspath(path)) != errno.ECONNREFUSED:
            raise OSError("another process listens there")
    path.unlink()


def _resolve(host: str) -> list[str]:
    """The host's IPv4 numbers, or else its IPv6 ones: a target seldom listens on both."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    if ":" in host:
        return [host]  # a number keeps its zone, as in fe80::1%eth0
    numbers = list(dict.fromkeys(str(place[0]) for *_, place in found))
    return [number for number in numbers if ":" not in number] or numbers


def _join_tcp(number: str, port: int) -> str:
    return f"tcp://[{number}]:{port}" if ":" in number else f"tcp://{number}:{port}"
