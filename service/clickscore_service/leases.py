"""Counted leases, which keep a version open while anything still uses it."""

import asyncio


class LeaseCounter:
    """The number of users of one version. Entering it as a context takes a lease. For the event loop only."""

    __slots__ = ("_count", "_last_released")

    def __init__(self) -> None:
        self._count = 0
        self._last_released: asyncio.Event | None = None

    def acquire(self) -> None:
        self._count += 1

    def release(self, *_: object) -> None:
        self._count -= 1
        if self._last_released and not self._count:
            self._last_released.set()

    __enter__, __exit__ = acquire, release

    async def wait_until_released(self) -> None:
        """Return once no lease is held. Call it when the version can no longer be found, so that none is taken anew."""
        self._last_released = asyncio.Event()
        if self._count:
            await self._last_released.wait()
