"""Short sleeps on Linux's timerfd.

The event loop's timers are good to 1 ms only, and spinning or a sleeping thread would keep the core from Redis.
"""

import asyncio
import ctypes
import os
import struct
import time

_LIBC = ctypes.CDLL(None)


class Alarm:
    def __enter__(self):
        self._timer, self._rung = _LIBC.timerfd_create(time.CLOCK_MONOTONIC, 0), asyncio.Event()
        asyncio.get_running_loop().add_reader(self._timer, self._ring)
        return self

    def __exit__(self, *_):
        asyncio.get_running_loop().remove_reader(self._timer)
        os.close(self._timer)

    def _ring(self):
        os.read(self._timer, 8)
        self._rung.set()

    async def sleep(self, seconds):
        self._rung.clear()
        once = struct.pack("4l", 0, 0, *divmod(max(1, int(seconds * 1e9)), 10**9))  # zero would turn it off
        _LIBC.timerfd_settime(self._timer, 0, once, None)
        await self._rung.wait()
