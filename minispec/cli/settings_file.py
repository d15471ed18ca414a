"""Reads a `--config` file: YAML whose keys are flags."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from minispec.api.errors import ConfigError

NULL = "tag:yaml.org,2002:null"
MAX_DEPTH = 3  # of mappings; vLLM's deepest setting has two


class Entry(NamedTuple):
    place: str  # for messages
    flag: str
    value: str | list[str]


def read_entries(path: str) -> Iterator[Entry]:
    """Values stay as they are written, since YAML would read an API key of 0123 as 83.

    A key inside another is the flag `--outer.inner`, and one whose value is null is left out.
    """
    return _entries(path, _read_mapping(path), "--")


def _entries(path: str, pairs: list[tuple[yaml.Node, yaml.Node]], prefix: str) -> Iterator[Entry]:
    seen = set()
    for key, value in pairs:
        place = f"{path}, line {key.start_mark.line + 1}"
        flag = prefix + _text(key, place).lstrip("-").replace("_", "-")
        if flag in seen:
            raise ConfigError(f"{place}: {key.value} is given twice")
        seen.add(flag)
        if isinstance(value, yaml.MappingNode):
            if flag.count(".") > MAX_DEPTH:
                raise ConfigError(f"{place}: it is nested too deeply, or refers to itself")
            yield from _entries(path, value.value, f"{flag}.")
        elif isinstance(value, yaml.SequenceNode):
            for number, item in enumerate(value.value, 1):
                if item.tag == NULL:
                    raise ConfigError(f"{place}: item {number} of {key.value} is null")
            yield Entry(place, flag, [_text(each, place) for each in value.value])
        elif value.tag != NULL:
            yield Entry(place, flag, value.value)
        elif not value.value:
            raise ConfigError(f"{place}: {key.value} has no value")


def _read_mapping(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        root = yaml.compose(Path(path).read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"cannot read the config file: {error}") from error
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if isinstance(error, yaml.composer.ComposerError):  # it quotes an alias or an anchor
            cause = "quote a value that starts with * or &, and keep to one document"
        mark = error.problem_mark
        raise ConfigError(f"{path}, line {mark.line + 1 if mark else 1}: {cause}") from error
    except RecursionError as error:
        raise ConfigError(f"{path} is nested too deeply") from error
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{path} is no text at position {error.position} ({error.reason}); save it as UTF-8"
        ) from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must have a flag and its value on each line, like `port: 8000`")
    return root.value if root else []


def _text(node: yaml.Node, place: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ConfigError(f"{place}: it is nested too deeply; quote a value that has [ or {{")
    return str(node.value)
