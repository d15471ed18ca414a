"""Sends streamed requests to an OpenAI-compatible server, and times their tokens."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx
import msgspec

from minispec.api.errors import MinispecError
from minispec.bench.loopback import LoopbackTransport

Body = dict[str, Any]  # of a request, but for its `category`, which is not sent

MAX_BACKGROUND = 256  # open requests, as in the paper


@dataclass
class Answer:
    sent_s: float  # when it was due, so that waiting for a free connection counts
    first_s: float = 0.0
    last_s: float = 0.0
    tokens: int = 0
    text: str = ""
    speculation: dict[str, int] = field(default_factory=dict)
    category: str | None = None
    request_id: str | None = None
    passes: int = 0  # after its first token; only the bench's own server tells


@dataclass(frozen=True)
class Endpoint:
    url: str
    extra: Body = field(default_factory=dict)  # added to every body
    api_key: str | None = None

    def connect(self) -> httpx.AsyncClient:
        local = self.url.startswith("http://127.0.0.1:")
        return httpx.AsyncClient(
            base_url=self.url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else {},
            timeout=httpx.Timeout(3600, connect=30),
            limits=httpx.Limits(max_connections=None),
            transport=LoopbackTransport() if local else None,
        )


async def ask(http: httpx.AsyncClient, body: Body, sent_s: float | None = None) -> Answer:
    answer, pieces, counted = Answer(sent_s or time.perf_counter()), [], None
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    body = {**body, "stream": True, "stream_options": {"include_usage": True}}
    answer.category = body.pop("category", None)
    try:
        async with http.stream("POST", route, json=body) as response:
            await _check(response)
            answer.request_id = response.headers.get("X-Request-Id")
            async for line in response.aiter_lines():
                if not line.startswith("data:") or line[5:].strip() == "[DONE]":
                    continue
                chunk = msgspec.json.decode(line[5:])
                if "error" in chunk:
                    raise MinispecError(f"{response.url} failed: {chunk['error']}")
                for choice in chunk.get("choices") or ():
                    delta = choice.get("delta") or {}
                    text = (
                        choice.get("text") or delta.get("content") or delta.get("reasoning") or ""
                    )
                    if text or choice.get("finish_reason") or "text" in choice:
                        answer.last_s = time.perf_counter()
                        answer.first_s = answer.first_s or answer.last_s
                        pieces.append(text)
                counted = (chunk.get("usage") or {}).get("completion_tokens", counted)
                answer.speculation = chunk.get("speculation", answer.speculation)
    except (httpx.HTTPError, msgspec.DecodeError) as error:
        raise MinispecError(f"a request to {http.base_url} failed: {error!r}") from error
    if not pieces:
        raise MinispecError(f"{http.base_url} streamed no tokens")
    answer.text, answer.tokens = "".join(pieces), counted or len(pieces)
    return answer


async def load(
    endpoint: Endpoint,
    bodies: Sequence[Body],
    concurrency: int | None,
    rate: float | None = None,
    seed: int = 0,
    on_answer: Callable[[], object] = lambda: None,
) -> list[Answer]:
    """A closed loop of `concurrency` clients or, with `rate`, Poisson arrivals under that cap."""
    slots, rng, due_s = asyncio.Semaphore(concurrency or len(bodies)), random.Random(seed), 0.0

    async def one(body: Body, delay_s: float) -> Answer:
        await asyncio.sleep(delay_s)
        arrived_s = time.perf_counter() if rate else None
        async with slots:
            answer = await ask(http, {**body, **endpoint.extra}, arrived_s)
        on_answer()
        return answer

    async with endpoint.connect() as http:
        tasks = []
        for body in bodies:
            tasks.append(asyncio.create_task(one(body, due_s)))
            due_s += rng.expovariate(rate) if rate else 0
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()


@contextlib.asynccontextmanager
async def background(
    endpoint: Endpoint | None, bodies: Callable[[], Body], rate: float | None
) -> AsyncIterator[list[float]]:
    """Requests at even intervals during the block. Gives their seconds, once all have ended.

    They are not streamed, as that would take the client's time from the servers.
    """
    latencies_s: list[float] = []
    if not (endpoint and rate):
        yield latencies_s
        return

    async def one() -> None:
        sent_s = time.perf_counter()
        await _check(await http.post("/v1/completions", json=bodies() | endpoint.extra))
        latencies_s.append(time.perf_counter() - sent_s)

    async def arrive() -> None:
        started_s = time.perf_counter()
        for count in itertools.count(1):
            if len(tasks) - len(latencies_s) < MAX_BACKGROUND:
                tasks.append(asyncio.create_task(one()))
            await asyncio.sleep(started_s + count / rate - time.perf_counter())

    async with endpoint.connect() as http:
        tasks: list[asyncio.Task[None]] = []
        arrivals = asyncio.create_task(arrive())
        try:
            yield latencies_s
            arrivals.cancel()
            await asyncio.gather(*tasks)
        finally:
            for task in (arrivals, *tasks):
                task.cancel()


async def _check(response: httpx.Response) -> None:
    if response.status_code != 200:
        detail = (await response.aread()).decode(errors="replace")[:500]
        raise MinispecError(f"{response.url} answered {response.status_code}: {detail}")
