"""Turns a pass's logits into the drafter's next guesses, all at once and with one wait."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from minispec.api.drafts import Draft
from minispec.engine.device.transfer import upload
from minispec.engine.sampling import noise
from minispec.engine.sampling.largest import largest
from minispec.engine.sampling.penalties import adjust
from minispec.engine.sampling.rows import Filters, row_settings
from minispec.engine.sampling.sampler import KEY_BITS
from minispec.engine.work import Work
from minispec.spec.drafter.session import Session

Q_SIZE = 16  # on real models, acceptance with the top 16 equals that with the whole distribution
CANDIDATES = 256  # a draw with the target's noise sends no q, so it can afford more
RANKED = 5  # the guess, and four alternatives


class GuessBatch(NamedTuple):
    """A step's guesses, on the device, with a row for each."""

    ranked: torch.Tensor  # [rows, 1 + alternatives]: the guessed token, then the next best ones
    shares: torch.Tensor  # theirs
    confidences: torch.Tensor
    q_ids: torch.Tensor  # [rows, entries]; there are none if no row needs a q
    q_probs: torch.Tensor  # 0 past the end of a row's q, and throughout a row that needs none


@torch.inference_mode()
def guess(logits: torch.Tensor, work: Sequence[Work], rng: np.random.Generator) -> GuessBatch:
    """One guess for each row of `logits` [picks, vocabulary]. The work is that of sessions."""
    sessions = cast(list[Session], [item.request for item in work])
    counts = [item.num_picks for item in work]
    adjust(logits, work)
    _hide_unknown_ids(logits, np.repeat([session.vocab_size for session in sessions], counts))
    if all(session.sampler.greedy for session in sessions):
        values, ids = largest(logits, min(Q_SIZE, logits.shape[1]))
        shares = values.softmax(1)[:, :RANKED]
        return GuessBatch(ids[:, :RANKED], shares, shares[:, 0], ids[:, :0], values[:, :0])
    settings, positions = row_settings(work)
    positions += np.repeat([session.window.skipped for session in sessions], counts)
    needs_q = np.repeat([not session.sampler.exact for session in sessions], counts)
    settings["key"][needs_q] = rng.integers(2**KEY_BITS, size=needs_q.sum())  # fresh noise
    return _draw(logits, settings, noise.row_seeds(settings["key"], positions), needs_q)


def to_drafts(guesses: Sequence[np.ndarray], alternatives: bool) -> list[Draft]:
    """From the downloaded fields of `GuessBatch`."""
    ranked, shares, confidences, ids, probs = guesses
    ranked = ranked.astype(np.int64)
    none: list[Sequence[Any]] = [()] * len(ranked)
    q_ids = q_probs = others = none
    if probs.size:
        # float32 values cross the wire unchanged, so the target sees exactly the q drawn from.
        used = probs > 0
        rows = list(
            itertools.starmap(slice, itertools.pairwise([0, *used.sum(1).cumsum().tolist()]))
        )
        q_ids = list(map(ids[used].astype(np.int64).tolist().__getitem__, rows))
        q_probs = list(map(probs[used].tolist().__getitem__, rows))
    if alternatives:
        rest = np.maximum(1 - shares[:, :1], shares[:, 1:].sum(1, keepdims=True) + 1e-30)
        pairs = zip(ranked[:, 1:].tolist(), (shares[:, 1:] / rest).tolist(), strict=True)
        others = [[pair for pair in zip(*row, strict=True) if pair[1] > 0] for row in pairs]
    confidences = np.fmin(np.fmax(confidences, 0), 1)  # the logits may not have been numbers
    return list(map(Draft, ranked[:, 0].tolist(), q_ids, q_probs, confidences.tolist(), others))


def _hide_unknown_ids(logits: torch.Tensor, vocab_sizes: np.ndarray) -> None:
    """Those past a row's target's vocabulary."""
    if (first := int(vocab_sizes.min())) < logits.shape[1]:
        [unknown] = upload(
            [np.arange(first, logits.shape[1]) >= vocab_sizes[:, None]], logits.device
        )
        logits[:, first:].masked_fill_(unknown, -torch.inf)


def _draw(
    logits: torch.Tensor, settings: np.ndarray, seeds: np.ndarray, needs_q: np.ndarray
) -> GuessBatch:
    greedy = settings["temperature"] == 0
    settings[greedy] = (1, 1, 0, Q_SIZE, 0)  # only for the confidence
    settings["top_k"] = np.minimum(settings["top_k"], np.where(needs_q, Q_SIZE, CANDIDATES))
    width = min(int(settings["top_k"].max()), logits.shape[1])
    arrays = [seeds[:, None], greedy[:, None], needs_q[:, None], *Filters.arrays(settings)]
    row_seeds, is_greedy, sends_q, floats, top_k = upload(arrays, logits.device)
    filters = Filters.unpack(floats, top_k)

    values, ids = largest(logits, width)
    values.masked_fill_(torch.arange(width, device=logits.device) >= top_k, -torch.inf)
    q = filters.truncate((values / filters.temperature).softmax(1))
    scores = torch.where(is_greedy, q, noise.race(q, row_seeds, ids))
    shares, order = (scores / scores.sum(1, keepdim=True)).topk(min(RANKED, width))
    # Under rejection sampling the confidence must not tell which token was drawn.
    confidences = torch.where(sends_q, q[:, :1], shares[:, :1])[:, 0]
    entries = Q_SIZE if needs_q.any() else 0
    return GuessBatch(
        ids.gather(1, order), shares, confidences, ids[:, :entries], q[:, :entries] * sends_q
    )
