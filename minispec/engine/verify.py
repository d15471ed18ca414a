"""Turns a pass's logits into each request's verdict, with one wait for the device.

Each token of a proposal gets a *pick*: the token that plain decoding would write after it. Drafts
are accepted while they equal their parents' picks, and the last pick ends the round.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from msgspec import Struct

from minispec.api.drafts import accepted_path
from minispec.engine.device.transfer import Download, upload
from minispec.engine.request import Request
from minispec.engine.sampling.penalties import adjust
from minispec.engine.sampling.picks import OPEN, Picker
from minispec.engine.text.logprobs import summarise
from minispec.engine.work import Work

NOT_NUMBERS = -2  # as a pick: the row holds a NaN or +inf, or rules out every token


class Verdict(Struct, gc=False):
    request: Request
    path: Sequence[int]  # the accepted drafts, by their index in the proposal
    tokens: list[int]  # theirs, and then the target's own
    logprobs: np.ndarray | None  # a summary for each of these tokens, if the request wants it


class Verification:
    """Queues all its work on the device when it is made. Only `wait` waits."""

    @torch.inference_mode()
    def __init__(
        self,
        logits: torch.Tensor,
        work: Sequence[Work],
        download: Callable[[Sequence[torch.Tensor]], Download],
    ) -> None:
        self._work = [item for item in work if item.num_picks]
        self._scored = [item for item in work if item.request.scored is not None]
        self.undecided: list[Request] = []  # after `wait`: there was no time for their masks
        self.redrawn: list[Request] = []  # after `wait`: their entry of `picks` was `OPEN`
        self._download = download
        self._prompt_summary = torch.empty(0, device=logits.device)
        if self._scored:
            self._prompt_summary, logits = _score_prompts(logits, work)
        self._logits = logits
        self._logprobs = _Logprobs(logits, self._work)  # before the penalties change the logits
        adjust(logits, self._work)
        self._picker = Picker(self._work)
        self.picks = self._picker.pick(logits).where(logits.amax(1).isfinite(), NOT_NUMBERS)
        self._results = self._fetch()

    def ready(self) -> bool:
        return self._results.ready()

    @torch.inference_mode()
    def wait(self) -> tuple[list[Verdict], list[tuple[Request, np.ndarray]]]:
        """A verdict for each request that picked, and a summary for each prompt that is scored."""
        picks, summary, prompt_summary = self._settled()
        scores = []
        for item in self._scored:
            count = len(_tokens_to_score(item))
            scores.append((item.request, prompt_summary[:count]))
            prompt_summary = prompt_summary[count:]
        return self._verdicts(picks.astype(np.int64).tolist(), summary), scores

    def _settled(self) -> Sequence[np.ndarray]:
        results = self._results.wait()
        if (rows := np.flatnonzero(results[0] == OPEN)).size:
            owners = [item.request for item in self._work for _ in range(item.num_picks)]
            self.redrawn = [owners[row] for row in rows]
            self._picker.settle(self._logits, self.picks, rows)
            return self._fetch().wait()
        return results

    def _accepted(self, request: Request, picks: Sequence[int]) -> Sequence[int]:
        return accepted_path(request.proposal, request.parents, picks)

    def _fetch(self) -> Download:
        summary = self._logprobs.summarise(self.picks)
        return self._download([self.picks, summary, self._prompt_summary])

    def _verdicts(self, picks: list[int], summary: np.ndarray) -> list[Verdict]:
        verdicts, first = [], 0
        for item in self._work:
            request, tokens = item.request, picks[first : first + item.num_picks]
            first += item.num_picks
            path: Sequence[int] = ()
            if request.proposal:
                path = self._accepted(request, tokens)
                if request.parents:
                    tokens = [tokens[0], *[tokens[node + 1] for node in path]]
                del tokens[len(path) + 1 :]
            if (constraint := request.sampler.constraint) and not request.error:
                count = constraint.accept(tokens)  # a draft without a mask ends the round
                tokens, path = tokens[:count], path[: max(0, count - 1)]
            own = None
            if request.sampler.params.logprobs is not None:
                own = summary[[0, *[node + 1 for node in path]]]
                summary = summary[item.num_picks :]
            if tokens:
                verdicts.append(Verdict(request, path, tokens, own))
            else:
                self.undecided.append(request)
        return verdicts


class _Logprobs:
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


def _score_prompts(logits: torch.Tensor, work: Sequence[Work]) -> tuple[torch.Tensor, torch.Tensor]:
    """The summary of the prompt tokens that are scored, and the logits that are left to pick."""
    rows: list[int] = []
    tokens: list[int] = []
    pick_rows: list[int] = []
    first = top = 0
    for item in work:
        if (scored := item.request.scored) is not None:
            own = _tokens_to_score(item)
            row = first + scored - 1 - item.start  # a token is scored by the row before it
            rows += range(row, row + len(own))
            tokens += own
            top = max(top, item.request.sampler.params.prompt_logprobs or 0)
        first += item.num_logits
        pick_rows += range(first - item.num_picks, first)
    arrays = [np.array(each, np.int64) for each in (rows, tokens, pick_rows)]
    index, ids, pick_index = upload(arrays, logits.device)
    return summarise(logits[index].log_softmax(-1), ids, top), logits[pick_index]


def _tokens_to_score(item: Work) -> list[int]:
    return item.request.tokens[item.request.scored : item.end + 1]
