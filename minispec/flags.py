"""Command-line flags, made from the fields of the config dataclasses."""

import argparse
import dataclasses
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from minispec.config import Config
from minispec.errors import ConfigError, MinispecError
from minispec.options import kinds

C = TypeVar("C", bound=Config)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")

    def add_config(self, cls: type[Config], without: Sequence[str] = (), **defaults: Any) -> None:
        group = self.add_argument_group((cls.__doc__ or "").rstrip("."))
        for field, flag in _flags(cls):
            if field.name in without:
                continue
            kind, default = kinds(field)[0], defaults.get(field.name, field.default)
            text, choices = field.metadata["help"], field.metadata.get("choices")
            options: dict[str, Any] = {"default": default}
            if kind is bool:
                options["action"] = argparse.BooleanOptionalAction if default else "store_true"
            elif kind == Sequence[str]:
                options.update(action="append", default=[], metavar="ADDR")
            else:
                options.update(type=kind if kind in (int, float) else str, choices=choices)
                options["metavar"] = None if choices else field.name.rpartition("_")[2].upper()
                options["required"] = default is dataclasses.MISSING
                if default is not None and not options["required"]:
                    text += f" (default: {default})"
            group.add_argument(f"--{flag}", dest=flag, help=text, **options)


def from_flags(cls: type[C], args: argparse.Namespace) -> C:
    try:
        return cls(
            **{field.name: getattr(args, flag, field.default) for field, flag in _flags(cls)}
        )
    except MinispecError as error:
        name, _, rest = str(error).partition(" must ")
        spelled = {field.name: f"--{flag}" for field, flag in _flags(cls)}
        raise type(error)(f"{spelled[name]} must {rest}" if name in spelled else error) from None


def to_flags(config: Config) -> list[str]:
    """The flags that `from_flags` turns back into `config`."""
    flags = []
    for field, flag in _flags(type(config)):
        value = getattr(config, field.name)
        if value != field.default:
            switch = f"--{flag}" if value else f"--no-{flag}"
            flags.append(switch if isinstance(value, bool) else f"--{flag}={value}")
    return flags


def parse_counts(flag: str, text: str) -> list[int]:
    counts = [count.strip() for count in text.split(",")]
    if not all(count.isdecimal() and int(count) for count in counts):
        raise ConfigError(f"{flag} takes positive numbers like 1,4, not {text!r}")
    return list(dict.fromkeys(map(int, counts)))


def run_command(main: Callable[[], None]) -> None:
    """Run an entry point with its log on, and report the user's mistakes in one line."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("minispec").setLevel(logging.INFO)
    try:
        main()
    except MinispecError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # as in `… | head`
        os._exit(141)
    except KeyboardInterrupt:
        sys.exit(130)


def _flags(cls: type[Config]) -> Iterator[tuple[dataclasses.Field[Any], str]]:
    for field in dataclasses.fields(cls):
        if flag := field.metadata.get("flag", field.name.replace("_", "-")):
            yield field, flag
