"""Chooses the target's token at every position of a proposal, so that drafts change nothing.

Each row of logits gets a *pick*, distributed exactly as in plain decoding. A draft is accepted if
it equals its row's pick, and the first pick that differs ends the round.

- Greedy: the pick is the argmax.
- Seeded, or a draft without q: the pick is drawn from p, without a look at the draft.
- Otherwise, rejection sampling: the draft x with probability min(1, p(x)/q(x)), else a draw from
  max(0, p - q).
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from minispec.engine.request import Draft, Request
from minispec.engine.sampling import draw, fresh_noise, probabilities, shared_noise


class _Row(NamedTuple):
    number: int
    request: Request
    offset: int  # how many of the request's drafts come before the token to pick


def pick_tokens(
    logits: torch.Tensor, requests: Sequence[Request], generator: torch.Generator
) -> torch.Tensor:
    """One pick for each row. A request has a row for each draft, and one more."""
    groups: dict[tuple[float, ...], list[_Row]] = defaultdict(list)  # rows that sample alike
    first = 0
    for request in requests:
        count, params = len(request.proposal) + 1, request.sampler.params
        request.sampler.adjust(logits[first : first + count], request.tokens, request.drafts)
        if not params.greedy:
            seeded = request.sampler.noise_key is not None
            key = (params.temperature, params.top_k, params.top_p, params.min_p, seeded)
            groups[key] += [_Row(first + offset, request, offset) for offset in range(count)]
        first += count
    picks = logits.argmax(-1)
    for rows in groups.values():
        numbers = torch.tensor([row.number for row in rows]).to(logits.device)
        picks[numbers] = _sample(logits[numbers], rows, generator)
    return picks


def accepted_run(picks: Sequence[int], drafts: Sequence[int]) -> Sequence[int]:
    """The tokens to commit: the accepted drafts, then the target's own."""
    accepted = 0
    while accepted < len(drafts) and picks[accepted] == drafts[accepted]:
        accepted += 1
    return picks[: accepted + 1]


def _sample(logits: torch.Tensor, rows: list[_Row], generator: torch.Generator) -> torch.Tensor:
    sampler = rows[0].request.sampler
    p = probabilities(logits, sampler.params)
    if sampler.noise_key is not None:
        keys = [row.request.sampler.noise_key or 0 for row in rows]
        positions = [len(row.request.tokens) + row.offset for row in rows]
        return draw(p, shared_noise(keys, positions, torch.arange(p.shape[-1], device=p.device)))
    drafts = [
        request.proposal[offset] if offset < len(request.proposal) else Draft(0)
        for _, request, offset in rows
    ]
    return rejection_sample(p, drafts, generator)


def rejection_sample(
    p: torch.Tensor, drafts: Sequence[Draft], generator: torch.Generator
) -> torch.Tensor:
    """One token from each row of `p`, equal to that row's draft as often as is possible."""
    width = max(len(draft.q_ids) for draft in drafts)
    if not width:
        return draw(p, fresh_noise(p, generator))
    ids = [[*draft.q_ids, *[0] * (width - len(draft.q_ids))] for draft in drafts]
    probs = [[*draft.q_probs, *[0.0] * (width - len(draft.q_ids))] for draft in drafts]
    q = torch.zeros_like(p).scatter_add_(
        1, torch.tensor(ids).to(p.device), torch.tensor(probs).to(p)
    )
    x = torch.tensor([draft.token for draft in drafts]).to(p.device)
    p_x, q_x = p.gather(1, x[:, None])[:, 0], q.gather(1, x[:, None])[:, 0]
    # A row without q is never accepted here, and its residual is p itself.
    accept = (q_x > 0) & (fresh_noise(p_x, generator) * q_x < p_x)
    residual = (p - q).clamp_(min=0)
    residual = torch.where(
        residual.sum(-1, keepdim=True) > 0, residual, p
    )  # p = q, but for rounding
    return torch.where(accept, x, draw(residual, fresh_noise(p, generator)))
