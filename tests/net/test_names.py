"""Targets come and go under one host name. DNS is a mock, and every address is on loopback."""

import contextlib
import socket
import sys
import threading
import time

import psutil
import pytest

from minispec import ConfigError
from minispec.net import link, names, security, transport
from minispec.net.messages import Replies
from minispec.net.transport import Dialer, Listener
from tests.net.test_link import exchange, keys, only_peer, start  # noqa: F401
from tests.support.servers import PATIENCE_S, eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="all of 127/8 must be loopback")

A, B, C = "127.0.0.2", "127.0.0.3", "127.0.0.4"


@pytest.fixture
def dns(monkeypatch):
    """A name's numbers, or an error code, or an event to wait for before the next look."""
    records, resolve = {"lookups": 0}, socket.getaddrinfo

    def getaddrinfo(host, *args, **options):
        if not host.endswith(".test"):
            return resolve(host, *args, **options)
        records["lookups"] += 1
        if isinstance(records.get(host), threading.Event):
            records[host].wait(PATIENCE_S)
        if not isinstance(found := records.get(host, socket.EAI_NONAME), list):
            raise socket.gaierror(found, "no answer")
        return [each for number in found for each in resolve(number, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(names, "RESOLVE_S", 0.02)
    return records


@pytest.fixture
def secret(tmp_path):
    return keys(tmp_path, "a secret")


@pytest.fixture
def port():
    with socket.create_server((A, 0)) as taken:
        return taken.getsockname()[1]


def looked_up_again(dns):
    before = dns["lookups"]
    eventually(lambda: dns["lookups"] > before + 1)


def test_targets_join_and_leave_a_name(start, dns, secret, port, caplog):  # noqa: F811
    now = [0.0]
    dialer = Dialer([f"tcp://pods.test:{port}"], secret)
    drafter = start(dialer, clock=lambda: time.monotonic() + now[0])
    looked_up_again(dns)
    assert caplog.text.count("cannot look up tcp://pods.test") == 1
    a, b, c = (start(Listener(f"tcp://{number}:{port}", secret)) for number in (A, B, C))
    dns["pods.test"] = [A, B]
    eventually(lambda: drafter.peers.keys() == {a.id, b.id})
    assert not c.peers

    draining = drafter.peers[a.id]
    dns["pods.test"] = [C, B]
    eventually(lambda: drafter.peers.keys() == {a.id, b.id, c.id})
    assert drafter.knows(draining)
    a.close()
    eventually(lambda: now.__setitem__(0, now[0] + 0.1) or len(dialer.routes) == 2)
    assert set(dialer.routes) == {f"tcp://{number}:{port}".encode() for number in (B, C)}


def test_addresses_that_have_gone_leave_nothing_open(dns, secret, port):
    with contextlib.closing(Dialer([f"tcp://pods.test:{port}"], secret)) as dialer:
        files = []
        for number in range(2, 22):
            dns["pods.test"], route = [f"127.0.0.{number}"], f"tcp://127.0.0.{number}:{port}"
            eventually(lambda route=route: dialer.poll(0) or route.encode() in dialer.routes)
            for each in dialer.routes:
                dialer.redial(each)
            assert dialer.routes == [route.encode()]
            files.append(psutil.Process().num_fds())
        eventually(lambda: psutil.Process().num_fds() <= files[0] + 1)


def test_addresses_outlast_a_failure_of_dns_but_not_their_name(dns, secret, port):
    dns["pods.test"] = [A]
    with contextlib.closing(Dialer([f"tcp://pods.test:{port}"], secret)) as dialer:
        [route] = eventually(lambda: dialer.poll(0) or dialer.routes)
        for code, left in ((socket.EAI_AGAIN, [route]), (socket.EAI_NONAME, [])):
            dns["pods.test"] = code
            looked_up_again(dns)
            dialer.redial(route)
            assert dialer.routes == left


def test_slow_dns_delays_only_its_own_target(start, dns, secret, port):  # noqa: F811
    dns["slow.test"], dns["quick.test"] = (answer := threading.Event()), [B]
    slow, quick = (start(Listener(f"tcp://{number}:{port}", secret)) for number in (A, B))
    drafter = start(Dialer([f"tcp://{name}.test:{port}" for name in ("slow", "quick")], secret))
    exchange(quick, drafter)
    peer = only_peer(quick)
    heard_s = peer.heard_s
    eventually(lambda: peer.heard_s > heard_s)
    assert not slow.peers
    dns["slow.test"] = [A]
    answer.set()
    only_peer(slow)


def test_two_addresses_of_one_target_make_one_steady_peer(start, dns, secret, port):  # noqa: F811
    dns["both.test"] = [A, B]
    listener = Listener(f"tcp://{A}:{port}", secret)
    listener.poll(0)
    listener._router.use_fd = -1
    listener._router.bind(f"tcp://{B}:{port}")
    target, drafter = start(listener), start(Dialer([f"tcp://both.test:{port}"], secret))
    peer = only_peer(drafter)
    route = peer.route
    eventually(lambda: peer.other_routes)
    for number in range(200):
        drafter.send(peer, Replies([], number))
    received = []
    eventually(lambda: received.extend(target.receive()) or len(received) == 200)
    assert [each.message for each in received] == [Replies([], n) for n in range(200)]
    time.sleep(2 * link.GREETING_S)
    assert drafter.knows(peer) and peer.route == route and len(target.peers) == 1


def test_a_name_with_too_many_addresses(dns, secret, port, caplog):
    dns["pods.test"] = [f"127.0.{n // 200}.{n % 200 + 2}" for n in range(transport.MAX_TARGETS + 1)]
    with contextlib.closing(Dialer([f"tcp://pods.test:{port}"], secret)) as dialer:
        eventually(lambda: dialer.poll(0) or dialer.routes)
        dialer.poll(0)
        assert len(dialer.routes) == transport.MAX_TARGETS
        assert caplog.text.count("more targets than the limit") == 1


@pytest.mark.parametrize("address", ["tcp://*:5600", "tcp://pods.test:*", "tcp://a b:5600"])
def test_what_can_never_be_dialled_is_refused_at_once(secret, address):
    with pytest.raises(ConfigError, match="cannot connect"):
        Dialer([address], secret)


def test_a_secret_is_stretched_once(monkeypatch, tmp_path, port):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    calls, scrypt = [], security.hashlib.scrypt
    monkeypatch.setattr(
        security.hashlib, "scrypt", lambda *a, **k: calls.append(a) or scrypt(*a, **k)
    )
    addresses = [f"tcp://{number}:{port}" for number in (A, B)]
    security.default_keys(addresses[0], False)
    Dialer(addresses).close()
    assert len(calls) == 1
