"""The tokens whose logits a request changes, as a table that grows with its text."""

import itertools
from array import array
from collections.abc import Collection

import numpy as np

from minispec.api.params import SamplingParams

# An entry of the table. Float32 holds the ids and counts exactly.
FIELDS = TOKEN, SEEN, COUNT, BIAS, BANNED = range(5)  # COUNT is in the output alone
WIDTH = len(FIELDS)


class History:
    """Has an entry for each token that is penalised, biased, or banned before `min_tokens`."""

    def __init__(self, params: SamplingParams, end_tokens: Collection[int]) -> None:
        self.penalised = _is_penalised(params)
        self._bias = params.logit_bias or {}
        self._banned = end_tokens if params.min_tokens else ()
        self.forget()

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        return _is_penalised(params) or bool(params.logit_bias or params.min_tokens)

    def forget(self) -> None:
        """Start anew. Call when committed tokens are taken back."""
        tokens = [*self._bias, *(token for token in self._banned if token not in self._bias)]
        table = np.zeros((len(tokens), WIDTH), np.float32)  # thousands, for each choice
        table[:, TOKEN] = tokens
        table[: len(self._bias), BIAS] = list(self._bias.values())
        if self._banned:
            table[:, BANNED] = [token in self._banned for token in tokens]
        self.table = array("f", table.tobytes())
        self._entries = dict(zip(tokens, itertools.count()))
        self._read = 0

    def read(self, tokens: list[int], length: int, prompt_len: int) -> None:
        """Count what is new among the first `length` tokens."""
        if not self.penalised:
            return
        border = min(length, max(self._read, prompt_len))
        for token in dict.fromkeys(tokens[self._read : length]):
            self.table[self.entry(token) * WIDTH + SEEN] = 1
        for token in tokens[border:length]:
            self.table[self.entry(token) * WIDTH + COUNT] += 1
        self._read = length

    def entry(self, token: int) -> int:
        """The number of this token's entry, which is added if there is none."""
        if token not in self._entries:
            self._entries[token] = len(self._entries)
            self.table.extend((token, 0, 0, 0, 0))
        return self._entries[token]


def _is_penalised(params: SamplingParams) -> bool:
    return bool(
        params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    )
