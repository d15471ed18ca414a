"""Dataclass fields that carry their own help text and range, and the check that enforces them."""

import dataclasses
import difflib
import math
import numbers
import operator
import types
import typing
from collections.abc import Iterable, Sequence
from typing import Any

_BOUNDS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
}
_SCALARS = {int: "an integer", float: "a finite number", bool: "true or false", str: "a string"}


def option(default: Any = dataclasses.MISSING, help: str = "", **rules: Any) -> Any:
    """A field. `rules` may hold the bounds `ge`, `gt` and `le`, `choices` and their `aliases`.

    For the command line: the `flag` name, its `metavar`, and whether it takes `suffixes`, like 8k.
    """
    return dataclasses.field(default=default, metadata={"help": help, **rules})


def kinds(field: dataclasses.Field[Any]) -> tuple[Any, ...]:
    """The types that a field's annotation allows."""
    if isinstance(field.type, types.UnionType):
        return typing.get_args(field.type)
    return (field.type,)


def is_kind(value: Any, kind: type) -> bool:
    """Like isinstance, but NumPy's numbers count as numbers, and booleans and NaN do not."""
    if kind is int:
        return isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if kind is float:
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        try:
            return real and math.isfinite(value)
        except OverflowError:  # an integer too large for a float
            return False
    return isinstance(value, kind)


def check_options(instance: Any, error: type[Exception]) -> None:
    """Raise `error` for the first scalar field of the wrong type or out of its range."""
    for field in dataclasses.fields(instance):
        value, allowed, rules = getattr(instance, field.name), kinds(field), field.metadata
        if allowed[0] not in _SCALARS or (value is None and type(None) in allowed):
            continue
        if Sequence[str] in allowed and isinstance(value, list | tuple):
            if not all(isinstance(each, str) for each in value):
                raise error(f"{field.name} must be strings, not {value!r:.80}")
            continue
        if isinstance(value, str):
            value = rules.get("aliases", {}).get(value, value)
        wanted = None
        if not is_kind(value, allowed[0]):
            wanted = _SCALARS[allowed[0]]
        elif value not in rules.get("choices", [value]):
            wanted = f"one of {', '.join(rules['choices'])}"
        else:
            for rule, (holds, words) in _BOUNDS.items():
                if rule in rules and not holds(value, rules[rule]):
                    wanted = f"{words} {rules[rule]}"
        if wanted:
            raise error(f"{field.name} must be {wanted}, not {value!r:.80}")
        object.__setattr__(instance, field.name, allowed[0](value))


def check_names(given: Iterable[str], cls: Any, error: type[Exception]) -> None:
    """Raise `error` for the first name that is no field of `cls`, and suggest the nearest."""
    known = [field.name for field in dataclasses.fields(cls)]
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"the options are {', '.join(known)}"
            raise error(f"unknown option {name!r}; {hint}")
