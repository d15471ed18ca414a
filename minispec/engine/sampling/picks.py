"""Picks the target's token for every row of logits, distributed exactly as in plain decoding.

- Greedy: the argmax.
- A row whose draft was drawn from q, for a request whose key is not shared: rejection sampling.
  The draft x stands with probability min(1, p(x)/q(x)); else the pick comes from max(0, p - q).
- Any other row: a draw from p with the request's noise, without a look at the draft.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from minispec.api.drafts import Draft
from minispec.engine.device.transfer import upload
from minispec.engine.sampling import noise
from minispec.engine.sampling.largest import largest
from minispec.engine.sampling.rows import (
    SORTED_ROWS,
    Filters,
    RunTail,
    eagerly,
    rounded_width,
    row_settings,
)
from minispec.engine.work import Work

CANDIDATES = 1024  # the most tokens that min-p, top-k and top-p are first looked for among
TIES = 12  # candidates past the top k, which in 16 bits often tie with the k-th
ALL_BUT_A_TRACE = 1 - 1e-6  # of p is taken away, so that a q that covers it leaves a draw from p
OPEN = -1  # as a pick: the row keeps more tokens than its candidates


class Picker:
    """The host's part of one batch's sampling. No method waits for the device."""

    def __init__(self, work: Sequence[Work], run: RunTail = eagerly) -> None:
        self._run = run
        self._settings: np.ndarray | None = None
        if not all(item.request.sampler.greedy for item in work):
            self._settings, positions = row_settings(work)
            self._seeds = noise.row_seeds(self._settings["key"], positions)
            self._drawn = _tabulate(drawn_drafts(work), self._seeds)

    def pick(self, logits: torch.Tensor) -> torch.Tensor:
        """A token for each row, or `OPEN`."""
        settings, vocab_size = self._settings, logits.shape[1]
        if settings is None:
            return logits.argmax(1)
        sampled = settings["temperature"] > 0
        has_top_k = settings["top_k"] < vocab_size
        filtered = has_top_k | (settings["top_p"] < 1) | (settings["min_p"] > 0)
        picks = logits.new_empty(len(logits), dtype=torch.long)
        if not sampled.all():
            picks = logits.argmax(1)
        if (rows := np.flatnonzero(sampled & filtered)).size:
            width = rounded_width(settings["top_k"][rows].max() + TIES)
            self._draw(logits, picks, rows, min(width, CANDIDATES))
        if (rows := np.flatnonzero(sampled & ~filtered)).size:
            self._draw(logits, picks, rows, None)
        return picks

    def settle(self, logits: torch.Tensor, picks: torch.Tensor, rows: np.ndarray) -> None:
        """Draw these `OPEN` rows from the whole vocabulary, sorted."""
        for first in range(0, len(rows), SORTED_ROWS):
            self._draw(logits, picks, rows[first : first + SORTED_ROWS], logits.shape[1])

    def _draw(
        self, logits: torch.Tensor, picks: torch.Tensor, rows: np.ndarray, width: int | None
    ) -> None:
        """Fill in these rows of `picks`, from their `width` likeliest tokens or, unsorted, all."""
        assert self._settings is not None
        settings = self._settings[rows]
        whole_mass = bool(width and ((settings["top_p"] < 1) & (settings["top_k"] > width)).any())
        arrays = [self._seeds[rows, None], *Filters.arrays(settings)]
        arrays += [array[rows] for array in self._drawn]
        own = upload([rows], logits.device)[0] if len(rows) < len(logits) else slice(None)
        tail = Draw(width, whole_mass, with_drafts=bool(self._drawn))
        [picks[own]] = self._run(tail, logits[own], arrays)


@dataclass(frozen=True)
class Draw:
    """The device's part: a token or `OPEN` for each row."""

    width: int | None  # of the candidates; None if no row has a filter
    whole_mass: bool = False  # some row's top-p is a share of more than the candidates hold
    with_drafts: bool = False  # the arrays of `Drawn` follow

    def __call__(self, logits: torch.Tensor, *arrays: torch.Tensor) -> list[torch.Tensor]:
        seeds, floats, top_k, *drawn = arrays
        filters, vocab_size = Filters.unpack(floats, top_k), logits.shape[1]
        width = min(self.width or vocab_size, vocab_size)
        if self.width is None:
            p, ids = (logits / filters.temperature).softmax(1), None
        elif self.whole_mass:
            p = filters.apply_min_p((logits / filters.temperature).softmax(1))
            mass = p.sum(1, keepdim=True)
            p, ids = largest(p, width)
            p = filters.truncate(p / mass)
        else:
            values, ids = largest(logits, width)
            p = filters.truncate((values / filters.temperature).softmax(1))
        is_open = None
        if width < vocab_size:
            is_open = (p[:, -1:] > 0) | ((top_k > width) & (top_k < vocab_size))

        if self.with_drafts:
            tokens = rejection_sample(p, ids, seeds, Drawn(*drawn), vocab_size)
        else:
            tokens = draw(p, ids, seeds)
        return [(tokens if is_open is None else tokens.masked_fill(is_open, OPEN))[:, 0]]


