"""Keep hundreds of streams going on simulated devices, with cancels and a drafter that restarts.

Fails if a valid request does, or if memory grows. A second drafter is never restarted, so that
a leak in it would show. Run from the repository's root, on Linux:

    python -m tests.long.soak [--minutes 20] [--streams 512]
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from minispec.engine.runner.simulated import PREFERRED_TOKEN
from tests.long.load_test import check_nothing_is_left, flood
from tests.support.servers import PATIENCE_S, Server

MODEL = str(Path(__file__).parents[2] / "tools" / "configs" / "simulated")
TARGET = ["--simulated-pass-ms=1:20,256:25,1024:94"]
DRAFTER = ["--simulated-pass-ms=1:2,128:4", "--synthetic-acceptance=0.8"]
RESTART_S = 60
SAMPLE_S = 2
FLAT = 0.02  # the most that the last quarter of a run may hold over its second quarter


def cases(until_s):
    """No two prompts are alike, so the prefix caches keep turning over."""
    rng = random.Random(0)
    while time.monotonic() < until_s:
        prompt = rng.choices(range(3, 264), k=rng.randint(8, 200))
        yield prompt, [PREFERRED_TOKEN] * rng.randint(8, 120)


async def restart(start_drafter, victim, guesses):
    """By turns it is killed and drained. `guesses` gets what each of its lives has drafted."""
    for number in itertools.cycle((signal.SIGKILL, signal.SIGTERM)):
        await asyncio.sleep(RESTART_S)
        count = await asyncio.to_thread(victim.metric, "minispec:events_total", event="guesses")
        guesses.append(round(count))
        victim.signal(number)
        status = await asyncio.to_thread(victim.process.wait, PATIENCE_S)
        assert status in (0, -signal.SIGKILL) and "Traceback" not in victim.log, victim.log
        victim = start_drafter()


async def sample(servers, sizes_mb):
    started_s, printed = time.monotonic(), 0
    while True:
        await asyncio.sleep(SAMPLE_S)
        for name, server in servers.items():
            sizes_mb[name].append(server.resident_mb())
        if (minute := int(time.monotonic() - started_s) // 60) > printed:
            printed = minute
            held = ", ".join(f"{name} {sizes[-1]:.0f} MB" for name, sizes in sizes_mb.items())
            print(f"minute {minute}: {held}", flush=True)


async def soak(servers, start_drafter, victim, minutes, streams):
    sizes_mb, guesses = {name: [] for name in servers}, []
    async with asyncio.TaskGroup() as group:
        chores = [restart(start_drafter, victim, guesses), sample(servers, sizes_mb)]
        tasks = [group.create_task(chore) for chore in chores]
        print(await flood(servers["target"].url, cases(time.monotonic() + 60 * minutes), streams))
        for task in tasks:
            task.cancel()
    print(f"{len(guesses)} restarts; that drafter's guesses in each life: {guesses}")
    return sizes_mb


def is_flat(name, sizes_mb):
    quarter = max(1, len(sizes_mb) // 4)
    early, late = map(statistics.median, (sizes_mb[quarter : 2 * quarter], sizes_mb[-quarter:]))
    print(f"{name}: {early:.1f} MB in the second quarter, {late:.1f} MB in the last")
    return late <= early * (1 + FLAT)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--streams", type=int, default=512)
    parser.add_argument("--policy", default="hybrid", help="auto would rest under such a load")
    args = parser.parse_args()
    sizes = [f"--max-num-seqs={args.streams}", f"--num-kv-blocks={24 * args.streams}"]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        address = f"ipc://{folder}/link"

        def start(role, *flags):
            server = stack.enter_context(Server(role, MODEL, *sizes, *flags))
            server.cap_memory()
            return server

        def start_drafter():
            return start("draft", "--target", address, *DRAFTER)

        target = start("target", "--draft-listen", address, "--spec-policy", args.policy, *TARGET)
        servers, victim = {"target": target, "drafter": start_drafter()}, start_drafter()
        target.wait_for_drafters(2)
        sizes_mb = asyncio.run(soak(servers, start_drafter, victim, args.minutes, args.streams))
        check_nothing_is_left(*servers.values())
    flat = [is_flat(name, sizes) for name, sizes in sizes_mb.items()]
    sys.exit(0 if all(flat) else "memory grew")


if __name__ == "__main__":
    main()
