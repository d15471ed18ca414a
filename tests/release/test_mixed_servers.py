"""A released drafter serves today's target, and today's drafter a released target."""

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.engines import random_prompts
from tests.support.models import make_model, save_model
from tests.support.servers import Server, eventually, free_address

RELEASE = "94a1409"
ROOT = Path(__file__).resolve().parents[2]
[PROMPT] = random_prompts([12])
TOKENS = 32
LAYERS = 24

# Logs where minispec came from, and then runs the module named by its first argument.
LAUNCHER = """
import runpy, sys, minispec
print("imported", minispec.__file__, flush=True)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder with the released package."""
    if not shutil.which("git"):
        pytest.skip(f"git is needed to get the released code, commit {RELEASE}")
    command = ["git", "-C", ROOT, "archive", RELEASE, "minispec"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the released code, commit {RELEASE}; fetch its history")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="module")
def slow_target(tmp_path_factory):
    """The usual target with more layers, which add nothing but time, so that `auto` speculates."""
    usual, deep = make_model(), make_model(num_hidden_layers=LAYERS)
    for weight in deep.parameters():
        weight.data.zero_()
    deep.load_state_dict(usual.state_dict(), strict=False)
    return save_model(tmp_path_factory.mktemp("slow-target"), deep)


def start(source, role, model, *flags):
    launcher = ["-P", "-c", LAUNCHER, f"minispec.{role}"]  # -P: not from the working directory
    env = {**os.environ, "PYTHONPATH": str(source)}
    return Server(role, model, *flags, launcher=launcher, env=env)


def source_of(server):
    return Path(server.logged(r"imported (.+)\n")[1]).parents[1]


def tokens(answer):
    return answer["choices"][0]["token_ids"]


def accepts_drafts(server, settings, expected=None):
    """`auto` may rest the drafter for a whole answer, so callers wait for this to come true."""
    answer = server.complete(PROMPT, TOKENS, **settings)
    assert len(tokens(answer)) == TOKENS and expected in (None, tokens(answer)), settings
    return answer["speculation"]["accepted"]


def check_decoding(server):
    server.wait_for_drafters(1)
    for settings in (
        {"temperature": 0},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.95, "seed": 7},
        {"temperature": 0, "repetition_penalty": 1.2, "logit_bias": {"10": 2.5}},
        {"temperature": 0.8, "top_k": 1},  # unseeded, yet with only one possible output
    ):
        plain = server.complete(PROMPT, TOKENS, speculative=False, **settings)
        assert plain["speculation"]["drafted"] == 0
        eventually(functools.partial(accepts_drafts, server, settings, tokens(plain)))
    eventually(lambda: accepts_drafts(server, {"temperature": 0.8, "top_k": 20}))


@pytest.mark.parametrize("old", ["drafter", "target"])
def test_one_side_is_the_released_code(old, released, slow_target, drafter):
    target_source, drafter_source = (released, ROOT) if old == "target" else (ROOT, released)
    with contextlib.ExitStack() as stack:

        def serve(source, *words):
            servers[server := stack.enter_context(start(source, *words))] = source
            return server

        servers = {}
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # short, for a socket's path
        ipc, tcp = f"ipc://{folder}/link", free_address()
        big = (target_source, "target", slow_target, "--draft-timeout-ms=2000", "--draft-listen")
        over_ipc = serve(*big, ipc, "--spec-policy=auto")
        over_tcp = serve(*big, tcp, "--spec-policy=hybrid")
        serve(drafter_source, "draft", drafter, "--target", ipc, "--target", tcp)

        if old == "drafter":  # it is turned away, and joins by doing what the log says
            secret = over_tcp.logged(r"handshake.* is in (\S+): .*--cluster-secret-file")[1]
            assert secret == f"{os.environ['XDG_CONFIG_HOME']}/minispec/secret"
            assert over_tcp.metric("minispec:drafters") == 0
            serve(released, "draft", drafter, "--target", tcp, "--cluster-secret-file", secret)
        check_decoding(over_ipc)
        check_decoding(over_tcp)
        for server, source in servers.items():
            assert source_of(server) == source
            for cause in ("malformed", "refused"):
                assert server.metric("minispec:messages_dropped_total", cause=cause) == 0