# These get graphs: a top-k of up to 52, and top-p alone. Other settings take a few kernels.
USUAL = Draw(32), Draw(64), Draw(CANDIDATES, whole_mass=True)


class Drawn(NamedTuple):
    """For each row, the draft to judge by p/q. A row without one has q = 0 and an infinite bar."""

    tokens: torch.Tensor  # [rows, 1]
    bars: torch.Tensor  # [rows, 1]: q(x) times a uniform number, which p(x) must exceed
    q_ids: torch.Tensor  # [rows, entries]
    q_probs: torch.Tensor


def draw(weights: torch.Tensor, ids: torch.Tensor | None, seeds: torch.Tensor) -> torch.Tensor:
    """A token for each row, [rows, 1]. Without `ids`, a column is an id."""
    if ids is None:
        return noise.race_of_all(weights, seeds).argmax(1, keepdim=True)
    return ids.gather(1, noise.race(weights, seeds, ids).argmax(1, keepdim=True))


def rejection_sample(
    p: torch.Tensor, ids: torch.Tensor | None, seeds: torch.Tensor, drawn: Drawn, vocab_size: int
) -> torch.Tensor:
    """A token from each row of `p`, which is used up. It is the draft as often as is possible."""
    if ids is None:
        p_x = p.gather(1, drawn.tokens)
        taken = drawn.q_probs.minimum(p.gather(1, drawn.q_ids) * ALL_BUT_A_TRACE)
        p.scatter_add_(1, drawn.q_ids, -taken)
    else:
        p_x = (p * (ids == drawn.tokens)).sum(1, keepdim=True)
        q = p.new_zeros(len(p), vocab_size).scatter_add_(1, drawn.q_ids, drawn.q_probs)
        p -= q.gather(1, ids).minimum(p * ALL_BUT_A_TRACE)
    return torch.where(drawn.bars < p_x, drawn.tokens, draw(p, ids, seeds))


def drawn_drafts(work: Sequence[Work]) -> dict[int, Draft]:
    """By row, the drafts that rejection sampling applies to.

    Those of a tree are not among them: siblings are chosen, not drawn from q.
    """
    found, first = {}, 0
    for item in work:
        request = item.request
        if request.proposal and not request.sampler.exact and not request.parents:
            for row, draft in enumerate(request.proposal, first):
                if draft.token in draft.q_ids:
                    found[row] = draft
        first += item.num_picks
    return found


def _tabulate(drafts: Mapping[int, Draft], seeds: np.ndarray) -> list[np.ndarray]:
    """The arrays of `Drawn`, or none if there are no such drafts."""
    if not drafts:
        return []
    rows, sizes = list(drafts), np.zeros((len(seeds), 1), np.int64)
    sizes[rows, 0] = [len(draft.q_ids) for draft in drafts.values()]
    used = np.arange(sizes.max()) < sizes
    tokens = np.zeros_like(sizes)
    tokens[rows, 0] = [draft.token for draft in drafts.values()]
    q_ids, q_probs = np.zeros(used.shape, np.int64), np.zeros(used.shape, np.float32)
    q_ids[used] = [token for draft in drafts.values() for token in draft.q_ids]
    q_probs[used] = [share for draft in drafts.values() for share in draft.q_probs]
    q_x = (q_probs * (q_ids == tokens)).sum(1)
    bars = np.where(q_x > 0, q_x * noise.coins(seeds), np.inf).astype(np.float32)
    return [tokens, bars[:, None], q_ids, q_probs]
