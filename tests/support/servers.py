"""Real servers in real processes, on loopback."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

ALWAYS_DRAFT = "--spec-policy=hybrid"  # auto rests a tiny drafter that is as slow as its target
PATIENCE_S = 120


def eventually(condition, timeout_s=PATIENCE_S):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return f"tcp://127.0.0.1:{taken.getsockname()[1]}"


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Client:
    """Talks to the server at `self.url`."""

    def __init__(self):
        self.http = httpx.Client(timeout=PATIENCE_S, trust_env=False, verify=False)

    def get(self, path):
        return self.http.get(self.url + path)

    def post(self, path="/v1/completions", **body):
        return self.http.post(self.url + path, content=json.dumps(body))

    def complete(self, prompt, max_tokens=40, **body):
        body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, **body}
        response = self.post(prompt=prompt, max_tokens=max_tokens, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, path="/v1/completions", **body):
        body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, **body}
        with self.http.stream("POST", self.url + path, json={**body, "stream": True}) as response:
            assert response.status_code == 200
            for line in filter(None, response.iter_lines()):
                assert line.startswith("data: ")
                if line != "data: [DONE]":
                    yield json.loads(line[6:])

    def metric(self, name, **labels):
        found = [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert found, f"no metric {name}"
        return sum(found)

    def wait_for_drafters(self, count):
        eventually(lambda: self.get("/health").json()["drafters"] == count)


class Server(Client):
    """Starts without waiting, so that several can load at once."""

    def __init__(self, role, model, *flags, launcher=None, env=None):
        super().__init__()
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        exact = ["--dtype=float32", "--device=cpu", "--threads=1", "--port=0"]
        launcher = launcher or ["-m", f"minispec.{role}"]
        command = [sys.executable, *launcher, "--model", model, *exact, *map(str, flags)]
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=env)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def logged(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return eventually(found)

    @property
    def url(self):
        return self.logged(r"serving at (\S+)")[1]

    def cap_memory(self, size=6 * 10**9):
        psutil.Process(self.process.pid).rlimit(psutil.RLIMIT_DATA, (size, size))

    def resident_mb(self):
        """With its children."""
        process, total = psutil.Process(self.process.pid), 0
        for each in (process, *process.children()):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += each.memory_info().rss
        return total / 1e6

    def signal(self, number):
        self.process.send_signal(number)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    child.kill()
        self.signal(signal.SIGKILL)
        self.process.wait()
        self.http.close()
        self._log.close()
