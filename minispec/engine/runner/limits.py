"""The largest step that an engine may run."""

from typing import NamedTuple, Self

import torch

from minispec.api.drafts import MAX_BRANCHES
from minispec.api.errors import CheckpointError, ConfigError
from minispec.config import EngineConfig
from minispec.engine.model.architecture import Architecture

MIN_PICKS = 1024  # rows of logits that a step may sample from, however few its sequences


class Limits(NamedTuple):
    model_len: int
    seqs: int
    batched_tokens: int
    picks: int  # rows of logits that are sampled

    @classmethod
    def of(cls, config: EngineConfig, arch: Architecture, device: torch.device) -> Self:
        tokens = batched_tokens(config, device)
        return cls(model_len(config, arch), config.max_num_seqs, tokens, max_picks(config))

    @property
    def graph_tokens(self) -> int:
        """Graphs cover any step that only decodes and verifies, or catches a drafter up."""
        return min(self.batched_tokens, _verified_tokens(self.seqs))

    def step_blocks(self, block_size: int) -> int:
        """What a step's sequences can hold between them."""
        return self.seqs * -(-self.model_len // block_size)


def model_len(config: EngineConfig, arch: Architecture) -> int:
    wanted = config.max_model_len or arch.max_positions
    if wanted > arch.max_positions and not config.clip_model_len:
        raise ConfigError(
            f"max_model_len {wanted} exceeds the {arch.max_positions} positions of {config.model}"
        )
    length = min(wanted, arch.max_positions)
    window = arch.window or length
    if window < length and not config.clip_model_len:
        raise CheckpointError(
            f"{config.model} has use_sliding_window, which is supported only where it hides "
            f"nothing; set max_model_len to {window} or less"
        )
    return min(length, window)


def batched_tokens(config: EngineConfig, device: torch.device) -> int:
    return config.max_num_batched_tokens or (512 if device.type == "cpu" else 8192)


def max_picks(config: EngineConfig) -> int:
    seqs = config.max_num_seqs
    return seqs + MAX_BRANCHES if config.drafts_only else _verified_tokens(seqs)


def _verified_tokens(seqs: int) -> int:
    return max(MIN_PICKS, 4 * seqs)
