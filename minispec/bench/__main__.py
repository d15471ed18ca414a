"""Measure minispec's methods side by side."""

import argparse
import json

from minispec.bench.datasets import read_rows
from minispec.bench.run import Benchmark, benchmark_parser
from minispec.flags import Parser, run_command


def run(args: argparse.Namespace) -> None:
    """Start servers, let the methods take turns, and report."""
    benchmark = Benchmark(args)
    with benchmark.rig() as rig:
        benchmark.run(rig, benchmark.contenders(rig))


def prompts(args: argparse.Namespace) -> None:
    """Print a file's prompts as read: a string, a list of messages, or null for each row."""
    for row in read_rows(args.file):
        print(json.dumps(row.prompt))


def main() -> None:
    parser = Parser(prog="python -m minispec.bench", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for command in (run, prompts):
        text = command.__doc__
        parsers[command] = commands.add_parser(command.__name__, help=text, description=text)
        parsers[command].set_defaults(command=command)
    benchmark_parser(parsers[run])
    parsers[prompts].add_argument("file")
    args = parser.parse_args()
    args.command(args)


if __name__ == "__main__":
    run_command(main)
