"""Send the heaviest requests, alone and eight at once, while another client's stream is watched.

The server is this tool's own, on loopback and under a memory cap. Its device is simulated, so
what is measured is the server's own cost. Run from the repository's root, on Linux:

    python -m tools.heavy_requests [--only WORDS] [--copies 1 8]
"""

import argparse
import contextlib
import http.client
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import psutil

from tests.support.models import TEMPLATE, save_model
from tests.support.servers import Server, eventually
from tools.heavy_cases import CASES, CONTEXT, NUMBERS, TEXT, VOCAB, form

MAX_PAUSE_S = 1.0
MAX_ADDED_MB = 500
CROWD_S = 4.0  # after which eight clients leave, answered or not
READ_MIB = 8  # of an answer, which may be 400 MB; the rest would be written in the same way
SETTLED_BYTES = 10**7  # the watched stream's own claim is less
SHARING = "a new grammar from the same address"  # which waits for its own client's short trials
FAILURES = (b'data: {"error"', b"event: error", b'"error":{')  # within a stream
FLAGS = ["--simulated-pass-ms=1:5", "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
TOOLS_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson(indent=tool_indent or none) }}\n{% endfor %}"
    "{% for m in messages %}{% if ends_turns %}{{ eos_token }}{% endif %}{{ separator }}"
    "{% for call in m.tool_calls or [] %}{{ call | tojson }}\n{% endfor %}{% endfor %}"
)


