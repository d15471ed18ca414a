"""The settings of each row of a batch's logits, and the probabilities that they give."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from minispec.engine.device.transfer import upload
from minispec.engine.sampling.sampler import SETTINGS
from minispec.engine.work import Work

SORTED_ROWS = 64  # whose whole vocabulary is sorted at once

# A draw: (logits, *arrays) -> results, each with a row for each row of the logits. It does nothing
# on the host, so a graph can replay it.
Tail = Callable[..., Sequence[torch.Tensor]]
RunTail = Callable[[Tail, torch.Tensor, Sequence[np.ndarray]], Sequence[torch.Tensor]]

# One row's seed and `Filters.arrays`, to record graphs with.
EXAMPLE = np.ones((1, 1), np.int64), np.ones((1, 3), np.float32), np.ones((1, 1), np.int64)


def eagerly(
    tail: Tail, logits: torch.Tensor, arrays: Sequence[np.ndarray]
) -> Sequence[torch.Tensor]:
    return tail(logits, *upload(arrays, logits.device))


def rounded_width(candidates: int) -> int:
    """A power of two, so that a few graphs serve most settings."""
    return max(32, 1 << (int(candidates) - 1).bit_length())


def row_settings(work: Sequence[Work]) -> tuple[np.ndarray, np.ndarray]:
    """For each pick: its request's `SETTINGS`, and the position of the token to be picked."""
    counts = np.array([item.num_picks for item in work])
    rows = np.frombuffer(b"".join([item.request.sampler.row for item in work]), SETTINGS)
    lasts = counts.cumsum()
    positions = (np.array([item.end for item in work]) - lasts).repeat(counts)
    positions += np.arange(1, len(positions) + 1)
    for item, last in zip(work, lasts.tolist(), strict=True):
        if item.tree:
            views = item.tree.views[-item.num_picks :]
            positions[last - item.num_picks : last] = [view.position + 1 for view in views]
    return rows.repeat(counts), positions


class Filters(NamedTuple):
    """On the device, each [rows, 1]. They apply in vLLM's order: min-p, top-k, top-p."""

    temperature: torch.Tensor
    top_p: torch.Tensor
    min_p: torch.Tensor
    top_k: torch.Tensor

    @staticmethod
    def arrays(settings: np.ndarray) -> list[np.ndarray]:
        """What to upload for `unpack`."""
        floats = np.empty((len(settings), 3), np.float32)
        floats[:, 0], floats[:, 2] = settings["temperature"], settings["min_p"]
        floats[:, 1] = settings["top_p"] + (settings["top_p"] >= 1)  # no rounding may reach 2
        return [floats, settings["top_k"][:, None].copy()]

    @classmethod
    def unpack(cls, floats: torch.Tensor, top_k: torch.Tensor) -> Self:
        temperature, top_p, min_p = floats.tensor_split(3, 1)
        return cls(temperature, top_p, min_p, top_k)

    def apply_min_p(self, probs: torch.Tensor) -> torch.Tensor:
        """Zero the tokens that min-p drops."""
        return torch.where(probs >= probs.amax(1, keepdim=True) * self.min_p, probs, 0.0)

    def truncate(self, probs: torch.Tensor) -> torch.Tensor:
        """Apply the filters to the likeliest tokens [rows, candidates], best first.

        Tokens that tie with the last one kept are kept too. Where min-p and top-k both reach past
        the candidates, top-p takes `probs` as shares of all that min-p leaves.
        """
        width, probs = probs.shape[1], self.apply_min_p(probs)
        totals, last = probs.cumsum(1), self.top_k.clamp(max=width) - 1
        mass = torch.where(
            (self.top_k <= width) | (probs[:, -1:] == 0), totals.gather(1, last), 1.0
        )
        last = last.minimum((totals < self.top_p * mass).sum(1, keepdim=True))
        kept = torch.where(probs >= probs.gather(1, last), probs, 0.0)
        return kept / kept.sum(1, keepdim=True)
