"""Moments with no request in flight, for work on the event loop that can wait."""

import asyncio
from contextlib import suppress

_MOST_SECONDS_WAITED = 0.01


class IdleWaiter:
    def __init__(self, idle: asyncio.Event) -> None:
        self._idle = idle

    async def next(self) -> None:
        """A server that is never idle still lets the work creep on."""
        for _ in range(3):  # a request is read in one turn of the loop, and admitted in the next
            await asyncio.sleep(0)
        with suppress(TimeoutError):
            async with asyncio.timeout(_MOST_SECONDS_WAITED):
                await self._idle.wait()
