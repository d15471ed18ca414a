"""Signals at the worst moments, in small processes that load no model."""

import os
import signal
import subprocess
import sys
import tempfile

import pytest

from tests.support.servers import PATIENCE_S, eventually, has_ended

HALF_STARTED = """
import ctypes, signal, subprocess, sys, time
from minispec.engine.children import scratch_folder
from minispec.net.transport import Listener
from minispec.server.signals import Signals

signals = Signals()
signals.can_drain = {can_drain}
signals.watch()
listener = Listener("ipc://link")
(scratch_folder() / "store").touch()
child = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
child.send_signal(signal.SIGSTOP)
print(child.pid, flush=True)
if signals.can_drain:
    print(signals.first.wait(), flush=True)
{then}
"""
SWALLOW_ERRORS = """
while True:
    try:
        time.sleep(1)
    except BaseException:
        pass
"""
HANG_IN_C = """
mutex, lock = ctypes.create_string_buffer(64), ctypes.CDLL(None).pthread_mutex_lock
lock(mutex), print("stuck", flush=True), lock(mutex)
"""


@pytest.mark.parametrize(
    ("can_drain", "then", "number"),
    [
        (False, SWALLOW_ERRORS, signal.SIGINT),
        (False, HANG_IN_C, signal.SIGTERM),
        (True, HANG_IN_C, signal.SIGINT),
    ],
    ids=["loading", "loading inside C", "draining inside C"],
)
def test_a_signal_that_cannot_drain_ends_the_process_and_leaves_nothing(can_drain, then, number):
    script = HALF_STARTED.format(can_drain=can_drain, then=then)
    with tempfile.TemporaryDirectory() as folder:
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = {**os.environ, "TMPDIR": folder, "PYTHONPATH": paths}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", script]
        with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:
            try:
                child = int(process.stdout.readline())
                assert len(os.listdir(folder)) == 2
                if can_drain:
                    process.send_signal(number)
                    assert process.stdout.readline() == "True\n"
                if then == HANG_IN_C:
                    assert process.stdout.readline() == "stuck\n"
                process.send_signal(number)
                assert process.wait(PATIENCE_S) == 0
            finally:
                process.kill()
            eventually(lambda: has_ended(child))
            assert process.stderr.read() == "" and os.listdir(folder) == []
