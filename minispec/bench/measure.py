"""Lets contenders take turns at a workload, and sums up what each achieved."""

import asyncio
import contextlib
import itertools
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx
from tqdm import tqdm

from minispec.api.errors import MinispecError
from minispec.bench import client
from minispec.bench.client import Answer, Body
from minispec.bench.rig import Contender
from minispec.bench.text import printable

USER_PROMPT_TOKENS = USER_TOKENS = 16
WARM_UP_TOKENS = 4


@dataclass
class Sample:
    """One contender's pass through the workload, or a part of it."""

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

    @property
    def summary(self) -> str:
        tokens = sum(answer.tokens for answer in self.answers)
        text = f"{tokens} tokens in {self.seconds:.2f} s, {self.output_tokens_per_s:.1f} tokens/s"
        length = _accepted_length(self.answers)
        return f"{text}, accepted length {length:.2f}" if length > 1 else text

    def add(self, other: "Sample") -> None:
        self.answers += other.answers
        self.user_answers += other.user_answers
        self.seconds += other.seconds
        self.counts.update(other.counts)


class Turn(NamedTuple):
    """What one contender does before the next takes over."""

    bodies: Sequence[Body]
    concurrency: int | None
    repeat: int
    ends_repeat: bool


@dataclass
class Progress:
    """In turns."""

    total: int
    done: int = 0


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
    dataset: str | None = None,
    progress: Progress | None = None,
) -> Iterator[list[dict[str, Any]]]:
    """Yields all the rows so far, each time that one has gained a repeat.

    `deal` gives each repeat its own share of the bodies, in place of all of them. `dataset`
    is their name, for the rows and the traces. `progress` is for a run of several calls.
    """
    samples: dict[tuple[int | None, str], list[Sample]] = {}
    by_name = {contender.name: contender for contender in contenders}
    greedy = not any(body.get("temperature") for body in bodies)
    for contender in contenders if warm_up else ():
        _warm_up(contender, bodies[0])
    schedule = list(
        itertools.product(turns(bodies, concurrencies, repeats, rate, deal), contenders)
    )
    progress = progress or Progress(len(schedule))
    current: dict[str, Sample] = {}
    total = sum(len(turn.bodies) for turn, _ in schedule)
    with tqdm(total=total, unit="request", disable=None, leave=False) as bar:
        for turn, contender in schedule:
            title = _title(contender, dataset, turn)
            bar.set_description(title)
            with _naming_the_cause(contender):
                contender.prepare()
                contender.begin({"dataset": dataset, "concurrency": turn.concurrency})
                sample = asyncio.run(_take_turn(contender, turn, rate, seed, bar))
                sample.counts.update(contender.finish())
            progress.done += 1
            bar.write(f"[{progress.done}/{progress.total}] {title}: {sample.summary}", sys.stderr)
            current.setdefault(contender.name, Sample()).add(sample)
            if not turn.ends_repeat:
                continue
            finished = current.pop(contender.name)
            samples.setdefault((turn.concurrency, contender.name), []).append(finished)
            yield [
                _row(by_name[name], level, own, samples.get((level, baseline), []), greedy)
                | {"dataset": dataset}
                for (level, name), own in samples.items()
            ]


def turns(
    bodies: Sequence[Body],
    concurrencies: Sequence[int | None],
    repeats: int,
    rate: float | None,
    deal: bool = False,
) -> Iterator[Turn]:
    """The shorter the turns, the more evenly a noisy machine treats the contenders."""
    for concurrency, repeat in itertools.product(concurrencies, range(repeats)):
        dealt = bodies[repeat::repeats] if deal else bodies
        shares = [[body] for body in dealt] if concurrency == 1 and not rate else [dealt]
        for share in shares:
            yield Turn(share, concurrency, repeat, ends_repeat=share is shares[-1])


def _title(contender: Contender, dataset: str | None, turn: Turn) -> str:
    load = f"concurrency {turn.concurrency or 'not capped'}"
    parts = contender.name, dataset, load, f"run {turn.repeat + 1}"
    return printable(", ".join(filter(None, parts)))


@contextlib.contextmanager
def _naming_the_cause(contender: Contender) -> Iterator[None]:
    """All that a client learns of an engine that raised is that it has died."""
    try:
        yield
    except (MinispecError, httpx.TransportError) as error:
        raise MinispecError(f"{contender.name}: {contender.why_it_died() or error}") from error


def _warm_up(contender: Contender, body: Body) -> None:
    prompt = {"prompt": body["prompt"][:8]} if "prompt" in body else {}
    brief = {**body, **prompt, "max_tokens": WARM_UP_TOKENS}
    with _naming_the_cause(contender):
        contender.prepare()
        asyncio.run(client.load(contender.endpoint, [brief], 1))
        contender.finish()


async def _take_turn(
    contender: Contender, turn: Turn, rate: float | None, seed: int, bar: "tqdm[Any]"
) -> Sample:
    stop, users = asyncio.Event(), None
    if contender.users:
        endpoint, user_rate = contender.users
        users = asyncio.create_task(client.background(endpoint, _user_body, user_rate, stop))
    started_s = time.perf_counter()
    answers = await client.load(
        contender.endpoint, turn.bodies, turn.concurrency, rate, seed, bar.update
    )
    seconds = time.perf_counter() - started_s
    stop.set()
    return Sample(answers, await users if users else [], seconds)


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
    depths = range(sum(key.startswith("drafted_at/") for key in counts))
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
        "accepted_length": _accepted_length(answers),
        "drafted_by_position": [counts[f"drafted_at/{depth}"] for depth in depths],
        "accepted_by_position": [counts[f"accepted_at/{depth}"] for depth in depths],
        "rollback_ratio": counts["rollbacks"] / counts["requests"] if counts["requests"] else None,
        "mode_shares": {mode: count / sum(modes.values()) for mode, count in modes.items()},
        "timeouts": int(counts["timeouts"]),
        "drafter_tokens_per_s": sum(a.tokens for a in users) / sum(s.seconds for s in own),
        "drafter_request_s": _percentiles([answer.last_s - answer.sent_s for answer in users]),
        "same_as_plain": _share_of_same_text(own, plain) if greedy else None,
    }


def _accepted_length(answers: list[Answer]) -> float:
    speculation = sum((Counter(answer.speculation) for answer in answers), Counter[str]())
    return 1 + speculation["accepted"] / max(1, speculation["rounds"])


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
