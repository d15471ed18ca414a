"""An engine's running totals, for its log line and its metrics."""

from collections import Counter
from dataclasses import dataclass, field

from prometheus_client import Histogram

from minispec.api.outputs import Speculation
from minispec.engine.completion import Completion
from minispec.engine.request import Outcome

# vLLM's names, meanings and bounds, so that the two engines' histograms can be added up.
FIRST_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
STEP_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
REQUEST_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960)
BOUNDS: dict[str, tuple[float, ...]] = {
    "first": (*FIRST_S, 20, 40, 80, 160, 640, 2560),
    "step": (*STEP_S, 20, 40, 80),
    "request": (*REQUEST_S, 1920, 7680),
    "tokens": tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5)),
}
HISTOGRAMS = {
    "time_to_first_token_seconds": ("first", "From arrival to the first token."),
    "inter_token_latency_seconds": ("step", "From one step's tokens to the next, however many."),
    "request_time_per_output_token_seconds": ("step", "A sequence's mean after its first token."),
    "e2e_request_latency_seconds": ("request", "From arrival to the last token."),
    "request_queue_time_seconds": ("request", "From arrival to the first pass."),
    "request_prefill_time_seconds": ("request", "From the first pass to the first token."),
    "request_decode_time_seconds": ("request", "From the first token to the last."),
    "request_inference_time_seconds": ("request", "From the first pass to the last token."),
    "request_prompt_tokens": ("tokens", "The length of a sequence's prompt."),
    "request_generation_tokens": ("tokens", "The length of a sequence's output."),
    "request_max_num_generation_tokens": ("tokens", "The longest of a prompt's n outputs."),
}


@dataclass
class Stats:
    """Each of a prompt's `n` choices counts as a request, as in vLLM."""

    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generation_tokens: int = 0
    speculation: Speculation = field(default_factory=Speculation)
    dropped_proposals: int = 0  # no tree, or with an id out of range
    depths: Counter[int] = field(default_factory=Counter)  # proposals, by their deepest draft
    accepted_at: Counter[int] = field(default_factory=Counter)  # by depth in the proposal
    finished: Counter[str] = field(default_factory=Counter)  # by finish reason

    def __post_init__(self) -> None:
        self.histograms = {
            name: Histogram(f"vllm:{name}", meaning, registry=None, buckets=BOUNDS[kind])
            for name, (kind, meaning) in HISTOGRAMS.items()
        }
        self._lengths: dict[str, list[int]] = {}  # of ended choices, while a request has others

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
            self.histograms["inter_token_latency_seconds"].observe(now_s - completion.last_token_s)
        else:
            if completion.output.index == 0:
                result.num_cached_tokens = request.cached_tokens or 0
            self.prompt_tokens += len(result.prompt_token_ids)
            self.cached_prompt_tokens += request.cached_tokens or 0
            self.histograms["time_to_first_token_seconds"].observe(now_s - completion.arrived_s)
            completion.first_token_s = now_s
        completion.last_token_s = now_s
        if outcome.drafted:
            self.speculation.add(outcome.drafted, outcome.accepted)
            result.speculation.add(outcome.drafted, outcome.accepted)
            self.depths[outcome.depth] += 1
            for depth in range(outcome.accepted):
                self.accepted_at[depth] += 1

    def finish(self, completion: Completion, now_s: float) -> None:
        """Its last step is not recorded yet. An abort would only skew the histograms."""
        result, prompt_len = completion.result, completion.request.sampler.prompt_len
        self.finished[completion.finish_reason or ""] += 1
        generated = len(completion.request.tokens) - prompt_len
        lengths = [*self._lengths.pop(result.request_id, ()), generated]
        if len(lengths) < len(result.outputs):
            self._lengths[result.request_id] = lengths
        if completion.finish_reason == "abort":
            return
        launched_s = min(completion.launched_s, now_s)
        first_s = min(completion.first_token_s, now_s)
        figures = {
            "request_time_per_output_token_seconds": (now_s - first_s) / max(1, generated - 1),
            "e2e_request_latency_seconds": now_s - completion.arrived_s,
            "request_queue_time_seconds": launched_s - completion.arrived_s,
            "request_prefill_time_seconds": first_s - launched_s,
            "request_decode_time_seconds": now_s - first_s,
            "request_inference_time_seconds": now_s - launched_s,
            "request_prompt_tokens": prompt_len,
            "request_generation_tokens": generated,
        }
        if len(lengths) == len(result.outputs):
            figures["request_max_num_generation_tokens"] = max(lengths)
        for name, figure in figures.items():
            self.histograms[name].observe(figure)
