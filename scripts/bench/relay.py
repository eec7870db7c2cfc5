"""A TCP relay to a loopback port, which drops connections on demand."""

import asyncio
import random
import threading
import time
from contextlib import suppress


class Relay:
    def __init__(self, port: int) -> None:
        self._port, self._share, self._until = port, 0.0, 0.0
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024))
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def __enter__(self) -> Relay:
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._loop.call_soon_threadsafe(self._server.close)

    def fail(self, share: float, seconds: float) -> None:
        """Drop a share of the messages, in either direction: a request may have been carried out all the same."""
        self._share, self._until = share, time.monotonic() + seconds

    async def _copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while (data := await reader.read(1 << 16)) and not (
                time.monotonic() < self._until and random.random() < self._share
            ):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))
