"""Two ends of the link over real ZeroMQ sockets."""

import contextlib
import logging
import os
import socket
import stat
import sys
import tempfile
import time
import tracemalloc

import msgspec
import psutil
import pytest
import zmq

from minispec import ConfigError
from minispec.api.drafts import Draft
from minispec.net import inbox, logbook, messages, transport
from minispec.net import link as link_module
from minispec.net.link import Link
from minispec.net.messages import Goodbye, Hello, Replies, Reply, Settings, Update, Updates
from minispec.net.security import read_keys
from minispec.net.transport import Dialer, Listener
from tests.support.servers import eventually

HELLO = Hello("same", 100, 100)
LOOPBACK = "tcp://127.0.0.1:*"


@pytest.fixture
def start():
    def start(end, hello=HELLO, clock=time.monotonic):
        link = Link(end, lambda _: hello, clock)
        link.start()
        stack.callback(link.close)
        return link

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def dealer():
    with zmq.Context() as context, context.socket(zmq.DEALER) as opened:
        opened.linger, opened.rcvtimeo = 0, 30_000
        yield opened


@pytest.fixture
def ipc():
    with tempfile.TemporaryDirectory() as folder:
        yield f"ipc://{folder}/link"


def stopped_clock():
    """No peer falls silent, however busy the machine is."""
    return 0.0


def keys(tmp_path, secret):
    (tmp_path / "secret").write_text(secret)
    return read_keys(str(tmp_path / "secret"))


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]


def only_peer(link):
    [peer] = eventually(lambda: link.peers).values()
    return peer


def exchange(target, drafter):
    at_drafter = only_peer(drafter)  # first: until then it may dial anew, and become a new peer
    at_target = only_peer(target)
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
    target, drafter = start(listener), start(Dialer([listener.address], theirs, True))
    eventually(lambda: target.counts["handshake_failed"] and drafter.counts["handshake_failed"])
    eventually(lambda: caplog.text.count("cluster secret") == 2)
    assert not target.peers and not drafter.peers


def test_one_drafter_joins_each_kind_of_target_with_no_setting(start, ipc, caplog):
    listeners = [Listener(LOOPBACK), Listener(ipc), Listener(LOOPBACK, allow_insecure=True)]
    addresses = [each.address for each in listeners]
    targets, drafter = [start(each) for each in listeners], start(Dialer(addresses))
    eventually(lambda: len(drafter.peers) == 3 and all(each.peers for each in targets))
    assert not targets[0].counts["handshake_failed"] and not targets[1].counts["handshake_failed"]


@pytest.mark.parametrize("address", [LOOPBACK, "tcp://localhost:*", "ipc://@minispec-{pid}"])
@pytest.mark.skipif(sys.platform != "linux", reason="Linux's names")
def test_a_local_target_needs_its_users_secret(start, tmp_path, monkeypatch, caplog, address):
    monkeypatch.setattr(link_module, "SILENCE_S", 0.3)  # either side may be the one to see why
    listener = Listener(address.format(pid=os.getpid()))
    ours = f"{os.environ['XDG_CONFIG_HOME']}/minispec/secret"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    target = start(listener)
    others = [start(Dialer([listener.address], None, insecure)) for insecure in (False, True)]
    for advice in (ours, f"{tmp_path}/minispec/secret", "This side has none"):
        eventually(lambda advice=advice: advice in "".join(warnings(caplog)))
    assert not target.peers and not any(each.peers for each in others)
    monkeypatch.undo()
    exchange(target, start(Dialer([listener.address], read_keys(ours))))


def test_a_drafter_with_a_secret_file_never_falls_back_to_the_clear(start, tmp_path):
    listener = Listener(LOOPBACK, allow_insecure=True)
    target, drafter = start(listener), start(Dialer([listener.address], keys(tmp_path, "mine")))
    eventually(lambda: drafter.counts["handshake_failed"])
    assert not target.peers and not drafter.peers


def test_a_drafter_follows_a_target_that_restarts_open_or_guarded(start):
    address, now = LOOPBACK, [0.0]
    drafter = None
    for insecure in (True, False, True):
        listener = Listener(address, allow_insecure=insecure)
        address, target = listener.address, start(listener)
        drafter = drafter or start(Dialer([address]), clock=lambda: time.monotonic() + now[0])
        exchange(target, drafter)
        target.close()
        eventually(lambda drafter=drafter: not drafter.peers)
        now[0] += link_module.SILENCE_S


