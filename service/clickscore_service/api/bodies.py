"""Read request bodies within a limit on each, and on all that are half read. Both count decompressed bytes."""

from starlette.types import Receive

from clickscore.errors import Overloaded, TooLarge
from clickscore_service.api.compression import decompressor_for
from clickscore_service.messages import MAX_BODY_BYTES
from clickscore_service.scoring.lanes import CallerLeft

_MOST_HELD_BYTES = 4 * MAX_BODY_BYTES
_SMALL_BODY_BYTES = 64 * 2**10


class Body:
    """A large body counts against the shared limit until the `with` block ends: its parsed form is larger still."""

    _held_by_all = 0

    def __init__(self) -> None:
        self._held = 0

    def __enter__(self) -> "Body":
        return self

    def __exit__(self, *_: object) -> None:
        Body._held_by_all -= self._held

    async def read(self, receive: Receive, declared_bytes: int, encoding: bytes | None) -> bytes:
        """`encoding` is the Content-Encoding header."""
        parts, size, sent, decompressor = [], 0, 0, decompressor_for(encoding) if encoding else None
        while max(size, sent, declared_bytes) <= MAX_BODY_BYTES:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise CallerLeft
            part = message["body"]
            sent += len(part)
            if decompressor:
                part = decompressor.decompress(part, MAX_BODY_BYTES + 1 - size, not message["more_body"])
            parts.append(part)
            size += len(part)
            if size > _SMALL_BODY_BYTES:
                Body._held_by_all += size - self._held
                self._held = size
                if Body._held_by_all > _MOST_HELD_BYTES:
                    raise Overloaded("overloaded: too many large requests are in flight; retry")
            if not message["more_body"] and max(size, sent) <= MAX_BODY_BYTES:
                return b"".join(parts)
        which = "decompressed body" if decompressor and size > MAX_BODY_BYTES else "body"
        raise TooLarge(
            f"the {which} is over the limit of {MAX_BODY_BYTES // 2**20} MiB; send fewer candidates, or keys only"
        )
