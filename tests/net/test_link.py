"""Two ends of the link over real ZeroMQ sockets."""

import contextlib
import os
import tempfile

import msgspec
import pytest
import zmq

from minispec import ConfigError
from minispec.net import link as link_module
from minispec.net import messages
from minispec.net.link import Link
from minispec.net.messages import Goodbye, Hello, Replies, Update, Updates
from minispec.net.security import read_keys
from minispec.net.transport import Dialer, Listener
from tests.support.servers import eventually

HELLO = Hello("same", 100, 100)
LOOPBACK = "tcp://127.0.0.1:*"


@pytest.fixture
def start():
    def start(transport):
        link = Link(transport, lambda _: HELLO)
        link.start()
        stack.callback(link.close)
        return link

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def dealer():
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        yield socket


@pytest.fixture
def ipc():
    with tempfile.TemporaryDirectory() as folder:
        yield f"ipc://{folder}/link"


def keys(tmp_path, secret):
    (tmp_path / "secret").write_text(secret)
    return read_keys(str(tmp_path / "secret"))


def only_peer(link):
    [peer] = eventually(lambda: link.peers).values()
    return peer


def exchange(target, drafter):
    at_target, at_drafter = only_peer(target), only_peer(drafter)
    target.send(at_target, Updates(release=[1]))
    drafter.send(at_drafter, Replies([], 0.5))
    assert eventually(drafter.receive)[0].message == Updates(release=[1])
    assert eventually(target.receive)[0].message == Replies([], 0.5)


def test_ipc_with_the_drafter_first_and_no_file_left(start, ipc):
    drafter = start(Dialer([ipc]))
    target = start(Listener(ipc))
    exchange(target, drafter)
    target.close()
    assert not os.path.exists(ipc[6:])
    eventually(lambda: not drafter.peers)
    exchange(start(Listener(ipc)), drafter)


@pytest.mark.parametrize("secret", [None, "a secret\n"])
def test_tcp(start, tmp_path, secret):
    listener = Listener(LOOPBACK, secret and keys(tmp_path, secret))
    exchange(
        start(listener), start(Dialer([listener.address], secret and keys(tmp_path, "a secret")))
    )


@pytest.mark.parametrize("case", ["none", "wrong", "knows only the target's public key"])
def test_without_the_secret_nobody_joins(start, tmp_path, case, caplog):
    right, wrong = keys(tmp_path, "right"), keys(tmp_path, "wrong")
    theirs = {"none": None, "wrong": wrong}.get(
        case, wrong._replace(target_public=right.target_public)
    )
    listener = Listener(LOOPBACK, right)
    target, drafter = start(listener), start(Dialer([listener.address], theirs))
    eventually(lambda: target.counts["handshake_failed"] and "cluster secret" in caplog.text)
    assert not target.peers and not drafter.peers


def test_a_refused_drafter_joins_once_the_target_has_its_secret(start, tmp_path, ipc, monkeypatch):
    monkeypatch.setattr(link_module, "SILENCE_S", 1.0)
    target, drafter = start(Listener(ipc)), start(Dialer([ipc], keys(tmp_path, "new")))
    eventually(lambda: drafter.counts["handshake_failed"])
    target.close()
    exchange(start(Listener(ipc, keys(tmp_path, "new"))), drafter)


def test_bad_frames_are_dropped_and_counted(start, dealer, caplog):
    listener = Listener(LOOPBACK)
    target = start(listener)
    dealer.connect(listener.address)
    dealer.send(b"\xc1 garbage")
    dealer.send_multipart([b"", b"two parts"])
    dealer.send(bytes(messages.MAX_MESSAGE_BYTES + 1))
    dealer.send(messages.encode("stranger", Replies([])))
    dealer.send(messages.encode("confused", Updates()))
    dealer.send(msgspec.msgpack.encode([99, "future", {}]))
    assert messages.decode(dealer.recv())[1] == Goodbye(
        "protocol version 99 does not match version 1"
    )
    assert "refused a drafter: protocol version 99" in caplog.text
    assert (target.counts["malformed"], target.counts["unknown_sender"]) == (5, 1)
    dealer.send(bytes(2 * messages.MAX_MESSAGE_BYTES + 1))
    eventually(lambda: target.counts["disconnected"])
    exchange(target, start(Dialer([listener.address])))


def test_a_drafter_logs_a_target_of_another_version(start, ipc, caplog):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger, router.rcvtimeo = 0, 30_000
        router.bind(ipc)
        drafter = start(Dialer([ipc]))
        router.send_multipart([router.recv_multipart()[0], msgspec.msgpack.encode([2, "t", {}])])
        eventually(lambda: "refused a target: protocol version 2" in caplog.text)
        assert not drafter.peers


def test_a_peer_that_reads_nothing_fills_its_queue_and_blocks_neither_send_nor_close(
    start, dealer, ipc
):
    target = start(Listener(ipc))
    dealer.rcvhwm = 1
    dealer.connect(ipc)
    dealer.send(messages.encode("deaf", HELLO))
    peer, bulky = only_peer(target), Updates([Update(0, 0, 0, [1000] * 3000, 1)])
    for _ in range(900):
        target.send(peer, bulky)
    eventually(lambda: target.counts["queue_full"])
    target.close()
    assert not os.path.exists(ipc[6:])


def test_the_inbox_is_bounded_and_old_entries_expire(dealer, ipc):
    now = [0.0]
    target = Link(Listener(ipc), lambda _: HELLO, lambda: now[0])
    with contextlib.closing(target):
        target.start()
        dealer.connect(ipc)
        dealer.send(messages.encode("chatty", HELLO))
        for _ in range(link_module.QUEUE_MESSAGES + 5):
            dealer.send(messages.encode("chatty", Replies([])))
        eventually(lambda: target.counts["queue_full"] == 5)
        dealer.send(messages.encode("chatty", Goodbye()))
        eventually(lambda: not target.peers)
        now[0] += link_module.QUEUE_AGE_S
        assert target.receive() == [] and target.counts["expired"] == link_module.QUEUE_MESSAGES


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("tcp://0.0.0.0:5600", "allow-insecure-draft-link"),
        ("tcp://*:5600", "allow-insecure-draft-link"),
        ("127.0.0.1:5600", "tcp://HOST:PORT"),
        ("tcp://127.0.0.1:99999", "tcp://HOST:PORT"),
        ("ipc:///no/such/folder/link", "cannot listen"),
    ],
)
def test_addresses_that_are_refused(address, cause):
    with pytest.raises(ConfigError, match=cause):
        Listener(address)


def test_an_ipc_path_in_use_is_left_alone(start, ipc, tmp_path):
    target = start(Listener(ipc))
    with pytest.raises(ConfigError, match="another process listens"):
        Listener(ipc)
    exchange(target, start(Dialer([ipc])))
    (notes := tmp_path / "notes").write_text("mine")
    with pytest.raises(ConfigError, match="no socket"):
        Listener(f"ipc://{notes}")
    assert notes.read_text() == "mine"
