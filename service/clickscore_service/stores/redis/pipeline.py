"""One connection's commands: each is sent at once, without waiting for the replies to earlier ones."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from hiredis import Reader
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import NoPermissionError

Answer = Callable[[Any], None]  # takes the list of replies, or an exception

_NO_REPLY_YET = object()


def is_refusal(error: Exception) -> bool:
    """Whether Redis forbids or lacks a command, and is otherwise well."""
    return isinstance(error, NoPermissionError) or str(error).startswith(("NOPERM", "ERR unknown", "unknown command"))


@dataclass(slots=True)
class _Exchange:
    commands: bytes
    expected: int
    replies: list[Any]
    answer: Answer
    asked_at: float


class PipelinedConnection(asyncio.Protocol):
    """Every exchange is answered exactly once, so no reply can reach another's caller. Any fault ends it for good.

    redis-py connects and logs in; after that the replies are read here, with no task to wake for each.
    """

    def __init__(self, connection: Callable[[], Awaitable[AbstractConnection]], timeout: float) -> None:
        self._timeout, self._reader = timeout, Reader(notEnoughData=_NO_REPLY_YET)
        self._pending: deque[_Exchange] = deque()
        self._transport: asyncio.Transport | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._holding = asyncio.create_task(self._hold(connection))
        self.has_ended = False

    @property
    def is_connected(self) -> bool:
        return self._transport is not None

    async def _hold(self, make: Callable[[], Awaitable[AbstractConnection]]) -> None:
        connection: Any = None
        try:
            await (connection := await make()).connect()
            self._transport = transport = connection._writer.transport
            transport.set_protocol(self)
            transport.writelines([each.commands for each in self._pending])
            await asyncio.Future()
        except Exception as error:  # whatever went wrong, nobody may be left waiting
            self.end(error)
        finally:
            if connection:
                await connection.disconnect(nowait=True)

    def send(self, commands: bytes, count: int, answer: Answer) -> None:
        self._pending.append(_Exchange(commands, count, [], answer, monotonic()))
        if self._transport and not self._transport.is_closing():
            self._transport.write(commands)
        if self._timer is None:
            self._watch()

    def _watch(self) -> None:
        """One timer follows the oldest command."""
        self._timer = None
        if self._pending:
            left = self._pending[0].asked_at + self._timeout - monotonic()
            if left > 0:
                self._timer = asyncio.get_running_loop().call_later(left, self._watch)
            else:
                self.end(TimeoutError())

    def data_received(self, data: bytes) -> None:
        """If this raises, the event loop closes the connection."""
        self._reader.feed(data)
        while not self.has_ended and (reply := self._reader.gets()) is not _NO_REPLY_YET:
            exchange = self._pending[0]
            if isinstance(reply, Exception) and not is_refusal(reply):  # such as a node that is no longer a primary
                self.end(reply)
            else:
                exchange.replies.append(reply)
                if len(exchange.replies) == exchange.expected:
                    self._pending.popleft().answer(exchange.replies)

    def connection_lost(self, exc: Exception | None) -> None:
        self.end(RedisConnectionError(str(exc or "") or "the connection was closed"))

    def end(self, cause: Exception) -> None:
        if not self.has_ended and self._holding is not asyncio.current_task():
            self._holding.cancel()
        self.has_ended = True
        while self._pending:
            self._pending.popleft().answer(cause)
