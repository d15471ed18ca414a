"""Sends random requests to a server of a tiny model, and fails at a 500, a hang or a bad answer.

python -m tests.long.fuzz_api --requests 10000
"""

import argparse
import tempfile
from collections import Counter

from tests.support.fuzz import fuzz
from tests.support.scripted import FLAGS, save_scripted
from tests.support.servers import Server


def describe(statuses: Counter[int]) -> str:
    return f"{statuses.total()} requests; by status: {dict(sorted(statuses.items()))}"


def report_now_and_then(statuses: Counter[int]) -> None:
    if statuses.total() % 500 == 0:
        print(describe(statuses), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--parser", choices=FLAGS, default="hermes")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Server("target", save_scripted(folder), *FLAGS[args.parser]) as server,
    ):
        try:
            statuses = fuzz(server, args.requests, args.seed, report_now_and_then)
        except BaseException:
            print(server.log[-4000:])
            raise
        assert "Traceback" not in server.log, server.log
    print(f"passed: {describe(statuses)}")


if __name__ == "__main__":
    main()
