"""Lets contenders take turns at a workload, and sums up what each achieved."""

import asyncio
import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from minispec.bench import client
from minispec.bench.client import Answer, Body
from minispec.bench.rig import Contender

USER_PROMPT_TOKENS = USER_TOKENS = 16
WARM_UP_TOKENS = 4


@dataclass
class Sample:
    """One contender's pass through the workload."""

    answers: list[Answer] = field(default_factory=list)
    user_answers: list[Answer] = field(default_factory=list)  # from the drafter's own API
    seconds: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def output_tokens_per_s(self) -> float:
        return sum(answer.tokens for answer in self.answers) / self.seconds

    @property
    def decode_tokens_per_s(self) -> float:
        seconds = sum(answer.last_s - answer.first_s for answer in self.answers)
        return sum(answer.tokens - 1 for answer in self.answers) / seconds if seconds else 0.0


def measure(
    contenders: Sequence[Contender],
    bodies: Sequence[Body],
    concurrencies: Sequence[int | None],
    repeats: int,
    rate: float | None = None,
    seed: int = 0,
    baseline: str = "plain",
    warm_up: bool = True,
    deal: bool = False,
) -> Iterator[list[dict[str, Any]]]:
    """Yields all the rows so far, each time that one has gained a repeat.

    `deal` gives each repeat its own share of the bodies, in place of all of them.
    """
    samples: dict[tuple[int | None, str], list[Sample]] = {}
    by_name = {contender.name: contender for contender in contenders}
    greedy = not any(body.get("temperature") for body in bodies)
    for contender in contenders if warm_up else ():
        prompt = {"prompt": bodies[0]["prompt"][:8]} if "prompt" in bodies[0] else {}
        contender.prepare()
        brief = {**bodies[0], **prompt, "max_tokens": WARM_UP_TOKENS}
        asyncio.run(client.load(contender.endpoint, [brief], 1))
        contender.finish()
    total = len(concurrencies) * (1 if deal else repeats) * len(contenders) * len(bodies)
    with tqdm(total=total, unit="request", disable=None) as bar:
        for concurrency, repeat in itertools.product(concurrencies, range(repeats)):
            # The shorter the turns, the more evenly a noisy machine treats the contenders.
            dealt = bodies[repeat::repeats] if deal else bodies
            turns = [[body] for body in dealt] if concurrency == 1 and not rate else [dealt]
            current = {contender.name: Sample() for contender in contenders}
            for turn, contender in itertools.product(turns, contenders):
                bar.set_description(
                    f"{contender.name}, concurrency {concurrency}, run {repeat + 1}"
                )
                sample = current[contender.name]
                contender.prepare()
                asyncio.run(_take_turn(contender, sample, turn, concurrency, rate, seed, bar))
                sample.counts.update(contender.finish())
                if turn is turns[-1]:
                    samples.setdefault((concurrency, contender.name), []).append(sample)
                    yield [
                        _row(by_name[name], level, own, samples.get((level, baseline), []), greedy)
                        for (level, name), own in samples.items()
                    ]


async def _take_turn(
    contender: Contender,
    sample: Sample,
    bodies: Sequence[Body],
    concurrency: int | None,
    rate: float | None,
    seed: int,
    bar: "tqdm[Any]",
) -> None:
    stop, users = asyncio.Event(), None
    if contender.users:
        endpoint, user_rate = contender.users
        users = asyncio.create_task(client.background(endpoint, _user_body, user_rate, stop))
    started_s = time.perf_counter()
    sample.answers += await client.load(
        contender.endpoint, bodies, concurrency, rate, seed, bar.update
    )
    sample.seconds += time.perf_counter() - started_s
    stop.set()
    sample.user_answers += await users if users else []


def _user_body() -> Body:
    prompt = random.choices(range(10, 100), k=USER_PROMPT_TOKENS)  # never in the prefix cache
    return {"prompt": prompt, "max_tokens": USER_TOKENS, "ignore_eos": True, "temperature": 0}


def _row(
    contender: Contender,
    concurrency: int | None,
    own: list[Sample],
    plain: list[Sample],
    greedy: bool,
) -> dict[str, Any]:
    """Speeds are medians over the repeats. The other figures pool all of them."""
    answers = [answer for sample in own for answer in sample.answers]
    users = [answer for sample in own for answer in sample.user_answers]
    counts = sum((sample.counts for sample in own), Counter[str]())
    speculation = sum((Counter(answer.speculation) for answer in answers), Counter[str]())
    modes = {key[5:]: count for key, count in counts.items() if key.startswith("mode/")}
    row: dict[str, Any] = {
        "method": contender.name,
        "concurrency": concurrency,
        "devices": contender.devices,
        "simulated": contender.simulated,
    }
    for speed in ("output", "decode"):
        values, base = (
            [getattr(s, f"{speed}_tokens_per_s") for s in each] for each in (own, plain)
        )
        ratios = [value / other for value, other in zip(values, base, strict=False) if other]
        row[f"{speed}_tokens_per_s"] = statistics.median(values)
        row[f"{speed}_tokens_per_s_repeats"] = values
        row[f"{speed}_speedup"] = statistics.median(ratios) if ratios else None
    return row | {
        "output_tokens": sum(answer.tokens for answer in own[0].answers),
        "time_to_first_token_s": _percentiles([a.first_s - a.sent_s for a in answers]),
        "time_per_token_s": _percentiles(
            [(a.last_s - a.first_s) / (a.tokens - 1) for a in answers if a.tokens > 1]
        ),
        "accepted_length": 1 + speculation["accepted"] / max(1, speculation["rounds"]),
        "rollback_ratio": counts["rollbacks"] / counts["requests"] if counts["requests"] else None,
        "mode_shares": {mode: count / sum(modes.values()) for mode, count in modes.items()},
        "timeouts": int(counts["timeouts"]),
        "drafter_tokens_per_s": sum(a.tokens for a in users) / sum(s.seconds for s in own),
        "drafter_request_s": _percentiles([answer.last_s - answer.sent_s for answer in users]),
        "same_as_plain": _share_of_same_text(own, plain) if greedy else None,
    }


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
