"""What a contender achieved, and the row of results that sums it up."""

import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from minispec.bench.client import Answer
from minispec.bench.report import Row


@dataclass
class Sample:
    """One contender's way through the workload, or a part of it."""

    answers: list[Answer] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # `totals`, `seconds`, and the servers'
    user_latencies_s: list[float] = field(default_factory=list)  # at the drafter's own API

    @property
    def output_tokens_per_s(self) -> float:
        return self.counts["tokens"] / self.counts["seconds"]

    @property
    def decode_tokens_per_s(self) -> float:
        return _ratio(self.counts, "decode_tokens", "decode_s") or 0.0

    @property
    def summary(self) -> str:
        text = f"{self.counts['tokens']} tokens in {self.counts['seconds']:.2f} s, "
        text += f"{self.output_tokens_per_s:.1f} tokens/s"
        gain = _gains(self.counts)["tokens_per_pass"] or 1
        return f"{text}, {gain:.2f} tokens a pass" if gain > 1 else text

    def add(self, other: "Sample") -> None:
        self.answers += other.answers
        self.counts.update(other.counts)
        self.user_latencies_s += other.user_latencies_s


def totals(answers: Iterable[Answer]) -> Counter[str]:
    """A request decodes from its first token on."""
    counts = Counter[str]()
    for answer in answers:
        decoding = {"decode_tokens": answer.tokens - 1, "decode_s": answer.last_s - answer.first_s}
        counts.update({"tokens": answer.tokens, "passes": answer.passes, **decoding})
        counts.update({key: answer.speculation.get(key, 0) for key in ("rounds", "accepted")})
    return counts


def sum_up(own: list[Sample], plain: list[Sample], greedy: bool) -> Row:
    """Each has a sample for each repeat. Speeds are their medians, and other figures pool them."""
    pooled = Sample()
    for sample in own:
        pooled.add(sample)
    answers, counts = pooled.answers, pooled.counts
    depths = range(sum(key.startswith("drafted_at/") for key in counts))
    modes = {key[5:]: count for key, count in counts.items() if key.startswith("mode/")}
    row = _gains(counts)
    for speed in ("output", "decode"):
        values, base = (
            [getattr(s, f"{speed}_tokens_per_s") for s in each] for each in (own, plain)
        )
        ratios = [value / other for value, other in zip(values, base, strict=False) if other]
        row[f"{speed}_tokens_per_s"] = statistics.median(values)
        row[f"{speed}_tokens_per_s_repeats"] = values
        row[f"{speed}_speedup"] = statistics.median(ratios) if ratios else None
    return row | {
        "output_tokens": own[0].counts["tokens"],
        "time_to_first_token_s": _percentiles([a.first_s - a.sent_s for a in answers]),
        "time_per_token_s": _percentiles(
            [(a.last_s - a.first_s) / (a.tokens - 1) for a in answers if a.tokens > 1]
        ),
        "drafted_by_position": [counts[f"drafted_at/{depth}"] for depth in depths],
        "accepted_by_position": [counts[f"accepted_at/{depth}"] for depth in depths],
        "rollback_ratio": _ratio(counts, "rollbacks", "requests"),
        "mode_shares": {mode: count / sum(modes.values()) for mode, count in modes.items()},
        "timeouts": int(counts["timeouts"]),
        "drafter_tokens_per_s": _ratio(counts, "user_tokens", "seconds"),
        "drafter_request_s": _percentiles(pooled.user_latencies_s),
        "same_as_plain": _share_of_same_text(own, plain) if greedy else None,
        "categories": _by_category(answers, [a for sample in plain for a in sample.answers]),
    }


def _ratio(counts: Counter[str], part: str, whole: str) -> float | None:
    return counts[part] / counts[whole] if counts[whole] else None


def _gains(counts: Counter[str]) -> Row:
    """`rounds` are only the passes with drafts, so the accepted length flatters a shy proposer."""
    return {
        "tokens_per_pass": _ratio(counts, "decode_tokens", "passes"),
        "drafted_share": _ratio(counts, "rounds", "passes"),
        "accepted_length": 1 + (_ratio(counts, "accepted", "rounds") or 0.0),
    }


def _by_category(own: list[Answer], plain: list[Answer]) -> dict[str, Row]:
    ours, theirs = _totals_by_category(own), _totals_by_category(plain)
    rows = {}
    for category, counts in ours.items():
        speed, base = (
            _ratio(each, "decode_tokens", "decode_s")
            for each in (counts, theirs.get(category, Counter()))
        )
        speeds = {"decode_tokens_per_s": speed, "decode_speedup": speed and base and speed / base}
        rows[category] = _gains(counts) | speeds
    return rows


def _totals_by_category(answers: list[Answer]) -> dict[str, Counter[str]]:
    groups: dict[str, list[Answer]] = {}
    for answer in answers:
        if answer.category:
            groups.setdefault(answer.category, []).append(answer)
    return {category: totals(group) for category, group in groups.items()}


def _share_of_same_text(own: list[Sample], plain: list[Sample]) -> float | None:
    same = [
        ours.text == theirs.text
        for sample, other in zip(own, plain, strict=False)
        for ours, theirs in zip(sample.answers, other.answers, strict=True)
    ]
    return statistics.mean(same) if same else None


def _percentiles(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    cuts = statistics.quantiles(values * (2 if len(values) == 1 else 1), n=100, method="inclusive")
    return {"p50": cuts[49], "p90": cuts[89], "p99": cuts[98], "max": max(values)}
