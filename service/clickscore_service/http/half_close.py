"""Tell a client that has finished sending from one that has gone.

Both send the same FIN, but only one that has gone answers bytes with a reset. Every reply starts with the same
bytes, so those can be sent ahead of it.
"""

import asyncio
import socket
from typing import Any

# The wait before the probe, and between looks for a reset. With less, work for callers who left is dropped sooner,
# and more replies to half-closed clients go out in two packets.
PROBE_SECONDS = 0.02

_START_OF_REPLY = b"HTTP/1.1 "


class ProbedTransport:
    """A transport that sends the start of the next reply now, and leaves it out when the reply is written."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._sent_ahead = transport, len(_START_OF_REPLY)
        transport.write(_START_OF_REPLY)

    def write(self, data: bytes) -> None:
        self._transport.write(data[self._sent_ahead :])
        self._sent_ahead = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def was_reset(transport: asyncio.Transport) -> bool:
    """The event loop does not watch a socket after its FIN, so the socket is asked."""
    return bool(transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
