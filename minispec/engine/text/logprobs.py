"""The log-probabilities that a request asks to see."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from minispec.api.outputs import Logprob, Logprobs
from minispec.engine.text.tokenizer import Tokenizer


def summarise(logprobs: torch.Tensor, tokens: torch.Tensor, top: int) -> torch.Tensor:
    """Reduce [rows, vocabulary] on the device to [rows, 1 + top, (id, logprob, rank)]."""
    ids = torch.cat([tokens[:, None], logprobs.topk(min(top, logprobs.shape[-1])).indices], 1)
    values = logprobs.gather(1, ids)
    ranks = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
    ranks[:, 0] = (logprobs > values[:, :1]).sum(-1, dtype=torch.int32) + 1
    return torch.stack([ids.float(), values, ranks.float()], -1)  # ids below 2**24 are exact


def unpack(summary: np.ndarray, top: int, tokenizer: Tokenizer) -> list[Logprobs]:
    """Rows of a summary, for a request that wants `top` alternatives of those that it holds."""
    return [
        {
            int(token): Logprob(value, int(rank), tokenizer.token_text(int(token)))
            for token, value, rank in row
        }
        for row in summary[:, : 1 + top].tolist()
    ]


class Packed(Sequence[Logprobs | None]):
    """Stands in for a growing list of `Logprobs`, and unpacks only the positions that are read.

    An alternative takes 12 bytes here. As an object it takes 200, and the garbage collector's time.
    """

    def __init__(self, top: int, tokenizer: Tokenizer, unscored: int = 0) -> None:
        """The first `unscored` positions read as None."""
        self._top = top
        self._tokenizer = tokenizer
        self._unscored = unscored
        self._values = array("f")
        self._row_size = 3

    def append_rows(self, summary: np.ndarray) -> None:
        rows = summary[:, : 1 + self._top].astype(np.float32)
        self._row_size = 3 * rows.shape[1]  # a small vocabulary has fewer alternatives than `top`
        self._values.frombytes(rows.tobytes())

    def __len__(self) -> int:
        return self._unscored + len(self._values) // self._row_size

    def __getitem__(self, index: int | slice) -> Any:
        found = range(len(self))[index]
        if isinstance(found, range):
            return [self[position] for position in found]
        if found < self._unscored:
            return None
        start = (found - self._unscored) * self._row_size
        row = np.frombuffer(self._values[start : start + self._row_size], np.float32)
        return unpack(row.reshape(1, -1, 3), self._top, self._tokenizer)[0]


def extend(scores: list[Any] | Packed, summary: np.ndarray, top: int, tokenizer: Tokenizer) -> None:
    if isinstance(scores, Packed):
        scores.append_rows(summary)
    else:
        scores += unpack(summary, top, tokenizer)
