"""An engine's running totals, for its log line and its metrics."""

from collections import Counter
from dataclasses import dataclass, field

from prometheus_client import Histogram

from minispec.api.outputs import Speculation
from minispec.engine.completion import Completion
from minispec.engine.request import Outcome

BUCKETS_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


@dataclass
class Stats:
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generation_tokens: int = 0
    speculation: Speculation = field(default_factory=Speculation)
    dropped_proposals: int = 0  # no tree, or with an id out of range
    depths: Counter[int] = field(default_factory=Counter)  # proposals, by their deepest draft
    accepted_at: Counter[int] = field(default_factory=Counter)  # by depth in the proposal
    finished: Counter[str] = field(default_factory=Counter)  # by finish reason

    def __post_init__(self) -> None:
        self.first_token = _histogram("time_to_first_token", "From arrival to the first token.")
        self.per_token = _histogram("inter_token_latency", "From one output token to the next.")
        self.end_to_end = _histogram("e2e_request_latency", "From arrival to the last token.")

    @property
    def drafted_at(self) -> Counter[int]:
        """How many proposals had a draft at each depth, counted from 0 like `accepted_at`."""
        depths = dict(self.depths)
        reached = range(max(depths, default=0))
        return Counter({at: sum(n for depth, n in depths.items() if depth > at) for at in reached})

    def record(self, completion: Completion, outcome: Outcome, count: int, now_s: float) -> None:
        """Count one step's `count` new tokens, here and in the request's own result."""
        result, request = completion.result, completion.request
        self.generation_tokens += count
        if completion.last_token_s is not None:
            for _ in range(count):
                self.per_token.observe((now_s - completion.last_token_s) / count)
        elif completion.output.index == 0:
            result.num_cached_tokens = request.cached_tokens or 0
            self.prompt_tokens += len(result.prompt_token_ids)
            self.cached_prompt_tokens += result.num_cached_tokens
            self.first_token.observe(now_s - completion.arrived_s)
        completion.last_token_s = now_s
        if outcome.drafted:
            self.speculation.add(outcome.drafted, outcome.accepted)
            result.speculation.add(outcome.drafted, outcome.accepted)
            self.depths[outcome.depth] += 1
            for depth in range(outcome.accepted):
                self.accepted_at[depth] += 1


def _histogram(name: str, meaning: str) -> Histogram:
    return Histogram(f"vllm:{name}_seconds", meaning, registry=None, buckets=BUCKETS_S)
