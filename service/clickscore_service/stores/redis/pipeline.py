"""A pipelined Redis connection: each command is sent at once, without waiting for the replies to earlier ones."""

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

ReplyCallback = Callable[[Any], None]  # takes the list of replies, or an exception

_NO_REPLY_YET = object()  # what the parser returns while a reply is incomplete


def is_refusal(error: Exception) -> bool:
    """Whether Redis forbids or lacks a command, and is otherwise well."""
    return isinstance(error, NoPermissionError) or str(error).startswith(("NOPERM", "ERR unknown", "unknown command"))


@dataclass(slots=True)
class _Exchange:
    """Commands that were sent together, and their replies so far."""

    commands: bytes
    num_commands: int
    replies: list[Any]
    callback: ReplyCallback
    sent_at: float


class PipelinedConnection(asyncio.Protocol):
    """One connection that many reads share. Redis replies in order, so a queue matches the replies to their callers.

    Every exchange is answered exactly once, so no reply can reach another's caller. Any fault, or an exchange that
    takes over `timeout` seconds, closes the connection for good and fails all that are pending.

    redis-py connects and logs in. After that this protocol takes over its transport and parses the replies itself, so
    that there is no task to wake for each. That needs redis-py's private `_writer`.
    """

    def __init__(self, make_connection: Callable[[], Awaitable[AbstractConnection]], timeout: float) -> None:
        self._timeout, self._parser = timeout, Reader(notEnoughData=_NO_REPLY_YET)
        self._pending: deque[_Exchange] = deque()
        self._transport: asyncio.Transport | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._connection_task = asyncio.create_task(self._connect_and_hold(make_connection))
        self.is_closed = False

    @property
    def is_connected(self) -> bool:
        return self._transport is not None

    async def _connect_and_hold(self, make_connection: Callable[[], Awaitable[AbstractConnection]]) -> None:
        """Connect, send what has queued meanwhile, and keep the connection until `close` cancels this task."""
        connection: Any = None
        try:
            connection = await make_connection()
            await connection.connect()
            self._transport = transport = connection._writer.transport
            transport.set_protocol(self)
            transport.writelines([exchange.commands for exchange in self._pending])
            await asyncio.Future()
        except Exception as error:  # whatever went wrong, nobody may be left waiting
            self.close(error)
        finally:
            if connection:
                await connection.disconnect(nowait=True)

    def send(self, commands: bytes, num_commands: int, callback: ReplyCallback) -> None:
        """Send packed commands, or queue them until connected. `callback` is called once, with all their replies."""
        self._pending.append(_Exchange(commands, num_commands, [], callback, monotonic()))
        if self._transport and not self._transport.is_closing():
            self._transport.write(commands)
        if self._timer is None:
            self._check_timeout()

    def _check_timeout(self) -> None:
        """Close if the oldest exchange is overdue, and else wait until it would be. So one timer serves them all."""
        self._timer = None
        if self._pending:
            seconds_left = self._pending[0].sent_at + self._timeout - monotonic()
            if seconds_left > 0:
                self._timer = asyncio.get_running_loop().call_later(seconds_left, self._check_timeout)
            else:
                self.close(TimeoutError())

    def data_received(self, data: bytes) -> None:
        """Parse replies, and call back each complete exchange. If this raises, asyncio closes the connection."""
        self._parser.feed(data)
        while not self.is_closed and (reply := self._parser.gets()) is not _NO_REPLY_YET:
            exchange = self._pending[0]
            if isinstance(reply, Exception) and not is_refusal(reply):  # such as a node that is no longer a primary
                self.close(reply)
            else:
                exchange.replies.append(reply)
                if len(exchange.replies) == exchange.num_commands:
                    self._pending.popleft().callback(exchange.replies)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(RedisConnectionError(str(exc or "") or "the connection was closed"))

    def close(self, cause: Exception) -> None:
        """Close for good, and fail every pending exchange with `cause`."""
        if not self.is_closed and self._connection_task is not asyncio.current_task():
            self._connection_task.cancel()
        self.is_closed = True
        while self._pending:
            self._pending.popleft().callback(cause)
