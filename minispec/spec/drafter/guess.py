"""Turns the drafter's logits into its next guesses."""

from collections.abc import Sequence

import torch

from minispec.engine.request import Draft
from minispec.engine.runner import to_host
from minispec.engine.sampling import draw, fresh_noise, probabilities, shared_noise
from minispec.spec.drafter.session import Session

Q_SIZE = 16  # on real models, acceptance with the top 16 equals that with the whole distribution
CANDIDATES = 256  # a seeded draw sends no q, so it can afford more
ALTERNATIVES = 4

Row = tuple[Session, Sequence[Draft]]  # what to guess after: committed tokens, then these


def guess(logits: torch.Tensor, rows: Sequence[Row], generator: torch.Generator) -> list[Draft]:
    """One guess for each row of `logits` [rows, vocabulary]. The generator is a CPU's."""
    samplers = [session.request.sampler for session, _ in rows]
    for own, (session, drafts), sampler in zip(logits.split(1), rows, samplers, strict=True):
        if session.vocab_size < own.shape[-1]:
            own[:, session.vocab_size :] = -torch.inf
        sampler.adjust(own, session.request.tokens, [draft.token for draft in drafts])
    size = CANDIDATES if any(s.exact and not s.params.greedy for s in samplers) else Q_SIZE
    values, ids = to_host(logits.topk(min(size, logits.shape[-1])))
    each = zip(rows, values.split(1), ids.long().split(1), strict=True)
    return [_draw(*row, generator) for row in each]


def _draw(row: Row, logits: torch.Tensor, ids: torch.Tensor, generator: torch.Generator) -> Draft:
    session, drafts = row
    sampler = session.request.sampler
    if sampler.params.greedy:
        return _draft(ids[0].tolist(), logits.softmax(-1)[0].tolist(), 0)
    if sampler.noise_key is not None:
        position = len(session.request.tokens) + len(drafts) + session.window.skipped
        noise = shared_noise([sampler.noise_key], [position], ids)
        scores, order = (probabilities(logits, sampler.params) / -noise.log())[0].sort(0, True)
        return _draft(ids[0, order].tolist(), (scores / scores.sum()).tolist(), 0)
    q = probabilities(logits[:, :Q_SIZE], sampler.params)
    # float32 values cross the wire unchanged, so the target sees exactly the q that is drawn from.
    q_ids, q_probs = ids[:, :Q_SIZE][q > 0].tolist(), q[q > 0].tolist()
    if not q_ids:  # the logits were not numbers
        return Draft(int(ids[0, 0]), confidence=0.0)
    draft = _draft(q_ids, q_probs, int(draw(q, fresh_noise(q, generator))))
    return draft._replace(q_ids=q_ids, q_probs=q_probs)


def _draft(ids: list[int], weights: list[float], chosen: int) -> Draft:
    """From falling weights. The confidence is the first, as it must not tell which was chosen."""
    others = [i for i in range(len(ids)) if i != chosen and weights[i] > 0]
    rest = sum(weights[i] for i in others)
    alternatives = [(ids[i], weights[i] / rest) for i in others[:ALTERNATIVES]]
    confidence = min(1.0, weights[0]) if weights[0] > 0 else 0.0
    return Draft(ids[chosen], confidence=confidence, alternatives=alternatives)
