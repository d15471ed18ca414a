"""Measure minispec's methods side by side, see why they differ, and predict a deployment."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import msgspec

from minispec.api.errors import ConfigError
from minispec.bench import plan as planning
from minispec.bench.datasets import read_rows
from minispec.bench.deployment import PlanConfig
from minispec.bench.paper.command import make_paper
from minispec.bench.paper.runs import PaperConfig
from minispec.bench.report import is_simulated, table
from minispec.bench.run import Benchmark, benchmark_parser
from minispec.bench.traces import read_trace
from minispec.cli.flags import Parser, from_flags, run_command


def run(args: argparse.Namespace) -> None:
    """Start servers, let the methods take turns, and report."""
    benchmark = Benchmark(args)
    with benchmark.rig() as rig:
        benchmark.run(rig, benchmark.contenders(rig))


def paper(args: argparse.Namespace) -> None:
    """Make the SPECTRE paper's tables and figures, on GPUs or on simulated cards."""
    make_paper(from_flags(PaperConfig, args))


def prompts(args: argparse.Namespace) -> None:
    """Print a file's prompts as read: a string, a list of messages, or null for each row."""
    for row in read_rows(args.file):
        print(json.dumps(row.prompt))


def plot(args: argparse.Namespace) -> None:
    """Draw a trace: the target and its drafter on one timeline, and how its drafts fared."""
    from minispec.bench.plots import formats, plot_timeline

    rounds = read_trace(args.trace)
    first = args.first
    if first is None:
        first = next((index for index, each in enumerate(rounds) if not each.warm_up), 0)
    if not 0 <= first < len(rounds) or args.rounds < 1:
        raise ConfigError(f"--first and --rounds choose none of the trace's {len(rounds)} rounds")
    outputs = [args.output] if args.output else formats(Path(args.trace))
    simulated = is_simulated(Path(args.trace).parent)
    plot_timeline(rounds[first:][: args.rounds], *outputs, simulated=simulated)
    print(f"Saved in {' and '.join(map(str, outputs))}")


def plan(args: argparse.Namespace) -> None:
    """Predict each method's speed, latency and cost, by simulating the real policies."""
    rows = planning.predict(from_flags(PlanConfig, args))
    as_json = msgspec.json.encode({"predicted": rows}).decode()  # an endless latency is null
    print(as_json if args.json else table(rows, planning.COLUMNS))


def main(argv: Sequence[str] | None = None, prog: str = "python -m minispec.bench") -> None:
    parser = Parser(prog=prog, description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for command in (run, paper, prompts, plot, plan):
        text = command.__doc__
        parsers[command] = commands.add_parser(command.__name__, help=text, description=text)
        parsers[command].set_defaults(command=command)
    benchmark_parser(parsers[run])
    parsers[paper].add_config(PaperConfig)
    parsers[prompts].add_argument("file")
    parsers[plot].add_argument("trace")
    parsers[plot].add_argument(
        "--output", help="the picture (default: the trace's name, as .png and .pdf)"
    )
    parsers[plot].add_argument(
        "--first", type=int, help="the first round (default: after any warm-up)"
    )
    parsers[plot].add_argument("--rounds", type=int, default=30, help="how many (default: 30)")
    parsers[plan].add_config(PlanConfig)
    parsers[plan].add_argument("--json", action="store_true", help="print JSON, not a table")
    args = parser.parse_args(argv)
    args.command(args)


if __name__ == "__main__":
    run_command(main)
