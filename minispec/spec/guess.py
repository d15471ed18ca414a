"""Turns the drafter's logits into its next guesses."""

from collections.abc import Sequence

import torch

from minispec.engine.request import Draft
from minispec.engine.runner import to_host
from minispec.engine.sampling import draw, fresh_noise, probabilities, shared_noise
from minispec.spec.session import Session

Q_SIZE = 16  # on real models, acceptance with the top 16 equals that with the whole distribution
CANDIDATES = 256  # a seeded draw sends no q, so it can afford more


def guess(
    logits: torch.Tensor, sessions: Sequence[Session], generator: torch.Generator
) -> list[Draft]:
    """One guess for each row of `logits` [sessions, vocabulary]. The generator is a CPU's."""
    for index, session in enumerate(sessions):
        row, request = logits[index : index + 1], session.request
        if session.vocab_size < row.shape[-1]:
            row[:, session.vocab_size :] = -torch.inf
        request.sampler.adjust(row, request.tokens, request.drafts)
    if all(session.request.sampler.params.greedy for session in sessions):
        return [Draft(token) for token in logits.argmax(-1).tolist()]
    values, ids = to_host(logits.topk(min(CANDIDATES, logits.shape[-1])))
    rows = zip(sessions, values.split(1), ids.long().split(1), strict=True)
    return [_draw(*row, generator) for row in rows]


def _draw(
    session: Session, logits: torch.Tensor, ids: torch.Tensor, generator: torch.Generator
) -> Draft:
    sampler = session.request.sampler
    if sampler.params.greedy:
        return Draft(int(ids[0, 0]))
    if sampler.noise_key is not None:
        q = probabilities(logits, sampler.params)
        position = session.request.length + session.window.skipped
        return Draft(int(ids[0, draw(q, shared_noise([sampler.noise_key], [position], ids))]))
    q, ids = probabilities(logits[:, :Q_SIZE], sampler.params), ids[:, :Q_SIZE]
    # float32 values cross the wire unchanged, so the target sees exactly the q that is drawn from.
    token = int(ids[0, draw(q, fresh_noise(q, generator))])
    return Draft(token, ids[q > 0].tolist(), q[q > 0].tolist())
