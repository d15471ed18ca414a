"""Real processes are killed, frozen, restarted and drained."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.engines import random_prompts
from tests.support.models import reference_greedy
from tests.support.servers import ALWAYS_DRAFT, PATIENCE_S, Server, eventually, has_ended

[PROMPT] = random_prompts([12])
COUNT = 600


@pytest.fixture(scope="module")
def expected(target):
    return reference_greedy(target, PROMPT, COUNT)


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Server(*args, **options))


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # short enough for a socket's path
        yield name


def interrupted(server, action):
    """The tokens of a stream in whose middle `action` happens."""
    tokens = []
    for index, chunk in enumerate(server.stream(prompt=PROMPT, max_tokens=COUNT)):
        tokens += chunk["choices"][0]["token_ids"]
        if index == 3:
            action()
    return tokens


def drafts_again(server):
    eventually(lambda: server.complete(PROMPT)["speculation"]["accepted"] > 5)


def test_either_server_is_frozen_killed_and_restarted(start, folder, target, drafter, expected):
    address = f"ipc://{folder}/link"
    target_args = (
        "target",
        target,
        "--draft-listen",
        address,
        "--breaker-cooldown=0.2",
        ALWAYS_DRAFT,
    )
    small, big = start("draft", drafter, "--target", address), start(*target_args)
    drafts_again(big)

    assert interrupted(big, lambda: small.signal(signal.SIGSTOP)) == expected
    big.wait_for_drafters(0)
    assert big.metric("minispec:events_total", event="breaker_trips") >= 1
    small.signal(signal.SIGCONT)
    drafts_again(big)

    def freeze_the_target():
        big.signal(signal.SIGSTOP)
        eventually(
            lambda: small.metric("minispec:targets") == small.metric("minispec:sessions") == 0
        )
        big.signal(signal.SIGCONT)

    assert interrupted(big, freeze_the_target) == expected
    drafts_again(big)

    assert interrupted(big, lambda: small.signal(signal.SIGKILL)) == expected
    small = start("draft", drafter, "--target", address)
    drafts_again(big)

    stream = big.stream(prompt=PROMPT, max_tokens=COUNT, n=8)
    next(stream)
    eventually(lambda: small.metric("minispec:sessions"))
    big.signal(signal.SIGKILL)
    big = start(*target_args)
    eventually(lambda: small.metric("vllm:kv_cache_usage_perc") == 0)
    drafts_again(big)

    small.signal(signal.SIGSTOP)
    big.signal(signal.SIGTERM)
    assert big.process.wait(PATIENCE_S) == 0 and not os.listdir(folder)


def test_two_targets_two_drafters_and_a_wrong_secret(start, tmp_path, target, drafter, expected):
    for name in ("right", "wrong"):
        (tmp_path / name).write_text(f"the {name} secret")
    right, wrong = (f"--cluster-secret-file={tmp_path / name}" for name in ("right", "wrong"))
    patient = "--draft-timeout-ms=2000"  # five servers share the cores
    flags = ["--draft-listen=tcp://127.0.0.1:*", right, ALWAYS_DRAFT, patient]
    bigs = [start("target", target, *flags) for _ in "ab"]
    addresses = ["--target=" + big.logged(r"connect at (\S+)")[1] for big in bigs]
    *smalls, intruder = (start("draft", drafter, *addresses, key) for key in (right, right, wrong))
    for server in (*bigs, intruder):
        server.logged("same cluster secret")
    for big in bigs:
        big.wait_for_drafters(2)
    with ThreadPoolExecutor() as pool:
        for answer in pool.map(lambda big: big.complete([PROMPT] * 4, 60), bigs):
            assert [choice["token_ids"] for choice in answer["choices"]] == [expected[:60]] * 4
            assert answer["speculation"]["accepted"] > 0
    assert all(small.metric("minispec:events_total", event="guesses") for small in smalls)
    assert intruder.metric("minispec:targets") == 0

    own = smalls[0].stream(prompt=PROMPT, max_tokens=COUNT)
    next(own)
    assert interrupted(bigs[0], lambda: smalls[0].signal(signal.SIGTERM)) == expected
    assert list(own)[-1]["choices"][0]["finish_reason"] == "length"
    assert smalls[0].process.wait(PATIENCE_S) == 0
    for big in bigs:
        big.wait_for_drafters(1)
        drafts_again(big)


def test_sigterm_drains_and_leaves_nothing_behind(start, folder, target, drafter, expected):
    flags = ("--spec-method=remote", "--draft-model", drafter)
    server = start("target", target, *flags, env={**os.environ, "TMPDIR": folder})
    assert server.get("/health").json()["drafters"] == 1
    [child] = psutil.Process(server.process.pid).children()
    assert interrupted(server, lambda: server.signal(signal.SIGTERM)) == expected
    assert server.process.wait(PATIENCE_S) == 0
    assert not child.is_running() and not [n for n in os.listdir(folder) if "minispec" in n]


def test_a_second_signal_ends_a_server_whose_rank_is_frozen(start, folder, target):
    flags = ["--tensor-parallel-size=2", f"--draft-listen=ipc://{folder}/link"]
    flags.append("--drain-timeout-s=86400")  # so only the second signal ends it without an error
    server = start("target", target, *flags, env={**os.environ, "TMPDIR": folder})
    stream = server.stream(prompt=PROMPT, max_tokens=1000)
    next(stream)
    [rank] = psutil.Process(server.process.pid).children()
    rank.suspend()
    server.signal(signal.SIGTERM)
    eventually(lambda: server.get("/health").json()["status"] == "draining")
    server.signal(signal.SIGINT)
    assert server.process.wait(PATIENCE_S) == 0
    eventually(lambda: has_ended(rank.pid))
    assert not [name for name in os.listdir(folder) if "minispec" in name or name == "link"]
    assert "Traceback" not in server.log


BREAK_THE_ENGINE = """
import runpy
from minispec.engine.runner.runner import Runner

