"""Lets contenders take turns at a workload."""

import asyncio
import contextlib
import itertools
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import httpx
from tqdm import tqdm

from minispec.api.errors import MinispecError
from minispec.bench import client, steady
from minispec.bench.client import Body
from minispec.bench.loads import Load
from minispec.bench.report import Row
from minispec.bench.rig import Contender
from minispec.bench.samples import Sample, sum_up, totals
from minispec.bench.text import printable

USER_PROMPT_TOKENS = 16
WARM_UP_TOKENS = 4


class Turn(NamedTuple):
    """What one contender does before the next takes over."""

    bodies: Sequence[Body]
    load: Load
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
    loads: Sequence[Load],
    repeats: int = 1,
    seconds: float | None = None,
    seed: int = 0,
    baseline: str = "plain",
    warm_up: bool = True,
    deal: bool = False,
    dataset: str | None = None,
    progress: Progress | None = None,
) -> Iterator[list[Row]]:
    """Yields all the rows so far, each time that one has gained a repeat.

    With `seconds`, a turn is that long a stretch of a steady state. `deal` gives each repeat its
    own share of the bodies, in place of all of them. `dataset` is their name, for the rows and the
    traces. `progress` is for a run of several calls.
    """
    samples: dict[tuple[Load, str], list[Sample]] = {}
    by_name = {contender.name: contender for contender in contenders}
    greedy = not any(body.get("temperature") for body in bodies)
    for contender in contenders if warm_up else ():
        _warm_up(contender, bodies[0])
    schedule = list(itertools.product(turns(bodies, loads, repeats, seconds, deal), contenders))
    progress = progress or Progress(len(schedule))
    current: dict[str, Sample] = {}
    total = sum(len(turn.bodies) for turn, _ in schedule)
    with tqdm(total=total, unit="request", disable=True if seconds else None, leave=False) as bar:
        for turn, contender in schedule:
            parts = contender.name, dataset, str(turn.load), f"run {turn.repeat + 1}"
            title = printable(", ".join(filter(None, parts)))
            bar.set_description(title)
            with _naming_the_cause(contender):
                contender.prepare()
                sample = asyncio.run(
                    _take_turn(contender, turn, dataset, seconds, seed, bar.update)
                )
            progress.done += 1
            bar.write(f"[{progress.done}/{progress.total}] {title}: {sample.summary}", sys.stderr)
            current.setdefault(contender.name, Sample()).add(sample)
            if not turn.ends_repeat:
                continue
            finished = current.pop(contender.name)
            samples.setdefault((turn.load, contender.name), []).append(finished)
            yield [
                {"method": name, "dataset": dataset, **load._asdict()}
                | {"devices": by_name[name].devices, "simulated": by_name[name].simulated}
                | sum_up(own, samples.get((load, baseline), []), greedy)
                for (load, name), own in samples.items()
            ]


def turns(
    bodies: Sequence[Body],
    loads: Sequence[Load],
    repeats: int,
    seconds: float | None = None,
    deal: bool = False,
) -> Iterator[Turn]:
    """The shorter the turns, the more evenly a noisy machine treats the contenders."""
    for load, repeat in itertools.product(loads, range(repeats)):
        dealt = bodies[repeat::repeats] if deal else bodies
        one_by_one = load.concurrency == 1 and not (load.request_rate or seconds)
        shares = [[body] for body in dealt] if one_by_one else [dealt]
        for share in shares:
            yield Turn(share, load, repeat, ends_repeat=share is shares[-1])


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


async def _take_turn(
    contender: Contender,
    turn: Turn,
    dataset: str | None,
    seconds: float | None,
    seed: int,
    on_answer: Callable[[], object],
) -> Sample:
    concurrency, rate, user_rate = turn.load
    labels = {"dataset": dataset, "concurrency": concurrency}
    if seconds:
        assert concurrency
        first = steady.partway(turn.bodies, concurrency, contender.counts()["pool_tokens"])
        contender.preload([body["prompt"] for body in first])
        clients = steady.Clients([*first, *turn.bodies[len(first) :]])
        async with (
            client.background(contender.users, _user_body, user_rate) as latencies_s,
            clients.running(contender.endpoint, concurrency),
        ):
            await clients.wait(min(seconds, steady.SETTLING_S))
            contender.begin(labels)
            before = contender.counts()
            await clients.wait(seconds)
            return Sample([], contender.counts() - before, latencies_s)

    contender.begin(labels)
    before = contender.counts()
    async with client.background(contender.users, _user_body, user_rate) as latencies_s:
        started_s = time.perf_counter()
        answers = await client.load(
            contender.endpoint, turn.bodies, concurrency, rate, seed, on_answer
        )
        elapsed = {"seconds": time.perf_counter() - started_s}
        counts = contender.counts() - before
    for answer in answers:
        answer.passes = counts.pop(f"passes/{answer.request_id}", 0)
    return Sample(answers, Counter({**counts, **totals(answers), **elapsed}), latencies_s)


def _user_body() -> Body:
    prompt = random.choices(range(10, 100), k=USER_PROMPT_TOKENS)  # never in the prefix cache
    return {"prompt": prompt, "ignore_eos": True, "temperature": 0}
