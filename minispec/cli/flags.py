"""Command-line flags, made from the fields of the config dataclasses."""

import argparse
import contextlib
import dataclasses
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NoReturn, TypeVar

from minispec.api.errors import ConfigError, MinispecError
from minispec.api.options import kinds
from minispec.cli.vllm import RENAMED
from minispec.config.base import Config

C = TypeVar("C", bound=Config)

SUFFIXES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        options["allow_abbrev"] = False
        super().__init__(*args, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")

    def add_config(
        self, cls: type[Config], without: Sequence[str] = (), **defaults: Any
    ) -> list[argparse.Action]:
        group, actions = self.add_argument_group((cls.__doc__ or "").rstrip(".")), []
        for field, flag in flags_of(cls):
            if field.name in without:
                continue
            options = _argument_options(field, defaults.get(field.name, field.default))
            actions.append(group.add_argument(f"--{flag}", dest=flag, **options))
        return actions

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        return super().parse_known_args(list(map(respell, words)), namespace)


def respell(word: str) -> str:
    """A flag with dashes, under our name for it. Other words stay as they are."""
    if not (match := re.fullmatch(r"(--?[a-z][\w-]*)([=.].*)?", word, re.DOTALL)):
        return word
    flag = match[1].replace("_", "-")
    return RENAMED.get(flag, flag) + (match[2] or "")


def _argument_options(field: dataclasses.Field[Any], default: Any) -> dict[str, Any]:
    kind, rules = kinds(field)[0], field.metadata
    options: dict[str, Any] = {"default": default, "help": rules["help"]}
    if kind is bool:
        return options | {"action": argparse.BooleanOptionalAction}
    metavar = rules.get("metavar", field.name.rpartition("_")[2].upper())
    if kind == Sequence[str]:
        return options | {"action": "append", "default": [], "metavar": metavar}
    if Sequence[str] in kinds(field):
        return options | {"nargs": "+", "metavar": metavar}
    if "choices" in rules:
        aliases = rules.get("aliases", {})
        options.update(choices=rules["choices"], type=lambda text: aliases.get(text, text))
    elif rules.get("suffixes"):
        options.update(metavar=metavar, type=_count_with_suffix)
    else:
        options.update(metavar=metavar, type=kind if kind in (int, float) else str)
    if default is dataclasses.MISSING:
        options["required"] = True
    elif default is not None:
        options["help"] += f" (default: {default})"
    return options


def _count_with_suffix(text: str) -> int:
    """As in vLLM: 8k is 8000, 8K is 8192, and auto is -1."""
    if text.lower() == "auto":
        return -1
    if match := re.fullmatch(r"([-+]?[\d_]*\d(?:\.\d+)?)([kKmM]?)", text.strip()):
        count = Decimal(match[1]) * SUFFIXES[match[2]]
        if count == int(count):
            return int(count)
    raise argparse.ArgumentTypeError(f"{text!r} is no whole number, like 8192, 8K or 8.5k")


def from_flags(cls: type[C], args: argparse.Namespace) -> C:
    options = {field.name: getattr(args, flag, field.default) for field, flag in flags_of(cls)}
    with naming_flags(cls):
        return cls(**options)


@contextlib.contextmanager
def naming_flags(cls: type[Config]) -> Iterator[None]:
    """Make an error about a field's value name its flag."""
    try:
        yield
    except ConfigError as error:
        flag = {field.name: f"--{flag}" for field, flag in flags_of(cls)}.get(error.param or "")
        if not (flag and error.param):
            raise
        raise ConfigError(str(error).replace(error.param, flag, 1)) from None


def to_flags(config: Config) -> list[str]:
    """The flags that `from_flags` turns back into `config`."""
    flags = []
    for field, flag in flags_of(type(config)):
        value = getattr(config, field.name)
        if value == field.default:
            continue
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif not isinstance(value, list | tuple):
            flags.append(f"--{flag}={value}")
        elif kinds(field)[0] == Sequence[str] or len(value) == 1:
            flags += [f"--{flag}={each}" for each in value]
        elif value:
            flags += [f"--{flag}", *value]
    return flags


def parse_counts(flag: str, text: str, repeats: bool = False) -> list[int]:
    counts = [count.strip() for count in text.split(",")]
    if not all(count.isdecimal() and int(count) for count in counts):
        raise ConfigError(f"{flag} takes positive numbers like 1,4, not {text!r}")
    return list(map(int, counts) if repeats else dict.fromkeys(map(int, counts)))


def run_command(main: Callable[[], None]) -> None:
    """Run an entry point with its log on, and report the user's mistakes in one line."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("minispec").setLevel(logging.INFO)
    try:
        main()
    except MinispecError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # as in `… | head`
        os._exit(141)
    except KeyboardInterrupt:
        sys.exit(130)


def flags_of(cls: type[Config]) -> Iterator[tuple[dataclasses.Field[Any], str]]:
    for field in dataclasses.fields(cls):
        if flag := field.metadata.get("flag", field.name.replace("_", "-")):
            yield field, flag
