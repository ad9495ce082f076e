"""The event loop accepts one connection a turn. Behind long turns, a burst of them would wait unseen for seconds."""

from time import monotonic

_TURNS_TO_ACCEPT = 4
# How long a turn waits for connections: more accepts a burst of them sooner, and delays the requests in hand.
_LEAST_SECONDS, _MOST_SECONDS, _SHARE_OF_DEADLINE = 0.004, 0.05, 0.05


class AcceptBackoff:
    def __init__(self) -> None:
        self._turns_left, self._until = 0, 0.0
        self.accepted = 0

    def note_connection(self) -> None:
        self.accepted += 1
        self._turns_left = _TURNS_TO_ACCEPT

    def needs_the_loop(self, timeout: float) -> bool:
        """Asked before a long turn, which is to wait while connections keep coming, but not for long."""
        if self._turns_left:
            self._turns_left -= 1
            self._until = self._until or monotonic() + min(
                max(_SHARE_OF_DEADLINE * timeout, _LEAST_SECONDS), _MOST_SECONDS
            )
            if monotonic() < self._until:
                return True
        self._until = 0
        return False


accept_backoff = AcceptBackoff()
