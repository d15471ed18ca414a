"""A slow link: relays one IPC socket to another, and delays every byte on the way."""

import asyncio
import contextlib
import threading


class Relay:
    """Half of the round trip's delay is added in each direction."""

    def __init__(self, listen: str, forward: str, round_trip_s: float) -> None:
        self._forward = forward
        self._delay_s = round_trip_s / 2
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=(listen,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def _run(self, listen: str) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            server = runner.run(asyncio.start_unix_server(self._connect, listen))
            runner.run(self._stop.wait())
            server.close()

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # While no target listens, the drafter is hung up on, and dials again.
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_unix_connection(self._forward)
            await asyncio.gather(self._pipe(reader, far_writer), self._pipe(far_reader, writer))

    async def _pipe(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            while data := await reader.read(2**16):
                self._loop.call_later(self._delay_s, _write, writer, data)
            await asyncio.sleep(self._delay_s)


def _write(writer: asyncio.StreamWriter, data: bytes) -> None:
    if not writer.is_closing():
        writer.write(data)
