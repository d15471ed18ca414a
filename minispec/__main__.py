"""An LLM inference engine whose target model borrows a remote drafter."""

import argparse
import importlib
import sys

from minispec.api.version import version
from minispec.cli.flags import Parser, run_command

COMMANDS = {
    "serve": ("minispec.target", "serve a model, with or without drafts"),
    "draft": ("minispec.draft", "serve a small model, and draft for targets"),
    "bench": ("minispec.bench.__main__", "measure and compare the methods"),
}


def main() -> None:
    parser = Parser(
        prog="minispec",
        description=__doc__,
        epilog="commands:\n"
        + "\n".join(f"  {name}  {text}" for name, (_, text) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-v", "--version", action="version", version=f"minispec {version()}")
    parser.add_argument("command", choices=COMMANDS, help="each has a --help of its own")
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    module = importlib.import_module(COMMANDS[command][0])
    run_command(lambda: module.main(sys.argv[2:], f"minispec {command}"))


if __name__ == "__main__":
    main()
