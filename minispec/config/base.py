"""What all settings have in common: they are checked once, and never change."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from minispec.api.errors import ConfigError
from minispec.api.options import check_names, check_options


@dataclass(frozen=True)
class Config:
    def __post_init__(self) -> None:
        for field in fields(self):
            if isinstance(value := getattr(self, field.name), os.PathLike):
                object.__setattr__(self, field.name, os.fspath(value))
        check_options(self, ConfigError)

    @classmethod
    def from_dict(cls, options: Mapping[str, Any]) -> Self:
        check_names(options, cls, ConfigError)
        return cls(**options)
