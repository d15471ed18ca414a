"""An engine's running totals, for its log line and its metrics."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from minispec.engine.proposer import Outcome
from minispec.engine.text.completion import Completion
from minispec.outputs import Speculation

BUCKETS_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS_S) + 1))
    total_s: float = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(BUCKETS_S, seconds)] += times
        self.total_s += seconds * times


@dataclass
class Stats:
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generation_tokens: int = 0
    speculation: Speculation = field(default_factory=Speculation)
    accepted_at: Counter[int] = field(default_factory=Counter)  # by position in the proposal
    finished: Counter[str] = field(default_factory=Counter)  # by finish reason
    first_token: Histogram = field(default_factory=Histogram)
    per_token: Histogram = field(default_factory=Histogram)
    end_to_end: Histogram = field(default_factory=Histogram)

    def record(self, completion: Completion, outcome: Outcome, count: int, now_s: float) -> None:
        """Count one step's `count` new tokens, here and in the request's own result."""
        result, request = completion.result, completion.request
        self.generation_tokens += count
        if len(completion.output.token_ids) > count:
            self.per_token.observe((now_s - completion.last_token_s) / count, count)
        elif completion.output.index == 0:
            result.num_cached_tokens = request.cached_tokens or 0
            self.prompt_tokens += len(result.prompt_token_ids)
            self.cached_prompt_tokens += result.num_cached_tokens
            self.first_token.observe(now_s - completion.arrived_s)
        completion.last_token_s = now_s
        if outcome.drafted:
            self.speculation.add(outcome.drafted, outcome.accepted)
            result.speculation.add(outcome.drafted, outcome.accepted)
            self.accepted_at.update(range(outcome.accepted))
