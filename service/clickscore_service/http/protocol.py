"""The HTTP/1.1 connection: uvicorn's, with the limits that it lacks and a quicker way to write a response.

It builds on uvicorn's internals, so the project caps uvicorn's version.
"""

import asyncio
import socket
from time import monotonic
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from clickscore_service.batching.accept_backoff import accept_backoff
from clickscore_service.http.connection_limit import evict_idle_connections
from clickscore_service.http.errors import HttpResponse, count_refusal, error_response
from clickscore_service.prediction.pipeline import RequestContext

# Keys that HttpProtocol adds to a request's scope. The application works without them.
CONNECTION = "clickscore.connection"  # the HttpProtocol, once the request has been read whole
REQUEST_CONTEXT = "clickscore.request_context"  # likewise; its clock starts with the last byte, not with the task
REFUSAL = "clickscore.refusal"  # the response that the connection itself gave, to a request that could not be read

SECONDS_TO_SEND = 10  # a whole request: more suits slower clients, and lets a stalled one hold its buffers for longer
# Of the request line, the headers and the blank line. More suits larger cookies, and takes more memory a connection.
MAX_HEAD_BYTES = 64 * 2**10

_LINGER_SECONDS = 2  # after a refusal: longer lets a slower sender finish and read it, and holds its file for longer
# The wait before the probe, and between looks for a reset. With less, work for callers who left is dropped sooner,
# and more replies to half-closed clients go out in two packets.
_PROBE_SECONDS = 0.02
_START_OF_RESPONSE = b"HTTP/1.1 "


