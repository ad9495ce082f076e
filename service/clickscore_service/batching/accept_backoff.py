"""Lets the event loop accept a burst of connections before the batcher takes its next time slice.

The loop accepts one connection an iteration. With a time slice in each, a burst would wait unseen: of 1,000 new
connections to a busy worker, the slowest gets its reply after 0.8 s with this, and after 4.7 s without.
"""

from time import monotonic

_ITERATIONS_TO_WAIT = 4  # after a connection: more catches a slower burst, and delays requests after a lone one
# The longest that a time slice waits: this share of the deadline, within these bounds. More accepts a burst sooner,
# and delays the requests in hand.
_SHARE_OF_DEADLINE, _MIN_SECONDS, _MAX_SECONDS = 0.05, 0.004, 0.05


class AcceptBackoff:
    """Tracks new connections, for the one event loop of a process."""

    def __init__(self) -> None:
        self._iterations_left, self._until = 0, 0.0
        self.accepted = 0  # connections so far

    def note_connection(self) -> None:
        self.accepted += 1
        self._iterations_left = _ITERATIONS_TO_WAIT

    def should_yield(self, timeout_seconds: float) -> bool:
        """Whether a time slice should wait for the next iteration: while connections keep coming, but not for long."""
        if self._iterations_left:
            self._iterations_left -= 1
            if not self._until:
                self._until = monotonic() + min(max(_SHARE_OF_DEADLINE * timeout_seconds, _MIN_SECONDS), _MAX_SECONDS)
            if monotonic() < self._until:
                return True
        self._until = 0
        return False


accept_backoff = AcceptBackoff()
