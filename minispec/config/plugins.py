"""Loads a user's policy or proposer by the name `module:Class`.

That runs their code, so such a name comes only from a flag or from Python.
"""

import inspect
import os
import pkgutil
import sys
import traceback
from typing import Any

from minispec.api.errors import ConfigError


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def load_class(name: str) -> type:
    """The module may lie in the working directory, whichever way the program was started."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    module = name.partition(":")[0]
    if module.endswith(".py") or "/" in module:
        raise ConfigError(f"{name} names a file; write its module, like ideas.trees:Class")
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise ConfigError(f"cannot import {name}: {describe_error(error)}") from error
    if not isinstance(found, type):
        raise ConfigError(f"{name} is no class")
    return found


def instantiate(name: str, cls: type | None = None, config: object = None) -> Any:
    """Make one with no arguments or, if it has a parameter of that name, with `config`."""
    cls = cls or load_class(name)
    wants_config = config is not None and "config" in inspect.signature(cls).parameters
    try:
        return cls(config=config) if wants_config else cls()
    except Exception as error:
        raise ConfigError(f"cannot make a {name}: {describe_error(error)}") from error


def describe_error(error: BaseException) -> str:
    """In one line, with the last place outside this module and Python's own library."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and module.partition(".")[0] not in sys.stdlib_module_names:
            place = f" (in {frame.f_code.co_name}, {frame.f_code.co_filename}:{line})"
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text}{place}"
