"""uvicorn's HTTP connection, with the limits that it lacks, and what a request needs to know of it."""

import asyncio
from http import HTTPStatus
from time import monotonic
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from clickscore_service.api.problems import MEDIA_TYPE, problem
from clickscore_service.scoring.scorer import Caller

SECONDS_TO_SEND = 10
MAX_HEAD_BYTES = 64 * 2**10


class _OneWrite:
    """uvicorn sends a reply's head and its body apart. This sends them as one packet."""

    __slots__ = ("_head", "_transport", "close", "is_closing")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        if data.startswith(b"HTTP/1.1 200"):
            self._head = data
        else:
            self._transport.write(self._head + data)


class Connection(HttpToolsProtocol):
    """Puts a Caller in each request's scope. Its clock starts when the last byte is read, not when its task runs."""

    _timer: asyncio.TimerHandle | None = None
    _is_midway = False
    _head_bytes: int | None = 0  # None while a body is being read

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def data_received(self, data: bytes) -> None:
        self._is_midway = True
        super().data_received(data)
        if not self._is_midway:
            return
        if self._timer is None:
            detail = f"send the whole request within {SECONDS_TO_SEND} s"
            self._timer = self.loop.call_later(SECONDS_TO_SEND, self._refuse, 408, detail)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES + len(data):  # the first read may have held earlier requests too
                self._refuse(431, f"the headers are over the limit of {MAX_HEAD_BYTES // 2**10} KiB")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_midway = True

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()
        if self.scope.get("path") == "/predict":  # whose 200 always has a body
            self.cycle.transport = cast(asyncio.Transport, _OneWrite(self.transport))

    def on_message_complete(self) -> None:
        cast(dict[str, Any], self.scope)["caller"] = Caller(monotonic(), self.transport.is_closing)
        self._is_midway, self._head_bytes = False, 0
        self._stop_timer()
        super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _refuse(self, status: int, detail: str) -> None:
        is_answered = self._head_bytes is None and self.cycle.response_started
        if not self.transport.is_closing() and not is_answered:
            body = problem(status, detail).body
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: {MEDIA_TYPE}\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
        self.transport.close()