class _ProbedTransport:
    """A transport that finds out whether a client has disconnected, or has only finished sending.

    Both send the same FIN, but only one that has gone answers bytes with a reset. Every response starts with the same
    bytes, so it sends those now, and leaves them out when the response is written.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._sent_ahead = transport, len(_START_OF_RESPONSE)
        transport.write(_START_OF_RESPONSE)

    def write(self, data: bytes) -> None:
        self._transport.write(data[self._sent_ahead :])
        self._sent_ahead = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def _was_reset(transport: asyncio.Transport) -> bool:
    """Whether the peer has reset the connection. The event loop does not watch a socket after its FIN."""
    return bool(transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))


class HttpProtocol(HttpToolsProtocol):
    """One client's connection.

    Beyond uvicorn's, it limits a request's head and its time to arrive, reads the body of an `Upgrade` request,
    answers a client that has half-closed, and tells the application when one has gone.
    """

    _timer: asyncio.TimerHandle | None = None
    _is_midway = False  # part of a request has arrived
    _is_in_body = _has_eof = False
    _head_bytes = 0  # in a chunked body, the bytes since its last data, which bounds the trailers
    _body_bytes_left = 0  # by Content-Length
    _head_without_upgrade = b""
    _answering: Any = None  # the running request's cycle; with pipelining, uvicorn's `cycle` is a later one's
    _last_response: bytes | None = None  # once set, no more requests are read; it follows the replies that are owed

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        accept_backoff.note_connection()
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)
        self.last_active = monotonic()
        evict_idle_connections(self.connections)  # type: ignore[arg-type]

    @property
    def is_idle(self) -> bool:
        """Whether it waits for the client, to send or to read, and not for the server."""
        return self.flow.write_paused or not self._owes_response()

    def _owes_response(self) -> bool:
        """Whether a request that was read whole is unanswered."""
        cycle = self._answering
        return bool(cycle and not cycle.response_complete and not cycle.more_body)

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        if self._last_response is not None:
            return
        self._is_midway, self.last_active, start = True, monotonic(), 0
        while start < len(data) and self._last_response is None:
            end = self._end_of_part(data, start)
            if self._head_bytes + (0 if self._is_in_body else end - start) > MAX_HEAD_BYTES:
                self._refuse(431, f"the headers are over the limit of {MAX_HEAD_BYTES // 2**10} KiB")
                return
            self._head_bytes += end - start
            start += self._parse(data[start:end])
        if self._is_midway and self._timer is None and self._last_response is None:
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
        """Feed the parser, and return how many bytes it took."""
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
        scope[REQUEST_CONTEXT] = RequestContext(self.last_active, self.transport.is_closing)
        scope[CONNECTION] = self
        self._is_midway = self._is_in_body = False
        self._head_bytes = self._body_bytes_left = 0
        self._stop_timer()
        super().on_message_complete()

    def try_write(self, send: Send, response: HttpResponse) -> bool:
        """Write a whole response at once, where uvicorn would check each header and send head and body apart.

        Returns False, with nothing written, if `send` must be used: above all if a middleware has wrapped it.
        """
        cycle: Any = self.cycle
        is_usual = send == cycle.send and cycle.keep_alive and cycle.scope["method"] == "POST"
        if not is_usual or self.flow.write_paused or self.transport.is_closing():
            return False
        lines = map(b": ".join, cycle.default_headers + response.headers)
        cycle.transport.write(STATUS_LINE[response.status] + b"\r\n".join([*lines, b"", response.body]))
        cycle.response_started = cycle.response_complete = True
        self.on_response_complete()
        return True

    def on_response_complete(self) -> None:
        self.last_active = monotonic()
        if self.pipeline or self.flow.read_paused or not self.timeout_keep_alive_task:
            super().on_response_complete()  # otherwise it would only set the keep-alive timer anew, which is slow
        if self._last_response is not None:
            self._end_if_answered()

    def timeout_keep_alive_handler(self) -> None:
        """Close an idle connection. The timer runs on through requests, so it may not have been idle for all of it."""
        idle_seconds = 0 if self._is_midway or self._owes_response() else monotonic() - self.last_active
        if (seconds_left := self.timeout_keep_alive - idle_seconds) > 0:
            self.timeout_keep_alive_task = self.loop.call_later(seconds_left, self.timeout_keep_alive_handler)
        else:
            super().timeout_keep_alive_handler()

    def eof_received(self) -> bool:  # type: ignore[override]
        """Handle the client's FIN. True keeps the connection open, for one that may only have finished sending."""
        self._has_eof = True
        if not self._owes_response():
            return False
        self._stop_reading(self._last_response or b"")
        self._timer = self.loop.call_later(self.last_active + _PROBE_SECONDS - monotonic(), self._probe)
        return True

    def _probe(self) -> None:
        """Find out whether a client that has sent its FIN is still there."""
        cycle = self._answering
        is_probed = cycle.response_started or isinstance(cycle.transport, _ProbedTransport)
        if not is_probed and not self.transport.is_closing():
            cycle.transport = _ProbedTransport(self.transport)
        if _was_reset(self.transport):
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(_PROBE_SECONDS, self._probe)

    def connection_lost(self, exc: Exception | None) -> None:
        scope: Any = self.scope or {}
        scope.pop(CONNECTION, None)  # a cycle would keep the connection until a full collection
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
        response = error_response(status, detail)
        if self._is_in_body and self.cycle.response_started:
            self._stop_reading(b"")
        else:
            if self._is_in_body:
                self.scope[REFUSAL] = response  # type: ignore[literal-required]
            count_refusal(status)
            lines = map(b": ".join, [*response.headers, (b"content-length", b"%d" % len(response.body))])
            self._stop_reading(STATUS_LINE[status] + b"\r\n".join([*lines, b"connection: close", b"", response.body]))
        self._end_if_answered()

    def _stop_reading(self, last_response: bytes) -> None:
        self._last_response = last_response
        self._stop_timer()

    def _end_if_answered(self) -> None:
        """Once no response is owed, write the last one and end the connection."""
        if self._owes_response() or self.transport.is_closing():
            return
        self._disconnect()
        self._stop_timer()
        self.transport.write(self._last_response or b"")
        if self._has_eof:
            self.transport.close()
        else:  # to close with bytes unread would reset the connection, and the client could lose the reply
            self.transport.write_eof()
            self.flow.resume_reading()
            self._timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)
