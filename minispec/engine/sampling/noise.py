"""Noise that depends only on a request's key, the position and the token.

Target and drafter can compute the same noise, so the drafter can guess a draw, while the target's
draw does not depend on the drafter. docs/protocol.md has the formula.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from minispec.api.errors import first_line
from minispec.engine.device.transfer import upload

log = logging.getLogger(__name__)

Race = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Integers = Any  # of 64 bits: a NumPy array on the host, or a tensor

BITS = 23
TYPICAL_VOCABULARY = 2**17  # the compiler tunes for the first size that it sees
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def row_seeds(keys: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The part of the hash that all the tokens of a row share."""
    return np.asarray(_mix(keys + positions * _GOLDEN))


def coins(seeds: np.ndarray) -> np.ndarray:
    """For each row a uniform number that is independent of its tokens' noise."""
    return np.asarray((_bits(seeds, np.array([-1])) + 0.5) / 2**BITS)


def race(weights: torch.Tensor, seeds: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Scores [rows, ids] whose argmax is drawn in proportion to the weights: the Gumbel trick."""
    uniform: torch.Tensor = (_bits(seeds, ids).float() + 0.5) / 2**BITS
    return torch.div(weights, -uniform.log())


def race_of_all(weights: torch.Tensor, seeds: torch.Tensor) -> torch.Tensor:
    """`race` over the whole vocabulary, using `weights` up. A GPU does it in one pass."""
    ids = torch.arange(weights.shape[1], device=weights.device)
    return (fused_race(weights.device) if weights.is_cuda else race)(weights, seeds, ids)


@functools.cache
@torch.inference_mode()
def fused_race(device: torch.device) -> Race:
    """Compiles for seconds at its first call, which an engine therefore makes when it starts."""
    fused: Race = torch.compile(race, dynamic=True)
    try:
        for rows in (2, 1):  # one row is compiled apart
            [seeds] = upload([np.zeros((rows, 1), np.int64)], device)
            ids = torch.arange(TYPICAL_VOCABULARY, device=device)
            fused(torch.ones(rows, len(ids), device=device), seeds, ids)
    except RuntimeError as error:  # it needs Triton and a C compiler, unlike the sdpa back end
        log.warning("sampling without a filter will be slow: %s", first_line(error))
        return _race_in_parts
    return fused


def _race_in_parts(weights: torch.Tensor, seeds: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """The 64-bit temporaries of a whole batch would not fit into the memory that is reserved."""
    for part, own_ids in zip(weights.chunk(8, 1), ids.chunk(8), strict=True):
        part.copy_(race(part, seeds, own_ids))
    return weights


def _bits(seeds: Integers, ids: Integers) -> Integers:
    return _mix(seeds + ids * _GOLDEN) & (2**BITS - 1)


def _mix(x: Integers) -> Integers:
    """SplitMix64's finaliser. Products wrap round; the masks make the shifts unsigned."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * (factor - 2**64)
    return x ^ ((x >> 31) & (2**33 - 1))
