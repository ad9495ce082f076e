"""uvicorn's HTTP connection, with the limits that it lacks, and what a request needs to know of it."""

import asyncio
import socket
from time import monotonic
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from clickscore_service.batching.accept_backoff import accept_backoff
from clickscore_service.http.connection_limit import make_room
from clickscore_service.http.errors import HttpResponse, count_refusal, error_response
from clickscore_service.prediction.predictor import RequestContext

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


SECONDS_TO_SEND = 10
MAX_HEAD_BYTES = 64 * 2**10  # the request line, the headers and the blank line after them

_LINGER_SECONDS = 2  # after a refusal: longer lets a slower sender finish and read it, and holds its file for longer


class HttpProtocol(HttpToolsProtocol):
    """Puts `caller` and `send_at_once` in the scope of a request that has been read, or `refusal` if it cannot be.

    The caller's clock starts with the last byte, not when the request's task runs.
    """

    _timer: asyncio.TimerHandle | None = None
    _is_midway = _is_in_body = _has_eof = False
    _head_bytes = 0  # in a chunked body, the bytes since its last data, which bounds the trailers
    _body_bytes_left = 0  # by Content-Length
    _head_without_upgrade = b""
    _answering: Any = None  # the running request's cycle; with pipelining, uvicorn's `cycle` is a later one's
    _last_reply: bytes | None = None  # once set, no more requests are read; it follows the replies that are owed

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        accept_backoff.note_connection()
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)
        self.last_active = monotonic()
        make_room(self.connections)  # type: ignore[arg-type]

    @property
    def is_idle(self) -> bool:
        """Whether it waits for the client, to send or to read, and not for the server."""
        return self.flow.write_paused or not self._owes_reply()

    def _owes_reply(self) -> bool:
        """Whether a request that was read whole is unanswered."""
        cycle = self._answering
        return bool(cycle and not cycle.response_complete and not cycle.more_body)

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        if self._last_reply is not None:
            return
        self._is_midway, self.last_active, start = True, monotonic(), 0
        while start < len(data) and self._last_reply is None:
            end = self._end_of_part(data, start)
            if self._head_bytes + (0 if self._is_in_body else end - start) > MAX_HEAD_BYTES:
                self._refuse(431, f"the headers are over the limit of {MAX_HEAD_BYTES // 2**10} KiB")
                return
            self._head_bytes += end - start
            start += self._parse(data[start:end])
        if self._is_midway and self._timer is None and self._last_reply is None:
            detail = f"send the whole request within {SECONDS_TO_SEND} s"
            self._timer = self.loop.call_later(SECONDS_TO_SEND, self._refuse, 408, detail)

    def _end_of_part(self, data: bytes, start: int) -> int:
        """How far to feed the parser, which tells no offsets, so that no head starts or ends uncounted."""
        if self._body_bytes_left:
            return min(start + self._body_bytes_left, len(data))
        if not start and data[0] in b"\r\n":  # a blank line may have begun in the read before
            return min(2, len(data)) if data[0] == ord("\r") else 1
        # A head, and a chunked body, end in a blank line. A chunk may hold any number, so there it is the last.
        find, end = data.rfind if self._is_in_body else data.find, min(start + MAX_HEAD_BYTES, len(data))
        blank_line = find(b"\n\r\n", max(start - 2, 0), end)
        return end if blank_line < 0 else blank_line + 3

    def _parse(self, part: bytes) -> int:
        """Returns how many bytes it took."""
        try:
            self.parser.feed_data(part)
        except HttpParserUpgrade as upgrade:
            if head := self._head_without_upgrade:
                self._head_without_upgrade, self.parser = b"", HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own has
                self._parse(head)
            return int(upgrade.args[0])
        except HttpParserError:
            self._refuse(
                400, "the request is not valid HTTP/1.1 with one Host header; this port speaks neither HTTP/2 nor TLS"
            )
        return len(part)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_midway = True

    def on_headers_complete(self) -> None:
        headers = dict(self.headers)
        if b"upgrade" in headers and self.parser.should_upgrade():
            # A server may ignore the offer, but the parser would skip the body. So it gets the head again, without.
            line = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            kept = [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
            self._head_without_upgrade = b"\r\n".join([line, *kept, b"", b""])
            return
        super().on_headers_complete()
        self._is_in_body, self._head_bytes, self._body_bytes_left = True, 0, int(headers.get(b"content-length", 0))

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self._body_bytes_left:
            self._body_bytes_left -= len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._head_without_upgrade:
            return
        scope: Any = self.scope
        scope["caller"] = RequestContext(self.last_active, self.transport.is_closing)
        scope["send_at_once"] = self._send_at_once
        self._is_midway = self._is_in_body = False
        self._head_bytes = self._body_bytes_left = 0
        self._stop_timer()
        super().on_message_complete()

    def _send_at_once(self, scope: Scope, reply: HttpResponse) -> bool:
        """uvicorn checks each header, and sends the head and the body apart. False where its way is needed."""
        cycle: Any = self.cycle
        is_usual = cycle.scope is scope and cycle.keep_alive and scope["method"] == "POST"
        if not is_usual or self.flow.write_paused or self.transport.is_closing():
            return False
        lines = map(b": ".join, cycle.default_headers + reply.headers)
        cycle.transport.write(STATUS_LINE[reply.status] + b"\r\n".join([*lines, b"", reply.body]))
        cycle.response_started = cycle.response_complete = True
        self.on_response_complete()
        return True

    def on_response_complete(self) -> None:
        self.last_active = monotonic()
        if self.pipeline or self.flow.read_paused or not self.timeout_keep_alive_task:
            super().on_response_complete()  # otherwise it would only set the keep-alive timer anew, which is slow
        if self._last_reply is not None:
            self._end_if_answered()

    def timeout_keep_alive_handler(self) -> None:
        """The timer runs on through requests, so the connection may not have been idle for all of it."""
        idle_seconds = 0 if self._is_midway or self._owes_reply() else monotonic() - self.last_active
        if (seconds_left := self.timeout_keep_alive - idle_seconds) > 0:
            self.timeout_keep_alive_task = self.loop.call_later(seconds_left, self.timeout_keep_alive_handler)
        else:
            super().timeout_keep_alive_handler()

    def eof_received(self) -> bool:  # type: ignore[override]
        """True keeps the connection open, for a client that has only finished sending."""
        self._has_eof = True
        if not self._owes_reply():
            return False
        self._stop_reading(self._last_reply or b"")
        self._timer = self.loop.call_later(self.last_active + PROBE_SECONDS - monotonic(), self._probe)
        return True

    def _probe(self) -> None:
        cycle = self._answering
        is_probed = cycle.response_started or isinstance(cycle.transport, ProbedTransport)
        if not is_probed and not self.transport.is_closing():
            cycle.transport = ProbedTransport(self.transport)
        if was_reset(self.transport):
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(PROBE_SECONDS, self._probe)

    def connection_lost(self, exc: Exception | None) -> None:
        scope: Any = self.scope or {}
        scope.pop("send_at_once", None)  # a cycle would keep the connection until a full collection
        self._disconnect()
        self._stop_timer()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def _disconnect(self) -> None:
        """Tell the running request that it will get no more bytes, and must write none."""
        if self._answering and not self._answering.response_complete:
            self._answering.disconnected = True
            self._answering.message_event.set()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _refuse(self, status: int, detail: str) -> None:
        """Answer the request that is being read, unless its route has, and end the connection."""
        reply = error_response(status, detail)
        if self._is_in_body and self.cycle.response_started:
            self._stop_reading(b"")
        else:
            if self._is_in_body:
                self.scope["refusal"] = reply  # type: ignore[typeddict-unknown-key]
            count_refusal(status)
            lines = map(b": ".join, [*reply.headers, (b"content-length", b"%d" % len(reply.body))])
            self._stop_reading(STATUS_LINE[status] + b"\r\n".join([*lines, b"connection: close", b"", reply.body]))
        self._end_if_answered()

    def _stop_reading(self, last_reply: bytes) -> None:
        self._last_reply = last_reply
        self._stop_timer()

    def _end_if_answered(self) -> None:
        if self._owes_reply() or self.transport.is_closing():
            return
        self._disconnect()
        self._stop_timer()
        self.transport.write(self._last_reply or b"")
        if self._has_eof:
            self.transport.close()
        else:  # to close with bytes unread would reset the connection, and the client could lose the reply
            self.transport.write_eof()
            self.flow.resume_reading()
            self._timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)
