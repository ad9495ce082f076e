"""Where Redis is and how its keys are named. No message from here holds the password."""

from typing import Any

from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection, parse_url

from clickscore.errors import InputError


class RedisAddress:
    def __init__(self, url: str, prefix: str) -> None:
        self.url, self._prefix = url, prefix
        try:
            self._options: dict[str, Any] = dict(parse_url(url))
            self.connection()
        except (ValueError, TypeError):
            raise InputError(
                "--redis takes a URL such as redis://localhost:6379/0 or rediss://:PASSWORD@HOST:6380; "
                "percent-encode any special character in the password"
            ) from None

    def connection(self) -> AbstractConnection:
        """With no retries and no timeouts of its own: callers put one deadline around each exchange."""
        own: dict[str, Any] = {
            "protocol": 2,
            "socket_timeout": None,
            "decode_responses": False,
            "socket_keepalive": True,
        }
        connection: AbstractConnection = ConnectionPool(**self._options | own).make_connection()
        return connection

    def marker(self, entity: str) -> str:
        return f"{self._prefix}:{entity}"

    def key_prefix(self, entity: str) -> str:
        return f"{self._prefix}:{entity}:"

    def describe(self, error: BaseException) -> str:
        text = str(error) or "no answer in time"
        return text.replace(password, "***") if (password := self._options.get("password")) else text
