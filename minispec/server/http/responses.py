"""Sends a job's results, whole or as server-sent events."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import msgspec
from fastapi import Response
from starlette.types import Message, Send

from minispec.api.errors import MinispecError
from minispec.api.outputs import RequestOutput
from minispec.server.http.backend import HttpJob
from minispec.server.http.failures import for_path, status_of
from minispec.server.http.pools import ThreadPools, take_slice
from minispec.server.http.traffic import Visit

JSON = (b"content-type", b"application/json")
EVENTS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class AnswerWriter(Protocol):
    """Writes one request's results in a route's format, in pieces that are each quick to make."""

    @property
    def done(self) -> bool:
        """Whether a stream has written every choice to its end."""

    def whole_pieces(self, results: Sequence[RequestOutput]) -> Iterator[bytes]:
        """The body of a response to finished results."""

    def stream_pieces(self, results: Sequence[RequestOutput]) -> Iterator[bytes]:
        """The server-sent events for what is new since the last call."""

    def end_stream(self, error: MinispecError | None) -> bytes:
        """The last events."""


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(path: str, body: dict[str, Any], **beside: Any) -> Response:
    """`body` is in OpenAI's format."""
    response = json_response(beside | for_path(path, body), body["error"]["status"])
    if response.status_code in (429, 503):
        response.headers["Retry-After"] = "1"
    return response


async def send_whole(job: HttpJob, writer: AnswerWriter, pools: ThreadPools, send: Send) -> None:
    """Raises the job's error, if at all, before it has sent anything."""
    while not job.finished:
        await _next_change(job)
    if job.error:
        raise job.error
    await send_pieces(writer.whole_pieces(job.results), pools, send)


async def send_pieces(pieces: Iterator[bytes], pools: ThreadPools, send: Send) -> None:
    """A long body is made only as fast as the client reads it, and so has no stated length."""
    data, more = take_slice(pieces)
    await send(_start([JSON] if more else [JSON, (b"content-length", b"%d" % len(data))]))
    while more:
        await send(_body(data, more=True))
        data, more = await pools.take_turn(pieces)
    await send(_body(data, more=False))


async def send_stream(
    job: HttpJob, writer: AnswerWriter, pools: ThreadPools, send: Send, visit: Visit
) -> None:
    await send(_start(EVENTS))
    data = b""
    try:
        while not writer.done:
            if data:
                await send(_body(data, more=True))
                data = b""
            await _next_change(job)
            pieces = writer.stream_pieces(job.results)
            data, more = take_slice(pieces)
            while more:
                await send(_body(data, more=True))
                data = b""
                data, more = await pools.take_turn(pieces)
        if job.error:
            raise job.error
        data += writer.end_stream(None)
    except MinispecError as error:
        visit.failure = status_of(error)
        data += writer.end_stream(error)
    await send(_body(data, more=False))


async def _next_change(job: HttpJob) -> None:
    await job.changed.wait()
    job.changed.clear()
    if job.error:
        raise job.error


def _start(headers: list[tuple[bytes, bytes]]) -> Message:
    return {"type": "http.response.start", "status": 200, "headers": list(headers)}


def _body(data: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}
