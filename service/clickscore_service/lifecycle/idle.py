"""Waiting for a moment with no request in flight, for work on the event loop that is not urgent."""

import asyncio
from contextlib import suppress

_MAX_WAIT_SECONDS = 0.01  # more disturbs a busy server's requests less, and makes the work slower there
_ITERATIONS_TO_ADMIT = 3  # a request is read in one iteration of the loop, and admitted in a later one


class IdleWaiter:
    """Paces background work by the event that admission sets while no request is in flight."""

    def __init__(self, idle: asyncio.Event) -> None:
        self._idle = idle

    async def wait(self) -> None:
        """Return when the server is idle, or soon anyway, so that the work creeps on where it never is."""
        for _ in range(_ITERATIONS_TO_ADMIT):
            await asyncio.sleep(0)
        with suppress(TimeoutError):
            async with asyncio.timeout(_MAX_WAIT_SECONDS):
                await self._idle.wait()
