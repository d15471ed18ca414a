"""One request's sampling settings, kept as a row that a batch's arrays are joined from."""

import hashlib
import struct
from collections.abc import Collection

import numpy as np

from minispec.api.params import SamplingParams
from minispec.engine.sampling.constraint import Constraint
from minispec.engine.sampling.history import History
from minispec.engine.text.grammar import Grammar

# The row of a request, and its layout for `struct`, which packs one far sooner than NumPy does.
SETTINGS = np.dtype(
    [("temperature", "<f4"), ("top_p", "<f4"), ("min_p", "<f4"), ("top_k", "<i8"), ("key", "<i8")]
)
_ROW = struct.Struct("<fffqq")
ALL = 2**31  # as `top_k`
KEY_BITS = 63


class Sampler:
    """All the randomness of a request is hashed from its `key`.

    Once the key is `shared`, a drafter may know it, and so can guess a draw. Each token is then
    the same whatever is proposed. Until then, drafts are judged by rejection sampling.

    A grammar shares it from the start. Forced drafts come sooner than others, so how many are at
    hand tells something of what they are, and that would bias rejection sampling.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt_len: int,
        end_tokens: Collection[int] = (),
        key: int = 0,
        shared: bool = False,
        grammar: Grammar | None = None,
    ) -> None:
        self.params = params
        self.prompt_len = prompt_len
        self.end_tokens = frozenset(end_tokens)
        self.key = key
        self.greedy = params.greedy
        self.exact = shared or self.greedy or grammar is not None  # the picks are fixed in advance
        top_k = params.top_k if params.top_k > 0 else ALL
        temperature = 0.0 if self.greedy else params.temperature
        self.row = _ROW.pack(temperature, params.top_p, params.min_p, top_k, key)
        self.history = History(params, end_tokens) if History.is_needed(params) else None
        self.constraint: Constraint | None = None
        if grammar:
            self.constrain(grammar)

    @property
    def noise_key(self) -> int | None:
        """The key, if a drafter may know it and has a use for it."""
        return self.key if self.exact and not self.greedy else None

    @property
    def reads_output(self) -> bool:
        """Whether the host needs the last token to sample the next."""
        return bool(self.constraint or (self.history and self.history.penalised))

    def share_key(self) -> None:
        self.exact = True

    def constrain(self, grammar: Grammar) -> None:
        """From the output's first token on. It takes `min_tokens` over, as the two can conflict."""
        self.constraint = Constraint(grammar, self.end_tokens, self.params.min_tokens)
        if self.history:
            self.history = History(self.params, end_tokens=())


def seeded_key(seed: int, index: int) -> int:
    """The key of choice `index` of a seeded request."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{index}".encode()).digest()[:8]) >> 64 - KEY_BITS
