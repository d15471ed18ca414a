"""A small LLM inference engine whose target model borrows a remote drafter (SPECTRE)."""

from typing import TYPE_CHECKING, Any

from minispec.errors import CheckpointError, ConfigError, MinispecError, RequestError
from minispec.outputs import CompletionOutput, RequestOutput
from minispec.params import SamplingParams

if TYPE_CHECKING:
    from minispec.llm import LLM

__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "MinispecError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
]


def __getattr__(name: str) -> Any:
    # Importing LLM imports torch, which `--help` and the network layer do without.
    if name == "LLM":
        from minispec.llm import LLM

        return LLM
    raise AttributeError(f"module 'minispec' has no attribute {name!r}")