def test_a_refused_drafter_joins_once_the_target_has_its_secret(start, tmp_path, ipc, monkeypatch):
    monkeypatch.setattr(link_module, "SILENCE_S", 1.0)
    target, drafter = start(Listener(ipc)), start(Dialer([ipc], keys(tmp_path, "new")))
    eventually(lambda: drafter.counts["handshake_failed"])
    target.close()
    target = start(Listener(ipc, keys(tmp_path, "new")))
    only_peer(drafter)
    monkeypatch.undo()  # or one late heartbeat would part them
    exchange(target, drafter)


def test_bad_frames_are_dropped_and_counted(start, dealer, caplog):
    listener = Listener(LOOPBACK, allow_insecure=True)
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
    target = start(Listener(ipc), clock=stopped_clock)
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
    loading = Listener(ipc)
    with pytest.raises(ConfigError, match="another process listens"):
        Listener(ipc)
    exchange(start(loading), start(Dialer([ipc])))
    with pytest.raises(ConfigError, match="another process listens"):
        Listener(ipc)
    (notes := tmp_path / "notes").write_text("mine")
    with pytest.raises(ConfigError, match="no socket"):
        Listener(f"ipc://{notes}")
    assert notes.read_text() == "mine"


def test_a_port_is_taken_while_its_target_loads_and_free_right_after_it(start):
    loading = Listener(LOOPBACK)
    with pytest.raises(ConfigError, match="cannot listen"):
        Listener(loading.address)
    target, drafter = start(loading), start(Dialer([loading.address]))
    exchange(target, drafter)
    target.close()
    eventually(lambda: not drafter.peers)
    exchange(start(Listener(loading.address)), drafter)


def test_an_ipc_socket_is_its_owners_alone_and_replaces_a_dead_one(start, ipc):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(ipc[6:])
    listener = Listener(ipc)
    assert stat.S_IMODE(os.stat(ipc[6:]).st_mode) == 0o600
    exchange(start(listener), start(Dialer([ipc])))
    assert stat.S_IMODE(os.stat(ipc[6:]).st_mode) == 0o600


@pytest.mark.parametrize(
    "address", ["tcp://localhost:0", "tcp://lo:*", "ipc://*", "ipc://@minispec-{pid}"]
)
@pytest.mark.skipif(sys.platform != "linux", reason="Linux's names")
def test_zeromqs_other_kinds_of_address(start, address):
    listener = Listener(address.format(pid=os.getpid()), allow_insecure=True)
    exchange(start(listener), start(Dialer([listener.address])))


