"""Loads a user's policy or proposer by the name `module:Class`, or `module:Class(depth=4)`.

That runs their code, so such a name comes only from a flag or from Python.
"""

import ast
import inspect
import os
import pkgutil
import sys
import traceback
from typing import Any

from minispec.api.errors import ConfigError


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def split_arguments(text: str) -> tuple[str, dict[str, Any]]:
    """Of `name(key=value, ...)`. The values are literals, so nothing is evaluated."""
    name, opening, rest = text.partition("(")
    if not opening:
        return name, {}
    try:
        match ast.parse(f"name({rest}", mode="eval").body:
            case ast.Call(ast.Name(), [], keywords):
                arguments = {
                    each.arg: ast.literal_eval(each.value) for each in keywords if each.arg
                }
                if len(arguments) == len(keywords):
                    return name.strip(), arguments
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise ConfigError(
        f"cannot read the arguments of {text!r:.200}: name each once and give it a literal, "
        "as in (depth=4, kind='text')"
    )


def load_class(name: str) -> type:
    """The module may lie in the working directory, whichever way the program was started."""
    name, _ = split_arguments(name)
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
    """Make one with its name's arguments and, if it has a parameter of that name, `config`."""
    cls, (_, arguments) = cls or load_class(name), split_arguments(name)
    if config is not None and "config" in inspect.signature(cls).parameters:
        arguments = {"config": config} | arguments
    try:
        return cls(**arguments)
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
