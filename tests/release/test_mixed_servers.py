"""A released drafter serves today's target, and today's drafter a released target."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.engines import random_prompts
from tests.support.models import make_model, save_model
from tests.support.servers import Server

RELEASE = "c7c0297"
ROOT = Path(__file__).resolve().parents[2]
POLICIES = ("hybrid", "auto")
[PROMPT] = random_prompts([12])
TOKENS = 32
LAYERS = 24
ATTEMPTS = 20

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


def answers_until_drafts_are_accepted(server, settings):
    """On a busy machine `auto` may rest the drafter, but it tries again every few dozen rounds."""
    for _ in range(ATTEMPTS):
        answer = server.complete(PROMPT, TOKENS, **settings)
        yield answer
        if answer["speculation"]["accepted"]:
            return
    pytest.fail(f"no draft was accepted with {settings}:\n{server.log}")


def check_decoding(server):
    for settings in (
        {"temperature": 0},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.95, "seed": 7},
        {"temperature": 0, "repetition_penalty": 1.2, "logit_bias": {"10": 2.5}},
        {"temperature": 0.8, "top_k": 1},  # unseeded, yet with only one possible output
    ):
        plain = server.complete(PROMPT, TOKENS, speculative=False, **settings)
        assert plain["speculation"]["drafted"] == 0
        for answer in answers_until_drafts_are_accepted(server, settings):
            assert tokens(answer) == tokens(plain), settings
    for answer in answers_until_drafts_are_accepted(server, {"temperature": 0.8, "top_k": 20}):
        assert len(tokens(answer)) == TOKENS


@pytest.mark.parametrize("old", ["drafter", "target"])
def test_one_side_is_the_released_code(old, released, slow_target, drafter):
    target_source, drafter_source = (released, ROOT) if old == "target" else (ROOT, released)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # short, for a socket's path
        targets, addresses = [], []
        for policy in POLICIES:
            address = f"ipc://{folder}/{policy}"
            flags = ["--draft-listen", address, "--spec-policy", policy, "--draft-timeout-ms=2000"]
            big = start(target_source, "target", slow_target, *flags)
            targets.append(stack.enter_context(big))
            addresses.append(f"--target={address}")
        small = stack.enter_context(start(drafter_source, "draft", drafter, *addresses))

        assert source_of(small) == drafter_source
        for big in targets:
            assert source_of(big) == target_source
            big.wait_for_drafters(1)
            check_decoding(big)
        for server in (*targets, small):
            for cause in ("malformed", "refused"):
                assert server.metric("minispec:messages_dropped_total", cause=cause) == 0
