"""Where Redis is and how its keys are named. No message from here holds a password."""

import re
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection, parse_url

from clickscore.errors import InputError

Node = tuple[str, int]

_GROUP_URL = re.compile(r"(rediss?)\+(cluster|sentinel)://([^/]*@)?([^/?]+)(?:/([^/?]*))?(.*)")


class RedisAddress:
    """redis[s]://HOST/DB, redis[s]+cluster://HOST,HOST or redis[s]+sentinel://HOST,HOST/SERVICE/DB."""

    def __init__(self, url: str, prefix: str) -> None:
        self.url, self._prefix = url, prefix
        self.kind, self.service, self.nodes = "single", "", list[Node]()
        try:
            if group := _GROUP_URL.fullmatch(url):
                scheme, self.kind, login, hosts, self.service, rest = group.groups("")
                port = 26379 if self.kind == "sentinel" else 6379
                self.nodes = [
                    (str(each.hostname), each.port or port)
                    for host in hosts.split(",")
                    for each in [urlsplit(f"//{host}")]
                ]
                url = f"{scheme}://{login}group{rest}"
            self._options: dict[str, Any] = dict(parse_url(url))
            self._sentinel_password = self._options.pop("sentinel_password", None)
            self.connection()
            if (self.kind == "sentinel") != bool(self.service):
                raise ValueError
        except (ValueError, TypeError):
            raise InputError(
                "--redis takes a URL such as redis://localhost:6379/0, rediss://:PASSWORD@HOST, "
                "redis+cluster://HOST,HOST "
                "or redis+sentinel://HOST,HOST/SERVICE; percent-encode any special character in the password"
            ) from None

    def connection(self, node: Node | None = None) -> AbstractConnection:
        """With no retries and no timeouts of its own: callers put one deadline around each exchange."""
        own: dict[str, Any] = {
            "protocol": 2,
            "socket_timeout": None,
            "decode_responses": False,
            "socket_keepalive": True,
        }
        own |= {"host": node[0], "port": node[1]} if node else {}
        connection: AbstractConnection = ConnectionPool(**self._options | own).make_connection()
        return connection

    @property
    def client_options(self) -> dict[str, Any]:
        """For redis-py's cluster and Sentinel clients."""
        options = {
            name: value for name, value in self._options.items() if name not in ("host", "port", "connection_class")
        }
        return options | {"protocol": 2} | ({"ssl": True} if self.url.startswith("rediss") else {})

    @property
    def sentinel_options(self) -> dict[str, Any]:
        secure = {name: value for name, value in self.client_options.items() if name.startswith("ssl")}
        return secure | {
            "password": self._sentinel_password,
            "socket_timeout": 0.3,
            "socket_connect_timeout": 0.3,
            "retry": None,
        }

    def marker(self, entity: str) -> str:
        return f"{self._prefix}:{entity}"

    def key_prefix(self, entity: str) -> str:
        return f"{self._prefix}:{entity}:"

    def describe(self, error: BaseException) -> str:
        text = str(error) or "no answer in time"
        for password in filter(None, [self._options.get("password"), self._sentinel_password]):
            text = text.replace(password, "***")
        return text[:300]
