"""A small LLM inference engine whose target model borrows a remote drafter (SPECTRE)."""

import importlib
from typing import TYPE_CHECKING, Any

from minispec.api.drafts import Draft
from minispec.api.errors import (
    CheckpointError,
    ConfigError,
    MinispecError,
    RequestError,
    UnavailableError,
)
from minispec.api.outputs import CompletionOutput, GenerationError, OutputPiece, RequestOutput
from minispec.api.params import SamplingParams

if TYPE_CHECKING:
    from minispec.engine.acceptance import Trial
    from minispec.engine.proposer import Proposer
    from minispec.llm import LLM
    from minispec.spec.policy.plan import Measurements, Offer, Plan

# Loaded on first use: most import torch, which `--help` and the network layer do without.
_LAZY = {
    "LLM": "llm",
    "Proposer": "engine.proposer",
    "Trial": "engine.acceptance",
    "Offer": "spec.policy.plan",
    "Measurements": "spec.policy.plan",
    "Plan": "spec.policy.plan",
}

__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "Draft",
    "GenerationError",
    "Measurements",
    "MinispecError",
    "Offer",
    "OutputPiece",
    "Plan",
    "Proposer",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "Trial",
    "UnavailableError",
]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(f"minispec.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'minispec' has no attribute {name!r}")
