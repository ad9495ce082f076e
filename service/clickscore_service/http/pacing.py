"""Pacing of 503s: they are delayed once sending them would starve scoring.

A caller with a fixed pool of connections sends again the moment it is refused. Refused at once, a few hundred
connections would keep a worker refusing, and nothing else. A caller that opens more connections instead is not
slowed by waiting, so its refusals are let go.
"""

import asyncio
from collections import deque
from time import monotonic

from clickscore_service.batching.accept_backoff import accept_backoff

# The share of time past which refusals are held, and the share that they then get. More keeps them prompt under a
# heavier overload, and answers fewer.
_PROMPT_SHARE, _PACED_SHARE = 0.25, 0.09
_NEW_CONNECTIONS_OF_A_GROWING_POOL = 16  # more is slower to see one; fewer would take health checks for one
_SECONDS_BESIDE_ENDPOINT = 0.00004  # what reading a request and writing its refusal take, roughly
_MAX_SECONDS_COUNTED = 0.001  # of one refusal; any more was waiting, not work
_BURST_SECONDS = 0.1  # of unused share that is saved up: more keeps a longer burst prompt, at the answers' cost
_MAX_DELAY_SECONDS = 1.0  # a refusal's Retry-After too: more slows a larger pool, and keeps its callers waiting
_TICK_SECONDS = 0.01  # refusals that leave together cost less; a longer tick makes their callers return in bursts


class RefusalPacer:
    """A token bucket on the time that refusals take. For the event loop only."""

    def __init__(self) -> None:
        self._free_at, self._accepted_by_last_tick = 0.0, 0
        self._accepted_by_lull: int | None = None  # those that waited to be accepted from before are no growth
        self._held: deque[tuple[float, asyncio.Future[None]]] = deque()  # each with when it is due

    def delay(self, seconds_spent: float) -> "asyncio.Future[None] | None":
        """What to wait for before sending a refusal that took this long to decide; None if it may go now."""
        share = _PACED_SHARE if self._held else _PROMPT_SHARE
        cost = (min(seconds_spent, _MAX_SECONDS_COUNTED) + _SECONDS_BESIDE_ENDPOINT) / share
        now = monotonic()
        self._free_at = min(max(self._free_at, now - _BURST_SECONDS) + cost, now + _MAX_DELAY_SECONDS)
        if self._free_at <= now:
            return None
        released: asyncio.Future[None] = asyncio.Future()
        if not self._held:
            self._accepted_by_last_tick, self._accepted_by_lull = accept_backoff.accepted, None
            released.get_loop().call_later(_TICK_SECONDS, self._release)
        self._held.append((self._free_at, released))
        return released

    def _pool_has_grown(self) -> bool:
        """Whether callers have opened new connections since the first tick in which none was accepted."""
        accepted, before, self._accepted_by_last_tick = (
            accept_backoff.accepted,
            self._accepted_by_last_tick,
            accept_backoff.accepted,
        )
        if self._accepted_by_lull is None:
            self._accepted_by_lull = accepted if accepted == before else None
            return False
        return accepted - self._accepted_by_lull >= _NEW_CONNECTIONS_OF_A_GROWING_POOL

    def _release(self) -> None:
        """Let go of the refusals that are due, or of all if holding them slows nobody."""
        due = monotonic()
        if self._pool_has_grown():
            due, self._free_at = self._free_at, 0.0
        while self._held and self._held[0][0] <= due:
            if not (released := self._held.popleft()[1]).done():
                released.set_result(None)
        if self._held:
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._release)
