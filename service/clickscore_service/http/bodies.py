"""Reading a request's body: decompressed as it arrives, within a limit on each body and on all that are held."""

import zlib
from typing import ClassVar

from starlette.types import Message, Receive

from clickscore.errors import InputError, Overloaded, TooLarge, UnsupportedEncoding, quote
from clickscore_service.batching.batcher import ClientDisconnected
from clickscore_service.messages import MAX_BODY_BYTES

ACCEPTED_ENCODINGS = b"gzip, deflate"

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS  # zlib tells the two apart by their headers
_MAX_STREAMS = 1024  # gzip allows several end to end: more suits more writers, and each costs time even if empty


class _Decompressor:
    """One body's gzip or deflate streams. As HTTP defines it, deflate is the zlib format."""

    def __init__(self, encoding: str) -> None:
        self._encoding, self._stream, self._streams = encoding, zlib.decompressobj(_GZIP_OR_ZLIB), 1

    def decompress(self, data: bytes, max_bytes: int, is_last: bool) -> bytes:
        """What the body's next bytes hold. It stops at `max_bytes`, after which it must not be called again."""
        content = bytearray()
        while data and len(content) < max_bytes:
            if self._stream.eof:
                self._stream, self._streams = zlib.decompressobj(_GZIP_OR_ZLIB), self._streams + 1
            if self._streams > _MAX_STREAMS:
                raise self._error(f"it has over {_MAX_STREAMS:,} streams")
            try:
                content += self._stream.decompress(data, max_bytes - len(content))
            except zlib.error as error:
                raise self._error(str(error).rpartition(": ")[2]) from None
            data = self._stream.unused_data
        if is_last and len(content) < max_bytes and not self._stream.eof:
            raise self._error("it is cut short")
        return bytes(content)

    def _error(self, cause: str) -> InputError:
        return InputError(
            f"the body is not valid {self._encoding} ({cause}); "
            "send one whole gzip or zlib stream, or a plain body without Content-Encoding"
        )


def _decompressor_for(header: bytes) -> _Decompressor | None:
    """The decompressor for a Content-Encoding header, or None if it leaves the body as it is."""
    encoding = header.decode("latin-1").strip().lower()
    if encoding in ("", "identity"):
        return None
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise UnsupportedEncoding(
            f"Content-Encoding {quote(encoding)} is not supported; use gzip or deflate, or send a plain body"
        )
    return _Decompressor(encoding)


_MAX_HELD_BYTES = 4 * MAX_BODY_BYTES  # more admits more large requests at once, in several times as much memory
_SMALL_BODY_BYTES = 64 * 2**10  # not counted up to this: more spares more bodies the counting, and bounds memory less
_PROGRESS_BYTES = 64 * 2**10  # an upload is stalled until it grows by this: with less, a trickle keeps its place


class BodyReader:
    """Reads one request's body. Both limits count decompressed bytes.

    A large body counts against the shared limit until the `with` block ends: its parsed form is larger still.
    Past that limit, unfinished uploads are dropped, starting with the one that has been stalled longest.
    """

    _held_by_all = 0
    _uploads: ClassVar[dict["BodyReader", int]] = {}  # each one's size at its last progress, in the order of those

    _size = _sent = _held = 0
    _is_dropped = False

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def __enter__(self) -> "BodyReader":
        return self

    def __exit__(self, *_: object) -> None:
        if self._held:
            self._drop()

    async def read(self, receive: Receive, headers: dict[bytes, bytes]) -> bytes:
        encoding = headers.get(b"content-encoding")
        decompressor = _decompressor_for(encoding) if encoding else None
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            raise _too_large("body")
        while self._add(await receive(), decompressor):
            pass
        parts, self._parts = self._parts, []
        return b"".join(parts)

    def _add(self, message: Message, decompressor: _Decompressor | None) -> bool:
        """Take the next part of the body, and return whether more is to come."""
        if message["type"] == "http.disconnect":
            raise ClientDisconnected
        if self._is_dropped:
            raise _overloaded()
        part, has_more = message.get("body", b""), bool(message.get("more_body"))
        self._sent += len(part)
        if decompressor:
            part = decompressor.decompress(part, MAX_BODY_BYTES + 1 - self._size, not has_more)
        self._parts.append(part)
        self._size += len(part)
        if self._size > MAX_BODY_BYTES or self._sent > MAX_BODY_BYTES:
            raise _too_large("decompressed body" if decompressor and self._size > MAX_BODY_BYTES else "body")
        if self._size > _SMALL_BODY_BYTES:
            self._hold(has_more)
        return has_more

    def _hold(self, has_more: bool) -> None:
        """Count this body against the shared limit, and drop stalled uploads to stay within it."""
        uploads = BodyReader._uploads
        BodyReader._held_by_all += self._size - self._held
        self._held = self._size
        if not has_more or self._size >= uploads.get(self, 0) + _PROGRESS_BYTES:
            uploads.pop(self, None)
            uploads[self] = self._size
        while BodyReader._held_by_all > _MAX_HELD_BYTES and not self._is_dropped:
            next(iter(uploads))._drop()
        if self._is_dropped:
            raise _overloaded()
        if not has_more:
            del uploads[self]

    def _drop(self) -> None:
        BodyReader._held_by_all -= self._held
        BodyReader._uploads.pop(self, None)
        self._parts, self._held, self._is_dropped = [], 0, True


def _too_large(what: str) -> TooLarge:
    return TooLarge(
        f"the {what} is over the limit of {MAX_BODY_BYTES // 2**20} MiB; send fewer candidates, or keys only"
    )


def _overloaded() -> Overloaded:
    return Overloaded("overloaded: too many large requests are in flight; retry")
