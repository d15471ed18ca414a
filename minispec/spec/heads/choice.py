"""Ranks the tokens that the target may pick next, from a head's logits, without the host.

A head always shares its request's noise. It ranks by the draw that the target will make, so a
tree's siblings need no q, and the output is the same whatever it proposes.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from minispec.engine.device.transfer import upload
from minispec.engine.request import Request
from minispec.engine.sampling import noise
from minispec.engine.sampling.largest import largest
from minispec.engine.sampling.rows import Filters
from minispec.engine.sampling.sampler import SETTINGS
from minispec.spec.heads.vocabulary import Vocabulary

CANDIDATES = 64  # the likeliest tokens, among which a draw is guessed


class Draws(NamedTuple):
    """How the target picks, with a row for each request."""

    seeds: torch.Tensor  # [requests, depth]: of the noise for each draft's position
    filters: torch.Tensor  # [requests, 3]: temperature, top-p and min-p
    top_k: torch.Tensor  # [requests, 1]

    @classmethod
    def of(cls, requests: Sequence[Request], depth: int, device: torch.device) -> Self:
        settings = np.frombuffer(b"".join([each.sampler.row for each in requests]), SETTINGS)
        positions = np.array([len(each.tokens) for each in requests])[:, None] + np.arange(depth)
        seeds = noise.row_seeds(settings["key"][:, None], positions)
        return cls(*upload([seeds, *Filters.arrays(settings)], device))

    @classmethod
    def blank(cls, depth: int, device: torch.device) -> Self:
        """One request's, to record graphs with."""
        ones = torch.ones(1, max(3, depth), dtype=torch.long, device=device)
        return cls(ones[:, :depth], ones[:, :3].float(), ones[:, :1])

    def at(self, level: int) -> Self:
        return self._replace(seeds=self.seeds[:, level : level + 1])


class Ranked(NamedTuple):
    """Each [requests, rows, width], the best first."""

    tokens: torch.Tensor
    shares: torch.Tensor  # the head's own chance that each is picked


def rank(logits: torch.Tensor, draws: Draws | None, vocabulary: Vocabulary, width: int) -> Ranked:
    """`logits` is [requests, rows, vocabulary]. Without `draws`, all the requests are greedy.

    The draws have a seed for each row, or one for all the rows of a request.
    """
    requests, rows, size = logits.shape
    logits = logits.flatten(0, 1)
    candidates = width if draws is None else min(size, max(width, CANDIDATES))
    values, columns = largest(logits, candidates)
    tokens = vocabulary.target_ids(columns)
    shares = (values - logits.logsumexp(1, keepdim=True)).exp()
    if draws is not None:
        filters = Filters.unpack(*(each.repeat_interleave(rows, 0) for each in draws[1:]))
        seeds = draws.seeds.expand(-1, rows).reshape(-1, 1)
        greedy = filters.temperature == 0
        q = filters.truncate((values / filters.temperature.masked_fill(greedy, 1)).softmax(1))
        scores = noise.race(q, seeds, tokens)
        shares, order = torch.where(greedy, shares, scores / scores.sum(1, True)).topk(width)
        tokens = tokens.gather(1, order)
    shares = shares.nan_to_num(0).clamp(max=1)  # the logits may not have been numbers
    return Ranked(tokens.view(requests, rows, width), shares.view(requests, rows, width))
