"""Logs: one JSON object a line, on stderr. They hold no feature value and no password.

A thread writes them, so that a reader who stalls costs lines and not requests.
"""

import json
import logging
import os
import select
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from queue import SimpleQueue
from typing import Any

_MAX_LINES = 10_000  # waiting to be written: more outlasts a longer stall, at about 250 bytes a line
_PAUSE_SECONDS = 0.005  # once all is written: longer interrupts the event loop less, and a crash loses more
_FLUSH_TIMEOUT_SECONDS = 3  # of a flush that gets nowhere: longer suits a slower reader, and delays the exit
_STDERR = 2  # not sys.stderr: a thread that is blocked in that holds a lock which the interpreter needs to exit


class BackgroundHandler(logging.Handler):
    """A handler that never blocks. Past its buffer it drops lines, and says how many once it can write again."""

    def __init__(self) -> None:
        super().__init__()
        self.count_dropped: Callable[[int], None] = lambda lines: None
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        self._queued = self._dropped = 0  # only `emit` changes these, under the handler's lock
        self._finished = self._reported = 0  # and only the thread these
        self._given_up_at = -1
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._queued - self._finished >= _MAX_LINES:
            self._dropped += 1
            self.count_dropped(1)
            return
        try:
            self._lines.put(self._line(record))
            self._queued += 1
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        """Wait until the lines so far are written, or the reader has taken none for a while."""
        wanted = self._queued
        while self._given_up_at < (finished := self._finished) < wanted:
            deadline = time.monotonic() + _FLUSH_TIMEOUT_SECONDS
            while self._finished == finished and time.monotonic() < deadline:
                time.sleep(_PAUSE_SECONDS)
            self._given_up_at = finished

    def _line(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode()

    def _run(self) -> None:
        while True:
            # Workers share stderr, and a pipe keeps a write in one piece only up to PIPE_BUF.
            lines = [self._lines.get()]
            size = len(lines[0])
            while not self._lines.empty():
                line = self._lines.get()
                if size + len(line) > select.PIPE_BUF:
                    self._write(lines)
                    lines, size = [], 0
                lines.append(line)
                size += len(line)
            self._write(lines)
            time.sleep(_PAUSE_SECONDS)

    def _write(self, lines: list[bytes]) -> None:
        try:
            _write_all(b"".join(lines))
            if dropped := self._dropped - self._reported:
                notice = {"msg": "log lines were dropped", "levelname": "WARNING", "fields": {"lines": dropped}}
                _write_all(self._line(logging.makeLogRecord(notice)))
                self._reported += dropped
        except OSError:  # the reader has gone, or the disk is full
            self.count_dropped(len(lines))
        self._finished += len(lines)


def _write_all(content: bytes) -> None:
    while content:
        try:
            content = content[os.write(_STDERR, content) :]
        except BlockingIOError:  # whoever shares stderr may have made it non-blocking
            time.sleep(_PAUSE_SECONDS)


_logger = logging.getLogger("clickscore")


class JsonFormatter(logging.Formatter):
    """Formats a record as one JSON object, with its `fields` beside the event."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


LOG_CONFIG: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": JsonFormatter}},
    "handlers": {"stderr": {"()": BackgroundHandler, "formatter": "json"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"clickscore": {"level": "INFO"}},
}


def on_dropped(count: Callable[[int], None]) -> None:
    """Have `count` called with the number of lines whenever some are lost."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, BackgroundHandler):
            handler.count_dropped = count


def flush() -> None:
    """Wait for the lines so far to be written. A process that exits by itself does this anyway."""
    for handler in logging.getLogger().handlers:
        handler.flush()


def info(event: str, **fields: object) -> None:
    _logger.info(event, extra={"fields": fields})


def warning(event: str, **fields: object) -> None:
    _logger.warning(event, extra={"fields": fields})


def exception(event: str, **fields: object) -> None:
    _logger.exception(event, extra={"fields": fields})
