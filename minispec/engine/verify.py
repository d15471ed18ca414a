"""Turns a pass's logits into each request's verdict, with one wait for the device.

Each token of a proposal gets a *pick*: the token that plain decoding would write after it. Drafts
are accepted while they equal their parents' picks, and the last pick ends the round.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from msgspec import Struct

from minispec.api.drafts import accepted_path
from minispec.engine.device.transfer import Download
from minispec.engine.request import Request
from minispec.engine.sampling.penalties import adjust
from minispec.engine.sampling.picks import OPEN, Picker
from minispec.engine.sampling.rows import RunTail, eagerly
from minispec.engine.sampling.scores import PickLogprobs, score_prompts, tokens_to_score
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
        run: RunTail = eagerly,
        processed_logprobs: bool = False,
    ) -> None:
        self._work = [item for item in work if item.num_picks]
        self._scored = [item for item in work if item.request.scored is not None]
        self.undecided: list[Request] = []  # after `wait`: there was no time for their masks
        self.redrawn: list[Request] = []  # after `wait`: their entry of `picks` was `OPEN`
        self._download = download
        self._prompt_summary = torch.empty(0, device=logits.device)
        if self._scored:
            self._prompt_summary, logits = score_prompts(logits, work)
        self._logits = logits
        self._logprobs = PickLogprobs(logits, self._work, processed_logprobs)  # before `adjust`
        adjust(logits, self._work)
        self._picker = Picker(self._work, run)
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
            count = len(tokens_to_score(item))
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
