"""Launches a step behind one that is still in flight, so that the device never waits for the host.

The new step's tokens are the old one's picks, which only the device knows yet. Each request gets a
placeholder while the step is scheduled, and the device fills it in.
"""

import contextlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from minispec.engine.device.transfer import upload
from minispec.engine.request import Request
from minispec.engine.states import States
from minispec.engine.verify import Verification
from minispec.engine.work import Work


@dataclass
class Flight:
    """A step that is launched, and whose tokens are not read yet."""

    work: list[Work]
    verification: Verification
    started_s: float
    states: States | None
    void: set[Request] = field(default_factory=set)  # ended since, or fed a token that was redrawn


def pick_rows(
    flying: Sequence[Work], running: Container[Request], void: Container[Request]
) -> dict[Request, Sequence[int]]:
    """Each request's row of the picks. There are none if the next step needs any on the host."""
    rows: dict[Request, Sequence[int]] = {}
    row = 0
    for item in flying:
        request = item.request
        if request.scored is not None or item.tree or item.num_picks > 1:
            return {}
        if item.num_picks and request not in void:
            if request.sampler.reads_output or request not in running:
                return {}
            if request.room > 0:
                rows[request] = (row,)
        row += item.num_picks
    return rows


@contextlib.contextmanager
def placeholders(requests: Iterable[Request]) -> Iterator[None]:
    requests = list(requests)
    for request in requests:
        request.tokens.append(0)
        request.pending = 1
    try:
        yield
    finally:
        for request in requests:
            request.tokens.pop()
            request.pending = 0


@torch.inference_mode()
def feed(
    work: list[Work], sources: Mapping[Request, Sequence[int]], picks: torch.Tensor
) -> torch.Tensor:
    """Put the items with placeholders first, and return their tokens for `Batch.fed`.

    `sources` index `picks`. A pick that is no token gives token 0, and its row is void.
    """
    work.sort(key=lambda item: item.request not in sources)
    index = np.array([at for item in work for at in sources.get(item.request, ())], np.int64)
    return picks.index_select(0, *upload([index], picks.device)).clamp_(min=0)
