"""Lets a user's rule decide which drafts stand, in place of the engine's own."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from minispec.api.drafts import ROOT, Draft
from minispec.api.errors import MinispecError
from minispec.engine.device.transfer import Download, upload
from minispec.engine.request import Request
from minispec.engine.sampling.rows import Filters, row_settings
from minispec.engine.verify import NOT_NUMBERS, Verification
from minispec.engine.work import Work


class Trial(NamedTuple):
    """One request's proposal, after the target's pass. Row 0 is for the token after the committed
    ones, and row i + 1 for the token after draft i."""

    request: Request
    drafts: Sequence[Draft]
    parents: Sequence[int]  # of each draft, in a chain too; -1 is the last committed token
    p: torch.Tensor  # [1 + drafts, vocabulary], on the CPU: what plain decoding would draw from
    picks: Sequence[int]  # for each row, the token that the engine's own rule would write
    generator: torch.Generator  # for the rule's own draws, seeded by the request and its length

    def q(self, index: int) -> torch.Tensor:
        """[vocabulary]: what a draft was drawn from. One that was chosen has it all."""
        draft, q = self.drafts[index], torch.zeros(self.p.shape[1])
        q[list(draft.q_ids) or [draft.token]] = torch.tensor(list(draft.q_probs) or [1.0])
        return q


# Returns the indexes of the accepted drafts, from the root down, and the token to follow them.
AcceptanceRule = Callable[[Trial], tuple[Sequence[int], int]]


class RuledVerification(Verification):
    """It works on one request at a time, and waits for the device for each."""

    def __init__(
        self,
        logits: torch.Tensor,
        work: Sequence[Work],
        download: Callable[[Sequence[torch.Tensor]], Download],
        rule: AcceptanceRule,
        processed_logprobs: bool,
    ) -> None:
        super().__init__(logits, work, download, processed_logprobs=processed_logprobs)
        self._rule = rule
        self._paths: dict[Request, Sequence[int]] = {}

    def _settled(self) -> Sequence[np.ndarray]:
        picks, first = super()._settled()[0].astype(np.int64), 0
        for item in self._work:
            rows = slice(first, first := first + item.num_picks)
            # Rounds without drafts too: a plan's choice of none may follow the noise of `picks`.
            if (
                item.decodes
                and item.request.sampler.params.speculative
                and picks[rows.start] != NOT_NUMBERS
            ):
                self._apply_rule(item, self._logits[rows], picks[rows])
        self.picks.copy_(upload([picks], self.picks.device)[0])
        return self._fetch().wait()  # with the logprobs of the rule's tokens

    def _accepted(self, request: Request, picks: Sequence[int]) -> Sequence[int]:
        return self._paths.get(request, ())

    def _apply_rule(self, item: Work, logits: torch.Tensor, picks: np.ndarray) -> None:
        request, drafts = item.request, item.request.proposal
        parents = request.parents[: len(drafts)] or list(range(ROOT, len(drafts) - 1))
        generator = torch.Generator().manual_seed(hash((request.sampler.key, len(request.tokens))))
        p = _distribution(item, logits).cpu()
        answer = self._rule(Trial(request, list(drafts), parents, p, picks.tolist(), generator))
        path, token = _checked(answer, parents, p.shape[1])
        rows = [0, *[node + 1 for node in path]]
        picks[rows] = [*[drafts[node].token for node in path], token]
        self._paths[request] = path


def _distribution(item: Work, logits: torch.Tensor) -> torch.Tensor:
    """From logits that have their penalties, bias and grammar."""
    if item.request.sampler.greedy:
        return torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1.0)
    settings, _ = row_settings([item])
    filters = Filters.unpack(*upload(Filters.arrays(settings), logits.device))
    probs, ids = (logits / filters.temperature).softmax(1).sort(descending=True)
    return torch.zeros_like(probs).scatter_(1, ids, filters.truncate(probs))


def _checked(
    answer: tuple[Sequence[int], int], parents: Sequence[int], vocab_size: int
) -> tuple[list[int], int]:
    try:
        nodes, last = answer
        path, token = list(map(operator.index, nodes)), operator.index(last)
    except (TypeError, ValueError) as error:
        raise MinispecError(f"an acceptance rule returns (path, token), not {answer!r}") from error
    for above, node in zip([ROOT, *path], path, strict=False):
        if not 0 <= node < len(parents) or parents[node] != above:
            raise MinispecError(f"the acceptance rule's {path} is no path from the root")
    if not 0 <= token < vocab_size:
        raise MinispecError(f"the acceptance rule's token {token} is outside the vocabulary")
    return path, token
