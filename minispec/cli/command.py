"""A server's command line, which reads as `vllm serve`'s does."""

import argparse
import contextlib
import difflib
import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, NoReturn

from minispec.api.errors import ConfigError
from minispec.api.options import kinds
from minispec.api.version import version
from minispec.cli import vllm
from minispec.cli.flags import Parser, flags_of, naming_flags, respell
from minispec.cli.settings_file import read_entries
from minispec.config import SpeculativeConfig
from minispec.config.base import Config

log = logging.getLogger(__name__)

KEY_VARIABLES = ("MINISPEC_API_KEY", "VLLM_API_KEY")
LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
SWITCH_VALUES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
SPECULATIVE = "--speculative-config"


class ServerParser(Parser):
    """A flag beats the `--config` file, which beats the environment and the defaults."""

    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(
            prog=prog,
            usage="%(prog)s MODEL [flags]",
            description=description,
            epilog="Flags may have underscores for dashes. docs/vllm.md covers vLLM's other flags.",
        )
        self.flags: dict[str, argparse.Action] = {}
        self._has_key = False  # among the words that are being read
        self._place = ""  # in the file, while one of its entries is read
        self.add_argument("MODEL", nargs="?", help="the same as --model")
        self.add_argument("--version", action="version", version=f"minispec {version()}")
        self._add("--config", action="append", metavar="FILE", help="YAML with flags as keys")
        self._add("--log-level", type=str.lower, choices=LOG_LEVELS, help="(default: info)")
        self.add_argument("--remark", action="append", help=argparse.SUPPRESS)  # for the log

    def add_config(
        self, cls: type[Config], without: Sequence[str] = (), **defaults: Any
    ) -> list[argparse.Action]:
        actions = super().add_config(cls, without, **{"model": None, **defaults})  # `read` asks
        self.flags |= {flag: action for action in actions for flag in action.option_strings}
        if cls is SpeculativeConfig:
            self._add(
                SPECULATIVE,
                action="append",
                type=_json_object,
                metavar="JSON",
                help="the settings for drafts as one object, with vLLM's keys or the Python ones",
            )
        return actions

    def read(self, argv: Sequence[str] | None = None) -> argparse.Namespace:
        """Parse, and set the log's level. `speculative_config` is a dict of every setting given."""
        typed = self._given(sys.argv[1:] if argv is None else argv)
        sources = [given for path in typed.get("config", ()) for given in self._from_file(path)]
        sources.append(typed)
        args = self.parse_args([])
        args.speculative_config = {}
        for given in sources:
            speculative = args.speculative_config | _speculative_options(given)
            vars(args).update(given, speculative_config=speculative)
        if not args.model:
            self.error("name a model first: a Hugging Face hub name, or a folder")
        logging.getLogger("minispec").setLevel((args.log_level or "info").upper())
        for remark in [remark for given in sources for remark in given.get("remark", ())]:
            log.info("%s", remark)
        _take_key_from_environment(args)
        return args

    def error(self, message: str) -> NoReturn:
        super().error(self._place + message)

    def _add(self, flag: str, **options: Any) -> None:
        self.flags[flag] = self.add_argument(flag, **options)

    def _from_file(self, path: str) -> list[dict[str, Any]]:
        sources = []
        for entry in read_entries(path):
            self._place = f"{entry.place}: "
            sources.append(self._from_entry(respell(entry.flag), entry.value))
            if "config" in sources[-1]:
                self.error("a config file cannot name another")
        self._place = ""
        return sources

    def _from_entry(self, flag: str, value: str | list[str]) -> dict[str, Any]:
        """A single value means what it would after its flag."""
        action, needless = self.flags.get(flag), _needless(flag)
        if isinstance(value, list) and action:
            if not (action.nargs == "+" or action.default == []):
                self.error(f"{flag[2:]} takes one value, not a list")
            if action.nargs and not value:
                self.error(f"{flag[2:]} has no value")
            return {action.dest: value}
        text = value if isinstance(value, str) else json.dumps(value)
        if not ((action and action.nargs == 0) or (needless and needless.switch)):
            return self._given([f"{flag}={text}"])
        if text.lower() not in SWITCH_VALUES:
            self.error(f"{flag[2:]} must be true or false, not {value!r}")
        opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
        return self._given([flag if SWITCH_VALUES[text.lower()] else opposite])

    def _given(self, words: Sequence[str]) -> dict[str, Any]:
        """The options that the words set, without defaults."""
        self._has_key = any(respell(word).startswith("--api-key") for word in words)
        unset = argparse.Namespace(**dict.fromkeys(vars(self.parse_args([]))))
        try:
            args, unknown = self.parse_known_args(self._in_our_words(words), unset)
            if unknown:
                self._reject(unknown)
        except ConfigError as error:
            self.error(str(error))
        given = {name: value for name, value in vars(args).items() if value is not None}
        if "MODEL" in given and given.setdefault("model", given["MODEL"]) != given["MODEL"]:
            self.error(
                f"two models are named, {self._shown(given['MODEL'])} and {given['model']!r}"
            )
        return given

    def _in_our_words(self, words: Sequence[str]) -> list[str]:
        """Turn vLLM's needless flags into remarks, and its `--flag.key value` into JSON."""
        ours, rest = [], iter(words)
        for word in rest:
            word = re.sub(r"^-O=?(?=\d$)", "--optimization-level=", word)
            flag, equals, value = respell(word).partition("=")
            flag, dot, key = flag.partition(".")
            needless = _needless(flag)
            if needless and needless.switch and not equals:
                ours.append("--remark=" + vllm.excuse(needless, flag, not flag.startswith("--no-")))
            elif needless:
                value = value if equals else _next_value(word, rest)
                ours.append("--remark=" + vllm.excuse(needless, f"{flag}{dot}{key} {value}", value))
            elif dot and flag == SPECULATIVE:
                value = value if equals else _next_value(word, rest)
                ours.append(f"{flag}={_as_json(key.replace('-', '_'), value)}")
            else:
                ours.append(word)
        return ours

    def _shown(self, stray: str) -> str:
        return "a word that may be an API key" if self._has_key else repr(stray)

    def _reject(self, unknown: list[str]) -> None:
        flags = [re.split(r"[=.]", word)[0] for word in unknown if word.startswith("-")]
        if not flags:
            raise ConfigError(f"{self._shown(unknown[0])} follows no flag that takes it")
        vllm.refuse_if_lacking(flags[0].lstrip("-").replace("-", "_"), flags[0])
        near = difflib.get_close_matches(flags[0], self.flags, n=1, cutoff=0.8)
        hint = f"did you mean {near[0]}?" if near else "if it is vLLM's, leave it out"
        raise ConfigError(f"{self.prog} has no flag {flags[0]}; {hint}")


