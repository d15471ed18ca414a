"""One POST, from the first byte of its body until it is answered or its client leaves."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from minispec.api.errors import MinispecError
from minispec.api.grammar_effort import Effort, MoreEffortError
from minispec.server.http import costs, limits
from minispec.server.http.admission import (
    Admitted,
    Client,
    GenerationRequest,
    admit,
    check_grammar,
    check_params,
)
from minispec.server.http.backend import Backend
from minispec.server.http.budget import Budget, Claim
from minispec.server.http.pools import SLICE_BYTES, Pool, ThreadPools, pool_for
from minispec.server.http.responses import send_pieces, send_stream, send_whole
from minispec.server.http.traffic import visit_of

# From a body to work for the engine, or to the answer's JSON. It runs in a thread.
Handler = Callable[[bytes, Claim], GenerationRequest | bytes]

ACCOUNT_S = 1.0


class Exchange(Response):
    """A response that reads its request too, so that one claim covers both."""

    def __init__(
        self, handle: Handler, client: Client, backend: Backend, budget: Budget, pools: ThreadPools
    ) -> None:
        super().__init__()
        self._handle = handle
        self._client = client
        self._backend = backend
        self._pools = pools
        self._claim = Claim(budget)
        self._chunks: list[bytes] = []  # of the body, until a thread takes them

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._visit = visit_of(scope)
        try:
            size = await self._read(Request(scope, receive))
            await _first_to_end(self._answer(pool_for(size), send), _disconnect(receive))
        finally:
            self._chunks.clear()
            self._claim.close()
            self._pools.give_back(self._claim)

    async def _read(self, request: Request) -> int:
        """Memory is claimed as the body arrives: a length alone costs its sender nothing."""
        size = 0
        _check_body_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(limits.STALL_S):
                async for chunk in request.stream():
                    size += len(chunk)
                    _check_body_size(size)
                    self._claim.resize(costs.REQUEST + size + costs.CHUNK * len(self._chunks))
                    self._chunks.append(chunk)
        except TimeoutError:
            message = f"the body did not arrive within {limits.STALL_S} s"
            raise HTTPException(408, message, {"Connection": "close"}) from None
        return size

    async def _answer(self, pool: Pool, send: Send) -> None:
        run, client, claim = self._pools.run, self._client, self._claim
        prepared = await run(pool, client, claim, self._prepare)
        if isinstance(prepared, GenerationRequest):
            request, shared = prepared, await self._compile(prepared)
            prepared = await run(pool, client, claim, lambda: self._admit(request, shared))
        if isinstance(prepared, Admitted):
            await self._generate(prepared, send)
        else:
            starts = range(0, len(prepared), SLICE_BYTES)
            await send_pieces((prepared[at : at + SLICE_BYTES] for at in starts), self._pools, send)

    def _prepare(self) -> Admitted | GenerationRequest | bytes:
        """A request with a grammar comes back as it is: a small one can take long to compile."""
        body, self._chunks = b"".join(self._chunks), []
        self._claim.resize(costs.parsed(body))
        result = self._handle(body, self._claim)
        if isinstance(result, bytes):
            self._claim.resize(costs.REQUEST + len(result), under_way=True)
            return result
        self._claim.queue(result.params.n * len(result.prompts))
        if result.params.structured_outputs is not None:
            return result
        return self._admit(result, check_params(result, self._backend))

    async def _compile(self, request: GenerationRequest) -> Any:
        """A grammar moves on to a slower pool only when it has proved to need one."""
        effort, client, claim = Effort.KNOWN, self._client, self._claim
        while True:
            check = functools.partial(
                check_grammar, request, client.tenant, effort, self._backend, claim
            )
            try:
                return await self._pools.run(effort, client, claim, check)
            except MoreEffortError as error:
                effort = error.effort

    def _admit(self, request: GenerationRequest, shared: Any) -> Admitted:
        return admit(request, shared, self._client.tenant, self._backend, self._claim)

    async def _generate(self, admitted: Admitted, send: Send) -> None:
        job = admitted.job
        self._claim.hold()
        job.on_ended = self._claim.let_go
        job.name = self._visit.id
        accounting = asyncio.create_task(self._account(admitted))
        try:
            self._backend.open(job)
            if job.streaming:
                await send_stream(job, admitted.writer, self._pools, send, self._visit)
            else:
                await send_whole(job, admitted.writer, self._pools, send)
        finally:
            accounting.cancel()
            self._backend.release(job)

    async def _account(self, admitted: Admitted) -> None:
        job = admitted.job
        try:
            while True:
                await asyncio.sleep(ACCOUNT_S)
                if job.finished:
                    return
                admitted.claim_output()
        except MinispecError as error:
            job.error = error.with_traceback(None)
            job.changed.set()
            self._backend.release(job)  # now, since its client may not be reading


def _check_body_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than {limits.MAX_BODY_BYTES} bytes")


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _first_to_end(*coroutines: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)  # so that neither outlives the claim
    for task in done:
        task.result()
