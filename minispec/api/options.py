"""Dataclass fields that carry their own help text and range, and the check that enforces them."""

import dataclasses
import difflib
import functools
import math
import numbers
import operator
import types
import typing
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from minispec.api.errors import InputError

STRICT = ConfigDict(strict=True, allow_inf_nan=False)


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


def check_options(instance: Any, error: type[InputError]) -> None:
    """Raise `error` for the first scalar field of the wrong type or out of its range."""
    for name, aliases, adapter in _adapters(instance.__class__):
        value = getattr(instance, name)
        if isinstance(value, str):
            value = aliases.get(value, value)
        elif type(value).__module__ == "numpy":
            value = value.tolist()
        try:
            object.__setattr__(instance, name, adapter.validate_python(value))
        except ValidationError as invalid:
            wanted = invalid.errors()[0]["msg"].removeprefix("Input should ")
            raise error(f"{name} must {wanted}, not {value!r:.80}", name) from None


@functools.cache
def _adapters(cls: type) -> list[tuple[str, dict[str, str], TypeAdapter[Any]]]:
    adapters = []
    for field in dataclasses.fields(cls):
        (kind, *others), rules = kinds(field), field.metadata
        if kind in (int, float, bool, str):
            bounds = Field(**{rule: rules[rule] for rule in ("ge", "gt", "le") if rule in rules})
            choices: Any = rules.get("choices")
            first: Any = Literal[choices] if choices else Annotated[kind, bounds]
            adapter = TypeAdapter[Any](functools.reduce(operator.or_, others, first), config=STRICT)
            adapters.append((field.name, rules.get("aliases", {}), adapter))
    return adapters


def check_names(given: Iterable[str], cls: Any, error: type[InputError]) -> None:
    """Raise `error` for the first name that is no field of `cls`, and suggest the nearest."""
    known = [field.name for field in dataclasses.fields(cls)]
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"the options are {', '.join(known)}"
            raise error(f"unknown option {name!r}; {hint}")