class Watch:
    """Follows one long stream, and the server's memory."""

    def __init__(self, server):
        self.server = server
        self.reset()
        self._process = psutil.Process(server.process.pid)
        self.last = None  # when the last chunk came: the time, and the server's CPU time
        for follow in (self._follow_stream, self._follow_memory):
            threading.Thread(target=follow, daemon=True).start()
        eventually(lambda: self.last)

    def resident_mb(self):
        """With all its descendants, since a grammar's trial runs in a child's fork."""
        total = 0
        for each in (self._process, *self._process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += each.memory_info().rss
        return total / 1e6

    def reset(self):
        self.pause_s = self.pause_cpu_s = self.peak_mb = 0.0

    def catch_up(self):
        """Waits for a chunk, so that a pause that is still going on is counted."""
        before = self.last
        eventually(lambda: self.last != before)

    def _follow_stream(self):
        with contextlib.suppress(httpx.TransportError):
            for _ in self.server.stream(prompt="Hi", max_tokens=CONTEXT - 10):
                now = time.monotonic(), sum(self._process.cpu_times()[:2])
                then, self.last = self.last or now, now
                self.pause_s = max(self.pause_s, now[0] - then[0])
                self.pause_cpu_s = max(self.pause_cpu_s, now[1] - then[1])

    def _follow_memory(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            while True:
                resident_mb = self.resident_mb()
                self.peak_mb = max(self.peak_mb, resident_mb)
                time.sleep(0.02)


def send(address, message, reads, patience_s):
    """The answer's status, or None if the client left first; and the answer's first bytes."""
    with socket.create_connection(address) as connection:
        leave = threading.Timer(patience_s, connection.shutdown, [socket.SHUT_RDWR])
        leave.start()
        try:
            connection.sendall(message)
            if not reads:
                leave.join()
                return None, b""
            with http.client.HTTPResponse(connection) as response:
                response.begin()
                start = end = response.read(200)
                for _ in range(READ_MIB):
                    end = end[-500:] + response.read(2**20)
            if response.status == 200 and any(mark in end[-500:] for mark in FAILURES):
                return 500, end[-500:]
            return response.status, start
        except (OSError, ValueError, http.client.HTTPException):
            if leave.finished.wait(0.05):
                return None, b""
            raise
        finally:
            leave.cancel()


def time_grammars(server):
    """The seconds that a known and a new grammar take, from another address and from the same."""
    taken_s = {}
    for who, headers in (("another", {"X-Forwarded-For": "another"}), ("the same", {})):
        for kind, word in (("known", "known"), ("new", f"new {next(NUMBERS)}")):
            body, started_s = form(choice=[word]), time.monotonic()
            server.http.post(server.url + TEXT, json=body, headers=headers).raise_for_status()
            taken_s[f"a {kind} grammar from {who} address"] = time.monotonic() - started_s
    return taken_s


def run(server, watch, case, copies):
    """Prints a row, and returns what is wrong with it."""
    url, count = httpx.URL(server.url), max(copies, case.copies)
    messages = [case.message() for _ in range(case.copies)] * count
    patience_s = case.leaves_after_s or (CROWD_S if copies > 1 else 300)
    address, reads = (url.host, url.port), case.status is not None
    waits_s = Counter()
    if case.beside_grammars:
        time_grammars(server)  # so that one is known
    time.sleep(0.5)  # the server returns the last case's memory, which this one could reuse unseen
    watch.catch_up()
    watch.reset()
    started_s, before_mb = time.monotonic(), watch.resident_mb()
    with ThreadPoolExecutor(count) as pool:
        sent = [pool.submit(send, address, each, reads, patience_s) for each in messages[:count]]
        while case.beside_grammars and wait(sent, timeout=0.1).not_done:
            waits_s |= Counter(time_grammars(server))  # keeps the longest of each
    answers = [each.result() for each in sent]
    eventually(lambda: server.metric("minispec:request_memory_bytes") < SETTLED_BYTES)
    watch.catch_up()
    elapsed_s, added_mb = time.monotonic() - started_s, max(0, watch.peak_mb - before_mb)

    allowed = {case.status} if count == 1 else {case.status, 429, None}
    faults = [f"{status}: {start}" for status, start in set(answers) if status not in allowed]
    if watch.pause_s >= MAX_PAUSE_S:
        faults.append("a long pause")
    if any(seconds >= MAX_PAUSE_S for name, seconds in waits_s.items() if name != SHARING):
        faults.append("a grammar waits")
    if copies == 1 and added_mb > MAX_ADDED_MB:
        faults.append("too much memory")
    statuses = Counter(str(status or "left") for status, _ in answers)
    print(
        f"{case.name:56}{count:3}{elapsed_s:7.1f}{watch.pause_s:7.2f}{watch.pause_cpu_s:7.2f}"
        f"{before_mb:7.0f}{added_mb:7.0f}  {' '.join(sorted(statuses))}  {'; '.join(faults[:2])}",
        flush=True,
    )
    for name, seconds in waits_s.items():
        print(f"    {name} took at most {seconds:.2f} s")
    return faults, watch.pause_s, added_mb


def run_all(folder, flags, cases, all_copies):
    """On one server. Returns how many rows failed."""
    failed = 0
    with Server("target", folder, *FLAGS, *flags) as server:
        server.cap_memory()
        watch = Watch(server)
        print(
            f"{' '.join(flags):56}{'n':>3}{'s':>7}{'pause':>7}{'cpu':>7}{'MB':>7}{'+MB':>7}  status"
        )
        for copies in all_copies:
            rows = [run(server, watch, case, copies) for case in cases]
            faults, pauses_s, added_mb = zip(*rows, strict=True)
            failed += sum(map(bool, faults))
            print(f"{copies} at once: at most {max(pauses_s):.2f} s and {max(added_mb):.0f} MB\n")
        assert "Traceback" not in server.log, server.log
        print(f"At the end it holds {watch.resident_mb():.0f} MB.\n")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--only", nargs="+", default=[""], help="cases whose names hold one of these"
    )
    parser.add_argument("--copies", nargs="+", type=int, default=[1, 8], help="to send at once")
    args = parser.parse_args()
    cases = [case for case in CASES if any(words in case.name for words in args.only)]
    if not cases:
        parser.error("--only matches no case of tools/heavy_cases.py")
    failed = 0
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, vocab_size=VOCAB, max_position_embeddings=CONTEXT)
        Path(folder, "chat_template.jinja").write_text(TOOLS_TEMPLATE + TEMPLATE)
        print("The pause is the stream's longest; cpu is the most that the server used in one.")
        for flags in dict.fromkeys(case.flags for case in cases):
            alike = [case for case in cases if case.flags == flags]
            failed += run_all(folder, flags, alike, args.copies)
    print(f"{failed} rows failed.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