def forward(self, batch, sound=Runner.forward):
    if batch.spans[0].end < 30:
        return sound(self, batch)
    open({cue!r}).read(1)
    1 / 0

Runner.forward = forward
runpy.run_module("minispec.target", run_name="__main__")
"""


def test_when_the_engine_dies_requests_get_an_error_and_the_process_fails(start, target, tmp_path):
    cue = tmp_path / "break"
    os.mkfifo(cue)
    server = start("target", target, launcher=["-c", BREAK_THE_ENGINE.format(cue=str(cue))])
    stream = server.stream(prompt=PROMPT, max_tokens=100)
    assert next(stream)["choices"][0]["token_ids"]
    with cue.open("r+b", buffering=0) as pipe:  # a reader too, so that opening waits for nobody
        pipe.write(b"!")
        assert list(stream)[-1]["error"]["message"] == "the engine has died"
    assert server.process.wait(PATIENCE_S) == 1 and "ZeroDivisionError" in server.log


@pytest.mark.parametrize(
    ("role", "flags", "cause"),
    [
        ("target", ["--max-num-seqs=0"], "--max-num-seqs must be"),
        ("target", ["--dtype=int3"], "--dtype"),
        ("target", ["--turbo"], "--turbo"),
        ("target", ["--spec-method=remote"], "needs an address"),
        ("draft", ["--context-keep-ratio=2"], "--context-keep-ratio must be"),
        ("target", ["--port=0"], "model_type 'gpt2' is not supported"),
        ("draft", ["--port={taken}"], "cannot serve at"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, role, flags, cause):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(taken=taken.getsockname()[1]) for flag in flags]
        command = [sys.executable, "-m", f"minispec.{role}", "--model", tmp_path, *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    [line] = done.stderr.splitlines()
    assert done.returncode != 0 and cause in line
