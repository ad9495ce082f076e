"""Read request bodies within a limit on each, and on all that are held. Both count decompressed bytes."""

from typing import ClassVar

from starlette.types import Message, Receive

from clickscore.errors import Overloaded, TooLarge
from clickscore_service.batching.batcher import ClientDisconnected
from clickscore_service.http.compression import Decompressor, decompressor_for
from clickscore_service.messages import MAX_BODY_BYTES

_MOST_HELD_BYTES = 4 * MAX_BODY_BYTES  # more admits more large requests at once, in several times as much memory
_SMALL_BODY_BYTES = 64 * 2**10  # a body with no more is never refused for the others, and is spared the counting
_PROGRESS_BYTES = 64 * 2**10  # an upload is stalled until it grows by this: with less, a trickle keeps its place


class BodyReader:
    """A large body counts against the shared limit until the `with` block ends: its parsed form is larger still.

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

    async def read(self, receive: Receive, declared_bytes: int, encoding: bytes | None) -> bytes:
        """`encoding` is the Content-Encoding header."""
        decompressor = decompressor_for(encoding) if encoding else None
        if declared_bytes > MAX_BODY_BYTES:
            raise _too_large("body")
        while self._add(await receive(), decompressor):
            pass
        parts, self._parts = self._parts, []
        return b"".join(parts)

    def _add(self, message: Message, decompressor: Decompressor | None) -> bool:
        """Whether more is to come."""
        if message["type"] == "http.disconnect":
            raise ClientDisconnected
        if self._is_dropped:
            raise _overloaded()
        part, has_more = message["body"], bool(message["more_body"])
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
        uploads = BodyReader._uploads
        BodyReader._held_by_all += self._size - self._held
        self._held = self._size
        if not has_more or self._size >= uploads.get(self, 0) + _PROGRESS_BYTES:
            uploads.pop(self, None)
            uploads[self] = self._size
        while BodyReader._held_by_all > _MOST_HELD_BYTES and not self._is_dropped:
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
