"""Decompress a request body as it arrives, by its Content-Encoding."""

import zlib

from clickscore.errors import InputError, UnsupportedEncoding, quoted

ACCEPTED_ENCODINGS = b"gzip, deflate"

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS  # zlib tells the two apart by their headers
_MOST_STREAMS = 1024  # gzip allows several end to end: more suits more writers, and each costs time even if empty


class Decompressor:
    """One body's gzip or deflate streams. As HTTP defines it, deflate is the zlib format."""

    def __init__(self, encoding: str) -> None:
        self._encoding, self._stream, self._streams = encoding, zlib.decompressobj(_GZIP_OR_ZLIB), 1

    def decompress(self, data: bytes, most_bytes: int, is_last: bool) -> bytes:
        """What the body's next bytes hold. It stops at `most_bytes`, after which it must not be called again."""
        content = bytearray()
        while data and len(content) < most_bytes:
            if self._stream.eof:
                self._stream, self._streams = zlib.decompressobj(_GZIP_OR_ZLIB), self._streams + 1
            if self._streams > _MOST_STREAMS:
                raise self._refusal(f"it has over {_MOST_STREAMS:,} streams")
            try:
                content += self._stream.decompress(data, most_bytes - len(content))
            except zlib.error as error:
                raise self._refusal(str(error).rpartition(": ")[2]) from None
            data = self._stream.unused_data
        if is_last and len(content) < most_bytes and not self._stream.eof:
            raise self._refusal("it is cut short")
        return bytes(content)

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"the body is not valid {self._encoding} ({cause}); "
            "send one whole gzip or zlib stream, or a plain body without Content-Encoding"
        )


def decompressor_for(header: bytes) -> Decompressor | None:
    """None if the Content-Encoding leaves the body as it is."""
    encoding = header.decode("latin-1").strip().lower()
    if encoding in ("", "identity"):
        return None
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise UnsupportedEncoding(
            f"Content-Encoding {quoted(encoding)} is not supported; use gzip or deflate, or send a plain body"
        )
    return Decompressor(encoding)
