"""Logs: one JSON object a line, on stderr. They hold no feature value and no password."""

import json
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from clickscore_service.observability.log_writer import BackgroundHandler

_logger = logging.getLogger("clickscore")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "event": record.getMessage(),
            **getattr(record, "facts", {}),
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


def info(event: str, **facts: object) -> None:
    _logger.info(event, extra={"facts": facts})


def warning(event: str, **facts: object) -> None:
    _logger.warning(event, extra={"facts": facts})


def exception(event: str, **facts: object) -> None:
    _logger.exception(event, extra={"facts": facts})
