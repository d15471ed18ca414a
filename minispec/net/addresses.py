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


def endpoint_to_dial(address: str) -> str:
    """The address, with the number in brackets if its host has only IPv6.

    ZeroMQ looks a name up in one family. With IPv6 on for all names, it would miss the targets
    that listen on IPv4 on a host that has both.
    """
    if address.startswith(IPC):
        return address
    host, port = split_tcp(address)
    with contextlib.suppress(OSError, UnicodeError):  # a name that is unknown now may appear
        if ":" in (number := _resolve(host)):
            return _join_tcp(number, port)
    return address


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
    number = of_interface[0] if of_interface else _resolve("0.0.0.0" if host == "*" else host)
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


def _resolve(host: str) -> str:
    """The host's IPv4 number, or else its IPv6 one."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    _, _, _, _, place = min(found, key=lambda each: each[0] != socket.AF_INET)
    return host if ":" in host else str(place[0])  # a number keeps its zone, as in fe80::1%eth0


def _join_tcp(number: str, port: int) -> str:
    return f"tcp://[{number}]:{port}" if ":" in number else f"tcp://{number}:{port}"
