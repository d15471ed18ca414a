"""Live measurements of what rounds cost and yield."""

import itertools
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minispec.spec.policy.calibration import Calibration
from minispec.spec.policy.costs import CostCurve
from minispec.spec.policy.matches import MatchRecord
from minispec.spec.policy.plan import Measurements

MANY_PROPOSALS = 256
FIRST_ANSWER_TOKENS = 32  # expected of an answer, until some have ended
GROWN_SPEEDUP = 1.25  # at most this is expected of a batch that has just more than doubled
WARM_UP_WEIGHT = 3  # a timing at warm-up counts as this many passes, since nothing disturbs it
CAP_STEPS = 4
CAP_FLOOR_S = 0.06


@dataclass
class Average:
    """Exponentially weighted, and the plain mean while there are few samples."""

    weight: float
    value: float = 0.0
    samples: int = 0

    def add(self, sample: float) -> None:
        self.samples += 1
        self.value += (sample - self.value) * max(self.weight, 1 / self.samples)

    def forget(self) -> None:
        self.value, self.samples = 0.0, 0


class Meter:
    def __init__(self, num_drafts: int, tree_nodes: int | None = None) -> None:
        self.num_drafts = num_drafts
        self.tree_nodes = tree_nodes
        self.verify_s = Average(0.2)
        self.draft_s = Average(0.2)
        self.plain_s: dict[int, Average] = defaultdict(lambda: Average(0.2))  # by batch size
        # L starts halfway, so that one early rejection does not stop all waiting for drafts.
        self.accepted_length = Average(0.05, value=1 + num_drafts / 2, samples=2)
        self.costs = CostCurve()
        self.padded: Callable[[Any], Any] = lambda tokens: tokens  # to what the device computes
        self.context_tokens = 0  # of the sequences in this round's pass
        self._context_token_s = 0.0  # where it is not known, the curve's level follows the contexts
        self.calibration = Calibration()  # of the drafter with the most sessions
        self.matches = MatchRecord()
        self.answer_tokens = Average(0.2, FIRST_ANSWER_TOKENS, samples=1)
        self.prompt_token_s = Average(0.2)  # the target's time for one
        self.reply_s = Average(0.2)
        self.step_s = Average(0.2)
        self.level_s = Average(0.2)
        self._gain = Average(0.1, value=1, samples=1)  # a request's tokens in a round
        self._length = Average(0.1, value=1, samples=1)  # a round's time, in plain passes
        self._batch = Average(0.1)  # of the rounds in those two
        self.spent_s = 0.0  # on all the rounds so far
        self.plain_would_s = 0.0  # what plain decoding would have spent on their tokens
        self._last_step_s = 0.0
        self._lengths: deque[list[int]] = deque(maxlen=8)  # of the last passes' proposals
        self._longest: int | None = None
        self._prompt_tokens = deque([0] * 5, maxlen=5)  # beside the decoding of the last passes

    def start_from(self, by_tokens: Mapping[int, float], context_token_s: float) -> None:
        """Take the costs that were timed at warm-up."""
        self._context_token_s = context_token_s
        for tokens, seconds in [*by_tokens.items()] * WARM_UP_WEIGHT:
            if seconds > 0:
                self.costs.add(int(self.padded(tokens)), seconds)
        self.costs.doubt_level()

    def pass_s(self, tokens: Any) -> Any:
        """The time of a pass by its tokens, or 0 before the first. It takes arrays too."""
        return self.costs(self.padded(tokens)) + self._context_s

    @property
    def _context_s(self) -> float:
        """Drafts add nothing to it, so long contexts make them cheaper than they would seem."""
        return self.context_tokens * self._context_token_s

    def record(
        self,
        seconds: float,
        outcomes: Sequence[tuple[int, int]],
        tokens: int,
        waited_s: float,
        prompt_tokens: int = 0,
    ) -> None:
        """One pass, with each request's numbers of drafted and accepted tokens."""
        self._last_step_s = seconds
        lengths = [drafted for drafted, _ in outcomes if drafted]
        drafted = sum(lengths)
        accepted = sum([accepted for _, accepted in outcomes])
        if drafted:
            self.accepted_length.add(1 + accepted / len(lengths))
        if not (decoding := tokens - prompt_tokens - drafted):
            return  # prompts alone say little about a round
        self._lengths.append(lengths)
        recent = sorted(itertools.chain(*self._lengths))
        self._longest = recent[-len(recent) // 20] if len(recent) >= MANY_PROPOSALS else None
        self._prompt_tokens.append(prompt_tokens)
        self.costs.add(int(self.padded(tokens)), max(seconds - self._context_s, seconds / 10))
        pass_s, decoding_s, plain_s = self.pass_s(
            np.array([tokens, tokens - prompt_tokens, tokens - drafted])
        ).tolist()
        self.verify_s.add(seconds * decoding_s / pass_s)  # less the prompts' share
        if not drafted:
            self.plain_s[len(outcomes)].add(seconds * decoding_s / pass_s)
        self._follow_batch(decoding)
        self._gain.add(1 + accepted / decoding)
        self._length.add((pass_s + waited_s) / plain_s)
        self.spent_s += pass_s + waited_s
        self.plain_would_s += plain_s * (1 + accepted / decoding)

    def measurements(
        self,
        rollback_ratio: float,
        batch_size: int,
        others: int = 0,
        reading: bool = False,
        unsettled: bool = False,
    ) -> Measurements:
        # A drafter that never errs has no repair to time. T_D means nothing before there is a T_T.
        untimed_s = self.step_s.value if self.verify_s.samples else 0.0
        return Measurements(
            self.verify_s.value,
            self.draft_s.value or untimed_s,
            self.accepted_length.value,
            rollback_ratio,
            self.num_drafts,
            batch_size,
            self._plain_s(batch_size),
            self.pass_s,
            self.calibration.acceptance,
            self.reply_s.value,
            self.step_s.value,
            self.speedup,
            others,
            reading,
            statistics.median_low(self._prompt_tokens),
            self._longest,
            self.tree_nodes,
            unsettled,
            self.level_s.value,
        )

    def _follow_batch(self, size: int) -> None:
        """A small batch's speed-up would price all of a large one's drafts out of its passes."""
        if size > 2 * self._batch.value and self.speedup > GROWN_SPEEDUP:
            self._gain = Average(self._gain.weight, GROWN_SPEEDUP, samples=1)
            self._length = Average(self._length.weight, 1, samples=1)
            self._batch.forget()
        self._batch.add(size)

    def _plain_s(self, batch_size: int) -> float:
        """As timed for this size. Once any size is timed, the curve stands in for the others."""
        if batch_size in self.plain_s:
            return self.plain_s[batch_size].value
        return float(self.pass_s(batch_size)) if self.plain_s else 0.0

    @property
    def speedup(self) -> float:
        """Of the last rounds over plain decoding, waits included."""
        return self._gain.value / self._length.value

    @property
    def cap_s(self) -> float:
        """The longest wait. It follows the target alone, or a slow drafter would never miss it."""
        if not self.verify_s.samples:  # only prompts so far, which take several steps' time
            return max(CAP_FLOOR_S, self._last_step_s)
        return max(CAP_FLOOR_S, CAP_STEPS * self.verify_s.value)
