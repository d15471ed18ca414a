"""The log-probabilities that a request asks to see."""

import numpy as np
import torch

from minispec.engine.text.tokenizer import Tokenizer
from minispec.outputs import Logprob, Logprobs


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
            int(token): Logprob(value, int(rank), tokenizer.decode([int(token)]))
            for token, value, rank in row
        }
        for row in summary[:, : 1 + top].tolist()
    ]
