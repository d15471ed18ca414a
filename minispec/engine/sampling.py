"""From logits to probabilities and noise: the same functions for the target and the drafter."""

import hashlib
from collections.abc import Collection, Sequence

import torch

from minispec.params import SamplingParams


class Sampler:
    """A request's sampling settings, and the token counts that its penalties need."""

    def __init__(
        self,
        params: SamplingParams,
        prompt_len: int,
        end_tokens: Collection[int] = (),
        noise_key: int | None = None,
    ) -> None:
        self.params = params
        self.prompt_len = prompt_len
        self.end_tokens = end_tokens
        self.noise_key = noise_key  # set for a seeded request
        self._penalised = bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )
        self._counts: torch.Tensor | None = None  # [2, vocabulary]: in the prompt, in the output
        self._counted = 0

    @property
    def exact(self) -> bool:
        """Whether the picks are fixed in advance, as they are for greedy and seeded requests."""
        return self.params.greedy or self.noise_key is not None

    def forget(self) -> None:
        """Call when committed tokens are taken back."""
        self._counts = None

    def adjust(self, logits: torch.Tensor, tokens: list[int], drafts: Sequence[int]) -> None:
        """Apply penalties, bias and `min_tokens` in place.

        `logits` [rows, vocabulary] are those after the last rows of `tokens + drafts`, so each row
        sees the drafts before it, as it would have seen them committed in plain decoding.
        """
        params, unseen = self.params, len(drafts) + 1 - len(logits)
        if self._penalised:
            in_prompt, in_output = self._count(tokens, logits)
            counts = in_output.repeat(len(logits), 1)
            for index, token in enumerate(drafts):
                counts[max(0, index + 1 - unseen) :, token] += 1
            penalty = params.repetition_penalty
            lowered = torch.where(logits > 0, logits / penalty, logits * penalty)
            logits.copy_(torch.where(counts + in_prompt > 0, lowered, logits))
            logits -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
        if params.logit_bias:
            ids, bias = (
                torch.tensor(each).to(logits.device)
                for each in zip(*params.logit_bias.items(), strict=True)
            )
            logits[:, ids] += bias
        too_short = params.min_tokens - (len(tokens) + unseen - self.prompt_len)
        if too_short > 0 and self.end_tokens:
            ids = torch.tensor(list(self.end_tokens)).to(logits.device)
            logits[:too_short].index_fill_(1, ids, -torch.inf)

    def _count(self, tokens: list[int], like: torch.Tensor) -> torch.Tensor:
        if self._counts is None:
            self._counts, self._counted = like.new_zeros(2, like.shape[-1]), 0
        border = max(self._counted, self.prompt_len)
        for row, new in enumerate((tokens[self._counted : border], tokens[border:])):
            if new:
                ids = torch.tensor(new).to(like.device)
                self._counts[row].index_add_(0, ids, like.new_ones(len(new)))
        self._counted = len(tokens)
        return self._counts


def probabilities(logits: torch.Tensor, params: SamplingParams) -> torch.Tensor:
    """The distribution [rows, vocabulary] after temperature, top-k, top-p and min-p."""
    probs = (logits / params.temperature).softmax(-1)
    top_k = params.top_k if 0 < params.top_k < probs.shape[-1] else None
    if not top_k and params.top_p == 1 and not params.min_p:
        return probs
    floor = probs.amax(-1, keepdim=True) * params.min_p
    if top_k or params.top_p < 1:
        ranked = probs.topk(top_k).values if top_k else probs.sort(descending=True).values
        if params.top_p < 1:
            total = ranked.cumsum(-1)
            last = (total[:, :-1] < params.top_p * total[:, -1:]).sum(-1, keepdim=True)
            ranked = ranked.gather(-1, last)
        floor = torch.maximum(floor, ranked[:, -1:])
    probs.masked_fill_(probs < floor, 0)
    return probs.div_(probs.sum(-1, keepdim=True))


def draw(weights: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    """Sample each row in proportion to its weights: argmax(log w + g) with Gumbel noise g."""
    return (weights / -uniform.log()).argmax(-1)


def fresh_noise(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Uniform noise in (0, 1)."""
    return torch.empty_like(like).uniform_(generator=generator).clamp_(min=1e-30)


def noise_key(seed: int, index: int) -> int:
    """The 63-bit key of choice `index` of a seeded request."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{index}".encode()).digest()[:8]) >> 1


def shared_noise(keys: list[int], positions: list[int], token_ids: torch.Tensor) -> torch.Tensor:
    """Uniform noise in (0, 1) [rows, ids] that depends only on key, position and token id.

    Target and drafter compute the same noise, so the drafter can guess a seeded draw, and the
    target's draw does not depend on the drafter.
    """
    key, position = torch.tensor([keys, positions]).to(token_ids.device)[:, :, None]
    bits = _mix(_mix(key + position * _GOLDEN) + token_ids * _GOLDEN)
    return ((bits & (2**23 - 1)).float() + 0.5) / 2**23


_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def _mix(x: torch.Tensor) -> torch.Tensor:
    """SplitMix64's finaliser. Products wrap round; the masks make the shifts unsigned."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * (factor - 2**64)
    return x ^ ((x >> 31) & (2**33 - 1))
