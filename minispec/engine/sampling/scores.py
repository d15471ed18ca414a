"""Takes the logprobs that requests ask for from a pass's logits, on the device."""

from collections.abc import Sequence

import numpy as np
import torch

from minispec.engine.device.transfer import upload
from minispec.engine.sampling.rows import SORTED_ROWS, Filters, row_settings
from minispec.engine.sampling.sampler import ALL
from minispec.engine.text.logprobs import summarise
from minispec.engine.work import Work


class PickLogprobs:
    """The distribution at the picks of the requests that ask for it.

    It is the model's own, or else `processed`: the one that is sampled from. For that, `logits`
    are read only in `summarise`, when they have had their penalties.
    """

    def __init__(self, logits: torch.Tensor, work: Sequence[Work], processed: bool) -> None:
        tops = [item.request.sampler.params.logprobs for item in work]
        self._top = max([top for top in tops if top is not None], default=None)
        if self._top is not None:
            wanted = np.repeat([top is not None for top in tops], [w.num_picks for w in work])
            [self._rows] = upload([np.flatnonzero(wanted)], logits.device)
            self._settings = row_settings(work)[0][wanted] if processed else None
            self._scores = logits if processed else logits[self._rows].log_softmax(-1)

    def summarise(self, picks: torch.Tensor) -> torch.Tensor:
        if self._top is None:
            return torch.empty(0, device=picks.device)
        tokens = picks[self._rows].clamp(min=0)
        if self._settings is None:
            return summarise(self._scores, tokens, self._top)
        parts = []
        for first in range(0, len(tokens), SORTED_ROWS):
            own = slice(first, first + SORTED_ROWS)
            logprobs = _processed(self._scores[self._rows[own]], self._settings[own], tokens[own])
            parts.append(summarise(logprobs, tokens[own], self._top))
        return torch.cat(parts)


def _processed(logits: torch.Tensor, settings: np.ndarray, tokens: torch.Tensor) -> torch.Tensor:
    """As in vLLM, a greedy row has no temperature and no filters."""
    settings = settings.copy()
    settings[settings["temperature"] == 0] = (1, 1, 0, ALL, 0)
    filtered = (settings["top_k"] < ALL) | (settings["top_p"] < 1) | (settings["min_p"] > 0)
    *arrays, has_filter = upload([*Filters.arrays(settings), filtered[:, None]], logits.device)
    filters = Filters.unpack(*arrays)
    logits = logits / filters.temperature
    if filtered.any():
        values = logits.sort(descending=True).values
        dropped = filters.truncate(values.softmax(1)) == 0
        least = values.masked_fill_(dropped, torch.inf).amin(1, keepdim=True)
        least = least.minimum(logits.gather(1, tokens[:, None]))  # a draw may round the other way
        logits.masked_fill_((logits < least) & has_filter, -torch.inf)
    return logits.log_softmax(1)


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
