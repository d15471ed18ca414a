"""Takes the logprobs that requests ask for from a pass's logits, on the device."""

from collections.abc import Sequence

import numpy as np
import torch

from minispec.engine.device.transfer import upload
from minispec.engine.text.logprobs import summarise
from minispec.engine.work import Work


class PickLogprobs:
    """The model's own distribution at the picks of the requests that ask for it."""

    def __init__(self, logits: torch.Tensor, work: Sequence[Work]) -> None:
        tops = [item.request.sampler.params.logprobs for item in work]
        self._top = max([top for top in tops if top is not None], default=None)
        if self._top is not None:
            wanted = np.repeat([top is not None for top in tops], [w.num_picks for w in work])
            [self._rows] = upload([np.flatnonzero(wanted)], logits.device)
            self._logprobs = logits[self._rows].log_softmax(-1)

    def summarise(self, picks: torch.Tensor) -> torch.Tensor:
        if self._top is None:
            return torch.empty(0, device=picks.device)
        return summarise(self._logprobs, picks[self._rows].clamp(min=0), self._top)


def score_prompts(logits: torch.Tensor, work: Sequence[Work]) -> tuple[torch.Tensor, torch.Tensor]:
    """The summary of the prompt tokens that are scored, and the logits that are left to pick."""
    rows: list[int] = []
    tokens: list[int] = []
    pick_rows: list[int] = []
    first = top = 0
    for item in work:
        if (scored := item.request.scored) is not None:
            own = tokens_to_score(item)
            row = first + scored - 1 - item.start  # a token is scored by the row before it
            rows += range(row, row + len(own))
            tokens += own
            top = max(top, item.request.sampler.params.prompt_logprobs or 0)
        first += item.num_logits
        pick_rows += range(first - item.num_picks, first)
    arrays = [np.array(each, np.int64) for each in (rows, tokens, pick_rows)]
    index, ids, pick_index = upload(arrays, logits.device)
    return summarise(logits[index].log_softmax(-1), ids, top), logits[pick_index]


def tokens_to_score(item: Work) -> list[int]:
    return item.request.tokens[item.request.scored : item.end + 1]
