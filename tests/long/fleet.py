"""Four targets and four drafters on simulated devices serve requests, and restart in turn.

It fails if a valid request does, unless a draining server refused it; if a token differs from
plain decoding's; or if memory grows. Each target has its own loopback address, and a new one after
each restart, which the drafters find under one name. Run from the repository's root, on Linux:

    python -m tests.long.fleet [--minutes 20] [--streams 2] [--restart-s 30]
"""

import argparse
import contextlib
import itertools
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.long.load_test import check_nothing_is_left
from tests.long.soak import MODEL, is_flat
from tests.support.servers import PATIENCE_S, Server, eventually, free_address

SIZE = 4
SIZES = ["--num-kv-blocks=256", "--max-num-seqs=16"]
PASSES = {"target": "--simulated-pass-ms=1:150,256:170", "draft": "--simulated-pass-ms=1:20,256:30"}
CASES = 200

# A drafter whose DNS is a file: the one name has the numbers that are listed there.
WITH_DNS = """
import pathlib, runpy, socket

def getaddrinfo(host, *args, resolve=socket.getaddrinfo, **options):
    numbers = pathlib.Path({file!r}).read_text().split() if host == "targets.test" else [host]
    return [found for number in numbers for found in resolve(number, *args, **options)]

socket.getaddrinfo = getaddrinfo
runpy.run_module("minispec.draft", run_name="__main__")
"""


def make_cases():
    """Requests with plain decoding's tokens. The heat makes every seed's tokens different."""
    rng = random.Random(0)
    with Server("target", MODEL, "--simulated-pass-ms=1:0.1") as plain:
        for seed in range(CASES):
            body = {"prompt": rng.choices(range(3, 264), k=rng.randint(8, 200)), "seed": seed}
            body |= {"max_tokens": rng.randint(8, 48), "temperature": 8}
            yield body, plain.complete(**body)["choices"][0]["token_ids"]


class Fleet:
    def __init__(self, folder):
        self.dns, secret = folder / "dns", folder / "secret"
        secret.write_text("the fleet's")
        self.flags = [*SIZES, f"--cluster-secret-file={secret}"]
        self.port = free_address().rpartition(":")[2]
        self.numbers = {}  # of the targets
        self.unused = (f"127.0.{n // 200}.{n % 200 + 2}" for n in itertools.count())
        self.servers = {}  # by role and slot
        self.ready = {}  # their URLs, or None during a restart
        self.over = threading.Event()

    def start(self, role, slot):
        launcher = None
        if role == "target":
            self.numbers[slot] = number = next(self.unused)
            self.dns.with_suffix(".new").write_text(" ".join(self.numbers.values()))
            self.dns.with_suffix(".new").replace(self.dns)
            flags = [f"--draft-listen=tcp://{number}:{self.port}"]
        else:
            flags = [f"--target=tcp://targets.test:{self.port}", "--synthetic-acceptance=0.8"]
            launcher = ["-c", WITH_DNS.format(file=str(self.dns))]
        server = Server(role, MODEL, PASSES[role], *self.flags, *flags, launcher=launcher)
        self.servers[role, slot] = server
        self.ready[role, slot] = server.url

    def wait_until_joined(self):
        for (role, _), server in self.servers.items():
            peers = "drafters" if role == "target" else "targets"
            eventually(lambda s=server, peers=peers: s.get("/health").json()[peers] == SIZE)

    def restart(self, role, slot):
        """Its clients learn of it as a load balancer would: by a 503 or a closed port."""
        server = self.servers[role, slot]
        self.ready[role, slot] = None
        server.signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE_S) == 0 and "Traceback" not in server.log, server.log
        server.__exit__()
        self.start(role, slot)
        self.wait_until_joined()

    def ask(self, key, cases, seed):
        rng, url, counts = random.Random(seed), self.ready[key], Counter()
        options = {"ignore_eos": True, "return_token_ids": True}
        with httpx.Client(timeout=PATIENCE_S, trust_env=False) as http:
            while not self.over.is_set():
                ready, (body, expected) = self.ready[key], rng.choice(cases)
                url = ready or url
                try:
                    # No connection is reused, so none can be closed under a request on its way.
                    answer = http.post(
                        f"{url}/v1/completions",
                        json=body | options,
                        headers={"Connection": "close"},
                    )
                except httpx.TransportError:
                    if ready:  # else the port may have closed
                        raise
                    answer = None
                if answer is None or answer.json().get("status") == "draining":
                    assert self.ready[key] != url, f"{key} refuses, and was never told to drain"
                    counts["refused while restarting"] += 1
                    self.over.wait(1)
                    continue
                assert answer.is_success, answer.text
                assert answer.json()["choices"][0]["token_ids"] == expected, body
                counts[f"right at a {key[0]}"] += 1
                counts["accepted drafts"] += answer.json()["speculation"]["accepted"]
                self.over.wait(3 if key[0] == "draft" else 0)
        return counts

    def close(self):
        for server in self.servers.values():
            server.__exit__()


def roll(fleet, minutes, restart_s, clients):
    """Returns the memory of each role's largest server, before each restart.

    A restart would hide a leak, so only the first round includes the last server of each role.
    """
    sizes_mb, until_s = defaultdict(list), time.monotonic() + 60 * minutes
    everyone = [(role, slot) for slot in range(SIZE) for role in PASSES]
    order = itertools.chain(reversed(everyone), itertools.cycle(everyone[: -len(PASSES)]))
    for count, key in enumerate(order):
        due_s = time.monotonic() + restart_s
        for role in PASSES:
            servers = [fleet.servers[role, slot] for slot in range(SIZE)]
            sizes_mb[role].append(max(server.resident_mb() for server in servers))
        if time.monotonic() > until_s or any(client.done() for client in clients):
            print(f"{count} restarts")
            break
        fleet.restart(*key)
        print(f"restarted {key}; MB: {[round(each[-1]) for each in sizes_mb.values()]}", flush=True)
        time.sleep(max(0, min(due_s, until_s) - time.monotonic()))
    return sizes_mb


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--streams", type=int, default=2, help="at each target")
    parser.add_argument("--restart-s", type=float, default=30, help="from one to the next")
    args = parser.parse_args()
    cases = list(make_cases())
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Fleet(Path(name))) as fleet:
        for role, slot in itertools.product(PASSES, range(SIZE)):
            fleet.start(role, slot)
        fleet.wait_until_joined()
        keys = [key for key in fleet.servers for _ in range(args.streams if "target" in key else 1)]
        with ThreadPoolExecutor(len(keys)) as pool:
            clients = [pool.submit(fleet.ask, key, cases, seed) for seed, key in enumerate(keys)]
            try:
                sizes_mb = roll(fleet, args.minutes, args.restart_s, clients)
            finally:
                fleet.over.set()
        tally = sum((client.result() for client in clients), Counter())
        print(dict(tally))
        assert tally["accepted drafts"]
        check_nothing_is_left(*fleet.servers.values())
    flat = [is_flat(f"the largest {role}", sizes) for role, sizes in sizes_mb.items()]
    sys.exit(0 if all(flat) else "memory grew")


if __name__ == "__main__":
    main()
