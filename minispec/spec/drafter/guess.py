"""Turns a pass's logits into the drafter's next guesses, all at once and with one wait."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from minispec.drafts import Draft
from minispec.engine.device.transfer import Download, upload
from minispec.engine.sampling import noise
from minispec.engine.sampling.penalties import adjust
from minispec.engine.sampling.rows import Filters, row_settings
from minispec.engine.sampling.sampler import KEY_BITS
from minispec.engine.work import Work
from minispec.spec.drafter.session import Session

Q_SIZE = 16  # on real models, acceptance with the top 16 equals that with the whole distribution
CANDIDATES = 256  # a draw with the target's noise sends no q, so it can afford more
ALTERNATIVES = 4


class Guesses(NamedTuple):
    """A step's guesses as arrays, with a row for each."""

    ranked: np.ndarray  # [rows, 1 + alternatives]: the guessed token, then the next best ones
    shares: np.ndarray  # theirs
    confidences: np.ndarray
    q_ids: np.ndarray  # [rows, entries]
    q_probs: np.ndarray  # 0 past the end of a row's q, and throughout a row that needs none

    def drafts(self, alternatives: bool) -> list[Draft]:
        none: list[Sequence[Any]] = [()] * len(self.ranked)
        q_ids = q_probs = others = none
        if self.q_probs.size:
            # float32 values cross the wire unchanged, so the target sees exactly the q drawn from.
            used = self.q_probs > 0
            bounds = list(itertools.pairwise([0, *used.sum(1).cumsum().tolist()]))
            ids, probs = self.q_ids[used].tolist(), self.q_probs[used].tolist()
            q_ids = [ids[start:end] for start, end in bounds]
            q_probs = [probs[start:end] for start, end in bounds]
        if alternatives:
            shares = self.shares[:, 1:]
            rest = np.maximum(1 - self.shares[:, :1], shares.sum(1, keepdims=True) + 1e-30)
            rows = zip(self.ranked[:, 1:].tolist(), (shares / rest).tolist(), strict=True)
            others = [[pair for pair in zip(*row, strict=True) if pair[1] > 0] for row in rows]
        tokens, confidences = self.ranked[:, 0].tolist(), self.confidences.tolist()
        return list(map(Draft, tokens, q_ids, q_probs, confidences, others))


@torch.inference_mode()
def guess(
    logits: torch.Tensor,
    work: Sequence[Work],
    rng: np.random.Generator,
    download: Callable[[Sequence[torch.Tensor]], Download],
) -> Guesses:
    """One guess for each row of `logits` [picks, vocabulary]. The work is that of sessions."""
    sessions = cast(list[Session], [item.request for item in work])
    counts = [item.num_picks for item in work]
    adjust(logits, work)
    _hide_unknown_ids(logits, np.repeat([session.vocab_size for session in sessions], counts))
    needs_q = np.repeat([not session.sampler.exact for session in sessions], counts)
    if all(session.sampler.greedy for session in sessions):
        values, ids = logits.topk(min(Q_SIZE, logits.shape[1]))
        q = shares = values.softmax(1)
        ranked = ids
    else:
        settings, positions = row_settings(work)
        positions += np.repeat([session.window.skipped for session in sessions], counts)
        settings["key"][needs_q] = rng.integers(2**KEY_BITS, size=needs_q.sum())  # fresh noise
        q, ids, scores = _race(logits, settings, positions, needs_q)
        shares, order = (scores / scores.sum(1, keepdim=True)).sort(1, descending=True)
        ranked = ids.gather(1, order)
    entries = Q_SIZE if needs_q.any() else 0
    wanted = [ranked[:, : 1 + ALTERNATIVES], shares[:, : 1 + ALTERNATIVES], q[:, :1]]
    best, weights, largest, q_ids, q_probs = download(
        [*wanted, ids[:, :entries], q[:, :entries]]
    ).wait()
    # Under rejection sampling the confidence must not tell which token was drawn.
    confidences = np.where(needs_q, largest[:, 0], weights[:, 0])
    confidences = np.where(confidences > 0, np.minimum(confidences, 1), 0)  # logits may be NaN
    q_probs = np.where(needs_q[:, None], q_probs, 0)
    return Guesses(best.astype(np.int64), weights, confidences, q_ids.astype(np.int64), q_probs)


def _hide_unknown_ids(logits: torch.Tensor, vocab_sizes: np.ndarray) -> None:
    """Those past a row's target's vocabulary."""
    if (first := int(vocab_sizes.min())) < logits.shape[1]:
        [unknown] = upload(
            [np.arange(first, logits.shape[1]) >= vocab_sizes[:, None]], logits.device
        )
        logits[:, first:].masked_fill_(unknown, -torch.inf)


def _race(
    logits: torch.Tensor, settings: np.ndarray, positions: np.ndarray, needs_q: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The likeliest tokens' probabilities, ids and scores, each [rows, candidates]."""
    greedy = settings["temperature"] == 0
    settings[greedy] = (1, 1, 0, Q_SIZE, 0)  # only for the confidence
    settings["top_k"] = np.minimum(settings["top_k"], np.where(needs_q, Q_SIZE, CANDIDATES))
    width = min(int(settings["top_k"].max()), logits.shape[1])
    seeds = noise.row_seeds(settings["key"], positions)
    arrays = [seeds[:, None], greedy[:, None], *Filters.arrays(settings)]
    row_seeds, is_greedy, floats, top_k = upload(arrays, logits.device)
    filters = Filters.unpack(floats, top_k)
    values, ids = logits.topk(width)
    values.masked_fill_(torch.arange(width, device=logits.device) >= top_k, -torch.inf)
    q = filters.truncate((values / filters.temperature).softmax(1))
    return q, ids, torch.where(is_greedy, q, noise.race(q, row_seeds, ids))
