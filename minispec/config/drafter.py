"""The settings of a drafter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minispec.api.drafts import MAX_BRANCHES
from minispec.api.errors import ConfigError
from minispec.api.options import option
from minispec.config.base import Config

BRANCHES, GPU_BRANCHES = 8, 256
MAX_NAME_CHARS = 64


@dataclass(frozen=True)
class DrafterConfig(Config):
    """Whom the drafter drafts for."""

    target: Sequence[str] = option(
        (), "a target's --draft-listen address; may be repeated", metavar="ADDR"
    )
    name: str | None = option(
        None, "in its targets' logs and metrics (default: host and port)", flag="drafter-name"
    )
    allow_insecure: bool = option(
        False, "dial with no secret, whoever listens there", flag="allow-insecure-draft-link"
    )
    session_idle_s: float = option(600.0, "seconds after which a silent session ends", gt=0)
    user_share: float = option(
        0.25,
        "the least share of its time that its own users get while they have work",
        ge=0,
        le=0.9,
        flag="drafter-user-share",
    )
    fairness_interval: int = option(
        10, "a step for its own users after this many speculative steps", ge=1
    )
    max_branches: int | None = option(
        None,
        "rows of a step that prepare for the outcomes of verifications; 0 for none "
        f"(default: {BRANCHES} on a CPU, {GPU_BRANCHES} on a GPU)",
        ge=0,
        le=MAX_BRANCHES,
    )
    context_keep_ratio: Any = option(
        1.0, "share of a long prompt to keep, half from each end; auto compresses under load"
    )
    synthetic_acceptance: float | None = option(
        None, "for benchmarks only: spoil all but this share of the guesses", ge=0, le=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name and not (len(self.name) <= MAX_NAME_CHARS and self.name.isprintable()):
            raise ConfigError(f"name must be at most {MAX_NAME_CHARS} printable characters", "name")
        ratio = self.context_keep_ratio
        try:
            if ratio != "auto" and not 0 < (ratio := float(ratio)) <= 1:
                raise ValueError
        except (TypeError, ValueError):
            raise ConfigError(
                f"context_keep_ratio must be auto, or above 0 and at most 1, not {ratio!r}",
                "context_keep_ratio",
            ) from None
        object.__setattr__(self, "context_keep_ratio", ratio)
