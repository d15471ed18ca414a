"""The benchmark's client, against a loopback server that sends prepared bytes."""

import asyncio

import pytest

from minispec.api.errors import MinispecError
from minispec.bench.client import Endpoint, load

EVENTS = (
    'data: {"choices": [{"text": "caf"}]}\n\n'
    'data: {"choices": [{"text": "é"}]}\n\n'
    'data: {"choices": [], "usage": {"completion_tokens": 3}, "speculation": {"rounds": 2}}\n\n'
    "data: [DONE]\n\n"
).encode()
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


def in_chunks(size):
    pieces = [EVENTS[start : start + size] for start in range(0, len(EVENTS), size)]
    return CHUNKED + b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in [*pieces, b""])


async def answer_to(response):
    async def respond(reader, writer):
        await reader.readuntil(b"}}")  # the end of the request's body
        writer.write(response)
        writer.close()

    async with await asyncio.start_server(respond, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        [answer] = await load(Endpoint(url), [{"prompt": "a"}], 1)
    return answer


@pytest.mark.parametrize(
    "response",
    [in_chunks(1), in_chunks(26), in_chunks(1000), b"HTTP/1.0 200 OK\r\n\r\n" + EVENTS],
    ids=["bytes", "parts of events", "one chunk", "no chunks"],
)
def test_a_stream_is_read_however_it_is_cut(response):
    answer = asyncio.run(answer_to(response))
    assert (answer.text, answer.tokens, answer.speculation) == ("café", 3, {"rounds": 2})


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (b"HTTP/1.1 429 Too Many Requests\r\nContent-Length: 4\r\n\r\nbusy", "answered 429: busy"),
        (in_chunks(26)[:-5], "failed: .*IncompleteRead"),
        (b"", "failed: .*IncompleteRead"),
        (b"no HTTP\r\n\r\n", "failed: .*ValueError"),
        (b"HTTP/1.0 200 OK\r\n\r\ndata: {\n\n", "failed: DecodeError"),
    ],
    ids=["refused", "cut short", "silent", "another protocol", "no JSON"],
)
def test_a_bad_response_is_an_error(response, message):
    with pytest.raises(MinispecError, match=message):
        asyncio.run(answer_to(response))
