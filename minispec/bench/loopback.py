"""A lean HTTP transport, for servers that share their cores with the benchmark's client.

httpx's own transport passes each streamed token through a cancel scope and a general parser.
With dozens of streams, that takes time from the servers that are being measured.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

import httpx

READ_BYTES = 2**16


class LoopbackTransport(httpx.AsyncBaseTransport):
    """Plain HTTP/1.1 with a connection for each request: no pool, proxy or TLS.

    Only the wait for a response's head is limited, as a timer for each token is a cost to avoid.
    """

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        request.headers["Connection"] = "close"  # so that a body without chunks ends with it
        lines = [b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
        lines += [b"%s: %s" % header for header in request.headers.raw]
        with _as_httpx_errors(), contextlib.ExitStack() as on_failure:
            async with asyncio.timeout(request.extensions["timeout"]["read"]):
                reader, writer = await asyncio.open_connection(request.url.host, request.url.port)
                on_failure.callback(writer.close)
                writer.write(b"\r\n".join([*lines, b"", await request.aread()]))
                status, headers = _parse_head(await reader.readuntil(b"\r\n\r\n"))
            on_failure.pop_all()
        body = _Body(reader, writer, chunked=headers.get("Transfer-Encoding") == "chunked")
        return httpx.Response(status, headers=headers, stream=body)


class _Body(httpx.AsyncByteStream):
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, chunked: bool
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._chunked = chunked

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_httpx_errors():
            while piece := await self._read():
                yield piece

    async def _read(self) -> bytes:
        """Empty at the end."""
        if not self._chunked:
            return await self._reader.read(READ_BYTES)
        size = int(await self._reader.readuntil(b"\r\n"), 16)
        return (await self._reader.readexactly(size + 2))[:size]

    async def aclose(self) -> None:
        self._writer.close()


def _parse_head(head: bytes) -> tuple[int, httpx.Headers]:
    first, *lines = head.decode("latin-1").strip().split("\r\n")
    _version, status, *_reason = first.split()
    fields = [line.partition(":") for line in lines]
    return int(status), httpx.Headers([(name, value.strip()) for name, _, value in fields])


@contextlib.contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, asyncio.LimitOverrunError) as error:
        raise httpx.TransportError(f"{type(error).__name__}: {error}") from error
