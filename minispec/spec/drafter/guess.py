"""Turns a pass's logits into the drafter's next guesses, all at once and with one wait."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch

from minispec.api.drafts import Draft
from minispec.engine.device.transfer import upload
from minispec.engine.request import Request
from minispec.engine.sampling import noise
from minispec.engine.sampling.largest import largest
from minispec.engine.sampling.penalties import adjust
from minispec.engine.sampling.rows import (
    EXAMPLE,
    Filters,
    RunTail,
    Tail,
    rounded_width,
    row_settings,
)
from minispec.engine.sampling.sampler import KEY_BITS
from minispec.engine.work import Work

Q_SIZE = 16  # on real models, acceptance with the top 16 equals that with the whole distribution
CANDIDATES = 256  # a draw with the target's noise sends no q, so it can afford more
RANKED = 5  # the guess, and four alternatives


class Guessing(Request):
    """What a guess needs to know of a session."""

    vocab_size: int  # the ids that both models have
    skipped: int  # tokens of its context, which count for the position of its noise


class GuessBatch(NamedTuple):
    """A step's guesses, on the device, with a row for each."""

    ranked: torch.Tensor  # [rows, 1 + alternatives]: the guessed token, then the next best ones
    shares: torch.Tensor  # theirs
    q_ids: torch.Tensor  # [rows, entries]; there are none if no row needs a q
    q_probs: torch.Tensor  # 0 past the end of a row's q, and throughout a row that needs none


@torch.inference_mode()
def guess(
    logits: torch.Tensor, work: Sequence[Work], rng: np.random.Generator, run: RunTail
) -> GuessBatch:
    """One guess for each row of `logits` [picks, vocabulary]."""
    sessions = cast(list[Guessing], [item.request for item in work])
    counts = [item.num_picks for item in work]
    adjust(logits, work)
    if (known := min([session.vocab_size for session in sessions])) < logits.shape[1]:
        sizes = np.repeat([session.vocab_size for session in sessions], counts)
        [unknown] = upload([np.arange(known, logits.shape[1]) >= sizes[:, None]], logits.device)
        logits[:, known:].masked_fill_(unknown, -torch.inf)
    if all(session.sampler.greedy for session in sessions):
        return GuessBatch(*run(likeliest, logits, ()))
    settings, positions = row_settings(work)
    if any(skipped := [session.skipped for session in sessions]):
        positions += np.repeat(skipped, counts)
    settings["top_k"] = np.minimum(settings["top_k"], CANDIDATES)
    sends_q = np.array([not session.sampler.exact for session in sessions]).repeat(counts)
    if with_q := int(sends_q.sum()):
        settings["key"][sends_q] = rng.integers(2**KEY_BITS, size=with_q)  # fresh noise
        settings["top_k"][sends_q] = np.minimum(settings["top_k"][sends_q], Q_SIZE)
    greedy = settings["temperature"] == 0
    settings[greedy] = (1, 1, 0, Q_SIZE, 0)  # only for the confidence
    seeds = noise.row_seeds(settings["key"], positions)[:, None]
    most = settings["top_k"].max()
    tail = Race(Q_SIZE if most <= Q_SIZE else rounded_width(most), bool(with_q))
    arrays = [seeds, *Filters.arrays(settings), greedy[:, None], sends_q[:, None]]
    return GuessBatch(*run(tail, logits, arrays))


def likeliest(logits: torch.Tensor) -> GuessBatch:
    values, ids = largest(logits, min(Q_SIZE, logits.shape[1]))
    return GuessBatch(ids[:, :RANKED], values.softmax(1)[:, :RANKED], ids[:, :0], values[:, :0])


@dataclass(frozen=True)
class Race:
    """Ranks the `width` likeliest tokens by a draw."""

    width: int
    with_q: bool

    def __call__(self, logits: torch.Tensor, *arrays: torch.Tensor) -> GuessBatch:
        seeds, floats, top_k, greedy, sends_q = arrays
        filters, width = Filters.unpack(floats, top_k), min(self.width, logits.shape[1])
        values, ids = largest(logits, width)
        values.masked_fill_(torch.arange(width, device=logits.device) >= top_k, -torch.inf)
        q = filters.truncate((values / filters.temperature).softmax(1))
        scores = torch.where(greedy, q, noise.race(q, seeds, ids))
        shares, order = (scores / scores.sum(1, keepdim=True)).topk(min(RANKED, width))
        if not self.with_q:
            return GuessBatch(ids.gather(1, order), shares, ids[:, :0], q[:, :0])
        # Under rejection sampling the confidence must not tell which token was drawn.
        shares = torch.where(sends_q, q[:, :RANKED], shares)
        return GuessBatch(ids.gather(1, order), shares, ids[:, :Q_SIZE], q[:, :Q_SIZE] * sends_q)


_FLAGS = np.zeros((1, 1), bool), np.zeros((1, 1), bool)
_RACES = Race(Q_SIZE, True), Race(32, False), Race(64, False), Race(CANDIDATES, False)
# These get graphs, recorded with these arrays.
USUAL: list[tuple[Tail, Sequence[np.ndarray]]] = [(likeliest, ())]
USUAL += [(race, EXAMPLE + _FLAGS) for race in _RACES]


class Guessed:
    """A downloaded `GuessBatch`. A `Draft` is made only of the rows that come to need one."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        ranked, shares, self._q_ids, self._q_probs = arrays
        self._ranked = ranked.astype(np.int64)
        self._shares = np.fmin(np.fmax(shares, 0), 1)  # the logits may not have been numbers
        self.tokens: list[int] = self._ranked[:, 0].tolist()
        self.confidences: list[float] = self._shares[:, 0].tolist()

    def draft(self, row: int, alternatives: bool = True) -> Draft:
        ids, probs = self._qs[row] if self._q_probs.size else ((), ())
        others = self.alternatives(row) if alternatives else ()
        return Draft(self.tokens[row], ids, probs, self.confidences[row], others)

    def alternatives(self, row: int) -> list[tuple[int, float]]:
        first, *shares = self._shares[row].tolist()
        rest, tokens = max(1 - first, sum(shares)), self._ranked[row, 1:].tolist()
        return [(token, share / rest) for token, share in zip(tokens, shares, strict=True) if share]

    def choice(self, row: int, rank: int) -> int:
        return int(self._ranked[row, min(rank, self._ranked.shape[1] - 1)])

    @functools.cached_property
    def _qs(self) -> list[tuple[list[int], list[float]]]:
        """float32 values cross the wire unchanged, so the target sees exactly the q drawn from."""
        used = self._q_probs > 0
        ids, probs = self._q_ids[used].astype(np.int64).tolist(), self._q_probs[used].tolist()
        bounds = itertools.pairwise([0, *used.sum(1).cumsum().tolist()])
        return [(ids[first:end], probs[first:end]) for first, end in bounds]
