"""Rules out the tokens that grammars forbid, for a whole batch and with one upload.

On a GPU the host computes the masks while the pass, which is already launched, runs.
"""

import itertools
import time
from collections.abc import Sequence

import numpy as np
import torch

from minispec.engine.device.transfer import upload
from minispec.engine.work import Work

STEP_S = 0.2  # of CPU time for all masks. Outputs that it leaves out pick again in the next step


def apply_masks(logits: torch.Tensor, work: Sequence[Work]) -> None:
    """Change `logits` [picks, vocabulary] in place. Each row has the mask of its own path.

    A row without a state is left alone: `Constraint.accept` never takes its pick.
    """
    firsts = itertools.accumulate([item.num_picks for item in work], initial=0)
    turns = [
        (constraint, item, first)
        for item, first in zip(work, firsts, strict=False)
        if (constraint := item.request.sampler.constraint) and item.num_picks
    ]
    # The cheapest go first, so that slow grammars delay only one another.
    turns.sort(key=lambda turn: turn[0].grammar.turn_s / (1 + turn[0].put_off))
    masks: dict[int, np.ndarray] = {}  # by row
    deadline_s = time.thread_time() + STEP_S
    for number, (constraint, item, first) in enumerate(turns):
        if number and time.thread_time() > deadline_s:
            constraint.put_off += 1
            continue
        for row, state in enumerate(constraint.states(item.paths()), first):
            if state:
                masks[row] = state.mask
        if constraint.failure:
            item.request.error = f"the grammar cannot be followed: {constraint.failure}"
    if not (rows := sorted(masks)):
        return
    arrays = [
        np.array(rows),
        np.stack([masks[row] for row in rows]),
        1 << np.arange(8, dtype=np.uint8),
    ]
    index, allowed, bits = upload(arrays, logits.device)
    forbidden = ((allowed[..., None] & bits) == 0).flatten(1)[:, : logits.shape[1]]
    if len(rows) == len(logits):
        logits.masked_fill_(forbidden, -torch.inf)
    else:
        logits[index] = logits[index].masked_fill_(forbidden, -torch.inf)
