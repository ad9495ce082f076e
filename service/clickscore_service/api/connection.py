"""uvicorn's HTTP connection, with the limits that it lacks, and what a request needs to know of it."""

import asyncio
from time import monotonic
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from clickscore_service.api.problems import MEDIA_TYPE, Reply, problem
from clickscore_service.scoring.doorway import doorway
from clickscore_service.scoring.scorer import Caller

SECONDS_TO_SEND = 10
MAX_HEAD_BYTES = 64 * 2**10


class Connection(HttpToolsProtocol):
    """Puts `caller` and `send_at_once` in the scope of a request that has been read.

    The caller's clock starts with the last byte, not when the request's task runs.
    """

    _timer: asyncio.TimerHandle | None = None
    _is_midway = False
    _head_bytes: int | None = 0  # None while a body is being read

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        doorway.note_connection()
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

    def on_message_complete(self) -> None:
        scope: Any = self.scope
        scope["caller"] = Caller(monotonic(), self.transport.is_closing)
        scope["send_at_once"] = self._send_at_once
        self._is_midway, self._head_bytes = False, 0
        self._stop_timer()
        super().on_message_complete()

    def _send_at_once(self, scope: Scope, reply: Reply) -> bool:
        """uvicorn checks each header, and sends the head and the body apart. False where its way is needed."""
        cycle: Any = self.cycle
        is_usual = cycle.scope is scope and cycle.keep_alive and scope["method"] == "POST"
        if not is_usual or self.flow.write_paused or self.transport.is_closing():
            return False
        lines = map(b": ".join, cycle.default_headers + reply.headers)
        self.transport.write(STATUS_LINE[reply.status] + b"\r\n".join([*lines, b"", reply.body]))
        cycle.response_started = cycle.response_complete = True
        self.on_response_complete()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        scope: Any = self.scope or {}
        scope.pop("send_at_once", None)  # a cycle would keep the connection until a full collection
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
            head = f"content-type: {MEDIA_TYPE}\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
            self.transport.write(STATUS_LINE[status] + head.encode() + body)
        self.transport.close()