@pytest.fixture
def hosts(monkeypatch):
    """Names for loopback, in place of DNS."""
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6")
    names, resolve = {"six.test": ["::1"], "localhost": ["::1", "127.0.0.1"]}, socket.getaddrinfo

    def getaddrinfo(host, *args, **options):
        numbers = names.get(host, [host])
        return [found for number in numbers for found in resolve(number, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


@pytest.mark.parametrize(
    ("host", "number"), [("six.test", "[::1]"), ("[::1]", "[::1]"), ("localhost", "127.0.0.1")]
)
def test_a_name_means_its_ipv4_address_or_else_its_ipv6_one(start, hosts, host, number):
    listener = Listener(f"tcp://{host}:*", allow_insecure=True)
    assert listener.address.startswith(f"tcp://{number}:")
    exchange(start(listener), start(Dialer([listener.address.replace(number, host)])))


def test_the_gate_is_asked_under_a_domain(tmp_path):
    with contextlib.closing(Listener(LOOPBACK, keys(tmp_path, "a secret"))) as listener:
        assert listener._router.zap_domain == b"minispec"


@pytest.mark.parametrize("over_ipc", [False, True])
def test_the_right_secret_is_never_doubted(start, tmp_path, ipc, over_ipc, caplog):
    """A drafter dials again and again while its target loads, and a probe looks at the port."""
    secret = keys(tmp_path, "right")
    loading = Listener(ipc if over_ipc else LOOPBACK, secret)
    dialer = Dialer([loading.address], secret)
    for _ in range(2 * transport.SUSPICIOUS_HANG_UPS):
        time.sleep(0.02)
        dialer.redial(dialer.routes[0])
    if not over_ipc:
        socket.create_connection(("127.0.0.1", loading.address.rpartition(":")[2])).close()
    target, drafter = start(loading), start(dialer)
    exchange(target, drafter)
    eventually(lambda: target.counts["disconnected"] >= transport.SUSPICIOUS_HANG_UPS)
    assert "secret" not in caplog.text
    assert not target.counts["handshake_failed"] and not drafter.counts["handshake_failed"]


def test_the_logs_use_a_drafters_name_and_keep_it_on_one_line(start, ipc, caplog):
    caplog.set_level(logging.INFO, "minispec")
    target = start(Listener(ipc), clock=stopped_clock)  # so no heartbeat finds it gone first
    drafter = start(Dialer([ipc]), Hello("same", 100, 100, name="gpu7:8001\n\x1b[2J"))
    only_peer(target), only_peer(drafter)
    drafter.close()
    start(Dialer([ipc]), Hello("other", 100, 100, name="odd"))
    eventually(lambda: "refused drafter 'odd': the tokenizers differ" in caplog.text)
    for event in ("connected", "left"):
        eventually(lambda event=event: rf"drafter 'gpu7:8001\n\x1b[2J' {event}" in caplog.messages)


def test_a_new_sender_in_each_hello_leaves_one_peer_and_a_short_log(start, dealer, ipc, caplog):
    caplog.set_level(logging.INFO, "minispec.net.link")
    now = [0.0]
    target = start(Listener(ipc), clock=lambda: now[0])
    caplog.clear()  # of the listener's own line
    dealer.connect(ipc)
    for number in range(500):
        dealer.send(messages.encode("anyone", Goodbye(f"{number}" + "\0" * 990)))
        dealer.send(messages.encode(str(number), HELLO))
    eventually(lambda: list(target.peers) == ["499"])
    assert len(caplog.messages) == logbook.LINES + 1 and "leaving them out" in caplog.text
    assert max(map(len, caplog.messages)) == logbook.LINE_CHARS
    now[0] += logbook.PERIOD_S
    dealer.send(messages.encode("later", HELLO))
    eventually(lambda: "drafter 'later' connected" in caplog.messages)


def test_a_drafter_beyond_the_limit_is_told_so_and_joins_when_one_leaves(start, ipc, caplog):
    target = start(Listener(ipc), clock=stopped_clock)
    with zmq.Context() as context:
        dealers = [context.socket(zmq.DEALER) for _ in range(link_module.MAX_DRAFTERS)]
        for number, dealer in enumerate(dealers):
            dealer.connect(ipc)
            dealer.send(messages.encode(str(number), HELLO))
        eventually(lambda: len(target.peers) == len(dealers))
        drafter = start(Dialer([ipc]))
        eventually(lambda: "refused by a target: 'the target has its limit of 64" in caplog.text)
        assert drafter.id not in target.peers
        dealers[0].send(messages.encode("0", Goodbye()))
        eventually(lambda: drafter.id in target.peers)
        context.destroy(0)


def replies_frame(draft, branches, count=None):
    """With `branches` full branches in each reply, and by default as many as the limit allows."""
    reply = {"session": 0, "round": 0, "guesses": [draft] * 64}
    encoded = msgspec.msgpack.encode(reply | {"branches": [[0, [draft] * 64]] * branches})
    count = count or (messages.MAX_MESSAGE_BYTES - 100) // len(encoded)
    body = {"type": "replies", "replies": [msgspec.Raw(encoded)] * count}
    return msgspec.msgpack.encode([1, "bulky", body])


def fan_frame(alternatives):
    fan = [[[1, 1000]] * 12, [[1000] * 12] * 8, [[1] * 12] * 8, alternatives]
    body = {"type": "replies", "replies": [{"session": 1, "round": 1, "fan": fan}] * 50}
    return msgspec.msgpack.encode([1, "bulky", body])


WITH_Q = [1000, list(range(1000, 1064)), [1 / 64] * 64, 0.5]


@pytest.mark.parametrize(
    "frame",
    [
        replies_frame([1], 0, 10),
        replies_frame([1], 30, 10),
        replies_frame([1000, [], [], 1, []], 1, 100),
        replies_frame(WITH_Q, 0, 3),
        replies_frame([1, [1] * 64, [0] * 64], 1, 10),
        replies_frame([1, [], [], 1, [[1, 0]] * 50], 1, 10),
        messages.encode("bulky", Replies([Reply(1000, 1000, start=1000)] * 3000)),
        messages.encode("bulky", Updates([Update(0, 0, 0, [1000] * 30_000, 1)])),
        messages.encode("bulky", Updates([Update(0, 0, 0, [], 1, Settings(1))] * 1000)),
        fan_frame([]),
        fan_frame([[[[1000, 0]] * 4] * 12] * 8),
    ],
    ids=range(11),
)
def test_a_message_takes_no_more_memory_than_it_is_counted_for(frame):
    tracemalloc.start()
    _, message = messages.decode(frame)
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(frame) < taken <= inbox.decoded_bytes(message, len(frame))


def test_an_idle_target_keeps_only_the_newest_of_the_largest_replies(start, dealer, ipc):
    target = start(Listener(ipc), clock=stopped_clock)
    dealer.connect(ipc)
    dealer.send(messages.encode("bulky", HELLO))
    frame = replies_frame(WITH_Q, 0)
    for _ in range(3):
        dealer.send(frame)
    eventually(lambda: target.counts["queue_full"])
    kept = target.receive()
    assert len(frame) > 15 * 2**20 and len(kept) == 2
    assert kept[0].message.replies[-1].guesses[-1] == Draft(*WITH_Q)


@pytest.mark.parametrize(
    "frame",
    [
        lambda: replies_frame([1], 256),
        lambda: replies_frame([1, [], [], 1, [[1, 0]] * 80_000], 0),
        lambda: replies_frame([1], 256)[:-1] + b"\xc1",
    ],
    ids=["many drafts", "one vast reply", "damaged at its end"],
)
def test_replies_that_would_take_a_gigabyte_are_never_decoded(start, dealer, ipc, frame):
    target, frame = start(Listener(ipc)), frame()
    dealer.connect(ipc)
    dealer.send(messages.encode("bulky", HELLO))
    only_peer(target)
    before = most = psutil.Process().memory_info().rss
    dealer.send(frame)
    while not target.counts["malformed"]:
        most = max(most, psutil.Process().memory_info().rss)
        assert not target.receive(0.01)
    assert most - before < 200 * 2**20


def test_a_message_of_several_frames_is_dropped_whole(start, dealer, ipc):
    target = start(Listener(ipc))
    dealer.connect(ipc)
    hello = messages.encode("pieces", HELLO)
    dealer.send_multipart([hello[:5], hello[5:]])
    dealer.send_multipart([hello, *[bytes(2**20)] * 20, hello])
    dealer.send(messages.encode("whole", HELLO))
    assert only_peer(target).id == "whole" and target.counts["malformed"] == 2


@pytest.mark.parametrize("sender", ["target", "drafter"])
def test_a_peer_that_does_not_read_holds_up_a_bounded_number_of_bytes(ipc, sender):
    with contextlib.closing(Listener(ipc)) as target, contextlib.closing(Dialer([ipc])) as drafter:
        [to_target] = drafter.routes
        eventually(lambda: not target.poll(0) and drafter.send(to_target, b"hi") == "sent")
        [(to_drafter, _)] = eventually(lambda: target.poll(0))
        writer, route, reader = (
            (target, to_drafter, drafter) if sender == "target" else (drafter, to_target, target)
        )
        frame, sent = bytes(8 * 2**20), 0
        while sent < transport.SEND_LARGE_BYTES // len(frame) + transport.RECEIVE_MESSAGES:
            sent += eventually(lambda: writer.send(route, frame) == "sent")
        sent += sum(writer.send(route, frame) == "sent" for _ in range(30))
        at_the_reader = (transport.RECEIVE_MESSAGES + 2) * len(frame)
        assert 0 <= sent * len(frame) - transport.SEND_LARGE_BYTES <= at_the_reader
        assert writer.send(route, b"a heartbeat") == "sent"
        for _ in range(sent):
            assert [len(each) for _, each in eventually(lambda: reader.poll(1))] == [len(frame)]
        eventually(lambda: writer.send(route, frame) == "sent")
