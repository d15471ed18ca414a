"""Turns a pass's logits into the drafter's next guesses, all at once and with one wait."""

from collections.abc import Callable, Sequence
from typing import cast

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


@torch.inference_mode()
def guess(
    logits: torch.Tensor,
    work: Sequence[Work],
    rng: np.random.Generator,
    download: Callable[[Sequence[torch.Tensor]], Download],
    alternatives: bool,
) -> list[Draft]:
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
    wanted = [ranked[:, : 1 + ALTERNATIVES], shares[:, : 1 + ALTERNATIVES]]
    wanted += [ids[:, :Q_SIZE], q[:, :Q_SIZE]] if needs_q.any() else []
    best, weights, *sparse_q = download(wanted).wait()
    return _drafts(best.astype(np.int64), weights, sparse_q, needs_q, alternatives)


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


def _drafts(
    ranked: np.ndarray,
    shares: np.ndarray,
    sparse_q: Sequence[np.ndarray],
    needs_q: np.ndarray,
    alternatives: bool,
) -> list[Draft]:
    """From each row's best tokens and their shares, and the ids and probabilities of q."""
    confidences = shares[:, 0]
    q_ids: list[Sequence[int]] = [()] * len(ranked)
    q_probs: list[Sequence[float]] = [()] * len(ranked)
    if sparse_q:
        # float32 values cross the wire unchanged, so the target sees exactly the q that is drawn
        # from. The confidence is the largest of them, as it must not tell which token was drawn.
        ids, probs = sparse_q
        confidences = np.where(needs_q, probs[:, 0], confidences)
        sizes = ((probs > 0).sum(1) * needs_q).tolist()
        q_ids = [row[:n] for row, n in zip(ids.astype(np.int64).tolist(), sizes, strict=True)]
        q_probs = [row[:n] for row, n in zip(probs.tolist(), sizes, strict=True)]
    confidences = np.where(confidences > 0, np.minimum(confidences, 1), 0)  # logits may be NaN
    others: list[Sequence[tuple[int, float]]] = [()] * len(ranked)
    if alternatives:
        rest = np.maximum(1 - shares[:, :1], shares[:, 1:].sum(1, keepdims=True) + 1e-30)
        rows = zip(ranked[:, 1:].tolist(), (shares[:, 1:] / rest).tolist(), strict=True)
        others = [[pair for pair in zip(*row, strict=True) if pair[1] > 0] for row in rows]
    return list(map(Draft, ranked[:, 0].tolist(), q_ids, q_probs, confidences.tolist(), others))
