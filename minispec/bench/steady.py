"""Measures a simulated target in the middle of an endless run, which takes only seconds.

A run of long answers takes minutes to settle. Here the first requests are partway through their
answers already, and in the prefix cache. That needs text that means nothing.
"""

import asyncio
import contextlib
import itertools
import os
from collections.abc import AsyncIterator, Iterator, Sequence

import httpx

from minispec.api.errors import ConfigError
from minispec.bench import client
from minispec.bench.client import Body, Endpoint

SETTLING_S = 3.0  # the drafter reads the contexts, and a policy learns what a pass costs
PATIENCE_S = 1.5  # for an answer to end
FILLER = 10  # the token that a simulated device writes


def partway(bodies: Sequence[Body], clients: int, pool_tokens: int) -> list[Body]:
    """The requests that run at once, spread evenly over the length of an answer."""
    prompts, length = [body["prompt"] for body in bodies[:clients]], bodies[0]["max_tokens"]
    shared = len(os.path.commonprefix(prompts)) if clients > 1 else 0
    needs = itertools.accumulate(len(prompt) - shared + length / 2 for prompt in prompts)
    batch = max(1, sum(shared + need <= pool_tokens for need in needs))
    written = [index * length // batch for index in reversed(range(batch))]
    return [
        body | {"prompt": body["prompt"] + [FILLER] * count, "max_tokens": length - count}
        for body, count in zip(bodies, written, strict=False)
    ]


class Clients:
    """Each sends its next request when the last has ended."""

    def __init__(self, bodies: Sequence[Body]) -> None:
        self._bodies: Iterator[Body] = iter(bodies)
        self._answered = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @contextlib.asynccontextmanager
    async def running(self, endpoint: Endpoint, count: int) -> AsyncIterator[None]:
        async with endpoint.connect() as http:
            self._tasks = [asyncio.create_task(self._ask(http)) for _ in range(count)]
            try:
                yield
            finally:
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)

    async def wait(self, seconds: float) -> None:
        """And then for an answer's end, so that a stretch has its due share of new prompts."""
        failed, _ = await asyncio.wait(self._tasks, timeout=seconds, return_when="FIRST_COMPLETED")
        for task in failed:
            task.result()
        self._answered.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._answered.wait(), min(seconds, PATIENCE_S))

    async def _ask(self, http: httpx.AsyncClient) -> None:
        for body in self._bodies:
            await client.ask(http, body)
            self._answered.set()
        raise ConfigError("the prompts ran out before --seconds had passed; raise --num-prompts")
