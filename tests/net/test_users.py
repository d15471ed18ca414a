"""Two users of one machine, in real processes."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys

import pytest
import transformers

from minispec.net.link import Link
from minispec.net.messages import Hello
from minispec.net.transport import Dialer, Listener
from tests.support.engines import random_prompts
from tests.support.servers import ALWAYS_DRAFT, Server, eventually, free_address

[PROMPT] = random_prompts([12])
needs_root = pytest.mark.skipif(os.geteuid(), reason="only root can act as another user")

# It changes its user after the imports, as `nobody` may be unable to read this Python's files.
STRANGER = """
import os, sys, msgspec, zmq
role, address, tokenizer = sys.argv[1:]
hello = {"type": "hello", "tokenizer": tokenizer, "vocab_size": 1000, "max_model_len": 1000}
hello = msgspec.msgpack.encode([1, "stranger", hello])
os.setgroups([]); os.setgid(65534); os.setuid(65534)
context = zmq.Context()
if role == "target":
    router = context.socket(zmq.ROUTER)
    router.bind(address)
    print("listening", flush=True)
    while True:
        route, frame = router.recv_multipart()
        print(msgspec.msgpack.decode(frame), flush=True)
        router.send_multipart([route, hello])
while True:
    with context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.sndtimeo, dealer.rcvtimeo = 0, 1000, 1000
        dealer.connect(address)
        try:
            while True:
                dealer.send(hello)
                print(msgspec.msgpack.decode(dealer.recv()), flush=True)
        except zmq.Again:
            pass
"""


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def stranger(stack, tmp_path):
    """Starts another user's end of the link, and returns a function that says what it was sent."""

    def start(role, address, tokenizer):
        output = stack.enter_context((tmp_path / "heard").open("w"))
        command = [sys.executable, "-c", STRANGER, role, address, tokenizer]
        stack.callback(stack.enter_context(subprocess.Popen(command, stdout=output)).kill)
        return (tmp_path / "heard").read_text

    return start


def fingerprint(model):
    vocabulary = transformers.AutoTokenizer.from_pretrained(model).get_vocab()
    return hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode()).hexdigest()[:16]


@pytest.mark.parametrize("flags", [[], ["--allow-insecure-draft-link"]], ids=["default", "open"])
def test_its_own_user_drafts_with_no_flag_and_another_only_if_the_link_is_open(
    stack, stranger, tmp_path, monkeypatch, target, drafter, flags
):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))  # both start with no secret made yet
    address, patient = free_address(), "--draft-timeout-ms=2000"
    big = Server("target", target, "--draft-listen", address, ALWAYS_DRAFT, patient, *flags)
    with big, Server("draft", drafter, "--target", address) as small:
        big.wait_for_drafters(1)
        eventually(lambda: big.complete(PROMPT)["speculation"]["accepted"])
        assert "handshake" not in small.log
        if os.geteuid():
            pytest.skip("only root can act as another user; the rest has passed")
        small.process.terminate()
        big.wait_for_drafters(0)

        heard = stranger("drafter", address, fingerprint(target))
        if flags:
            big.wait_for_drafters(1)
            big.complete(PROMPT, 2)
            eventually(lambda: str(PROMPT)[:-1] in heard())
        else:
            eventually(lambda: heard() or "handshake" in big.log)
            big.complete(PROMPT)
            assert not heard() and big.get("/health").json()["drafters"] == 0
            big.logged(f"handshake.*{tmp_path}/minispec/secret.*--cluster-secret-file")


def start_link(stack, end):
    link = stack.enter_context(contextlib.closing(Link(end, lambda _: Hello("same", 100, 100))))
    link.start()
    return link


@needs_root
@pytest.mark.parametrize("after_its_own", [False, True])
def test_a_drafter_serves_another_users_listener_only_if_told_to(stack, stranger, after_its_own):
    address = free_address()
    drafter = start_link(stack, Dialer([address]))
    if after_its_own:  # which it has joined in the clear
        own = start_link(stack, Listener(address, allow_insecure=True))
        eventually(lambda: drafter.peers)
        own.close()
        eventually(lambda: not drafter.peers)
    heard = stranger("target", address, "same")
    eventually(lambda: drafter.counts["handshake_failed"] or "hello" in heard())
    assert heard() == "listening\n" and not drafter.peers
    told = start_link(stack, Dialer([address], allow_insecure=True))
    eventually(lambda: told.peers)