def speculative_config(args: argparse.Namespace) -> SpeculativeConfig:
    with naming_flags(SpeculativeConfig):
        return vllm.from_keywords(SpeculativeConfig, args.speculative_config)


def _take_key_from_environment(args: argparse.Namespace) -> None:
    """An empty variable is usually a secret that failed to arrive, so it opens no door."""
    keys = {name: os.environ[name].strip() for name in KEY_VARIABLES if name in os.environ}
    if getattr(args, "api-key") is not None or not keys:
        return
    variable = next(filter(keys.get, keys), None)
    if variable is None:
        raise ConfigError(f"{next(iter(keys))} is empty; to serve without a key, unset it")
    setattr(args, "api-key", [keys[variable]])
    log.info("requests need the API key in %s", variable)


def _needless(flag: str) -> vllm.Needless | None:
    name = flag.removeprefix("--no-").removeprefix("--").replace("-", "_")
    return vllm.NEEDLESS.get(name) if flag.startswith("--") else None


def _speculative_options(given: dict[str, Any]) -> dict[str, Any]:
    """A setting's own flag beats its key in the JSON."""
    options: dict[str, Any] = {}
    for piece in given.get("speculative_config", ()):
        options |= piece
    flags = flags_of(SpeculativeConfig)
    return options | {field.name: given[flag] for field, flag in flags if flag in given}


def _json_object(text: str) -> dict[str, Any]:
    wanted = """it takes a JSON object in single quotes, like '{"method": "ngram"}'"""
    try:
        parsed = json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"{wanted}; {error}") from error
    if not isinstance(parsed, dict):
        raise argparse.ArgumentTypeError(wanted)
    return parsed


def _next_value(flag: str, words: Iterator[str]) -> str:
    value = next(words, None)
    if value is None or value.startswith("--"):
        raise ConfigError(f"{flag} needs a value")
    return value


def _as_json(key: str, text: str) -> str:
    """A speculative setting. Unless it is a string, it may be a number, true or false."""
    value: Any = text
    if not any(field.name == key and str in kinds(field) for field in fields(SpeculativeConfig)):
        with contextlib.suppress(json.JSONDecodeError):
            value = json.loads(text.lower())
    return json.dumps({key: value})
