"""Where Redis is and how its keys are named. No message from here holds a password."""

import re
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection, parse_url

from clickscore.errors import InputError

Node = tuple[str, int]  # host and port

_REDIS_PORT = 6379  # Redis's default
_SENTINEL_PORT = 26379  # Sentinel's default
_SENTINEL_TIMEOUT_SECONDS = 0.3  # shorter moves on from a dead sentinel sooner, and may give up on a slow one
_MAX_ERROR_LENGTH = 300  # more shows more of an error, and lengthens replies and logs

# The URL of several nodes: scheme, kind, login, hosts, Sentinel's service name, and the rest.
_GROUP_URL = re.compile(r"(rediss?)\+(cluster|sentinel)://([^/]*@)?([^/?]+)(?:/([^/?]*))?(.*)")


class RedisAddress:
    """A parsed `--redis` URL, with the prefix of the keys. A bad URL raises InputError.

    The URL is redis[s]://HOST/DB, redis[s]+cluster://HOST,HOST or redis[s]+sentinel://HOST,HOST/SERVICE/DB. Its `kind`
    is `single`, `cluster` or `sentinel`, and `nodes` are the hosts of the last two.
    """

    def __init__(self, url: str, prefix: str) -> None:
        self.url, self._prefix = url, prefix
        self.kind, self.service, self.nodes = "single", "", list[Node]()
        try:
            if group := _GROUP_URL.fullmatch(url):
                scheme, self.kind, login, hosts, self.service, rest = group.groups("")
                port = _SENTINEL_PORT if self.kind == "sentinel" else _REDIS_PORT
                parsed_hosts = [urlsplit(f"//{host}") for host in hosts.split(",")]
                self.nodes = [(str(parts.hostname), parts.port or port) for parts in parsed_hosts]
                url = f"{scheme}://{login}group{rest}"  # redis-py parses the rest, and takes only one host
            self._options: dict[str, Any] = dict(parse_url(url))
            self._sentinel_password = self._options.pop("sentinel_password", None)
            self.connection()  # refuses an unknown option now
            if (self.kind == "sentinel") != bool(self.service):
                raise ValueError
        except (ValueError, TypeError):
            raise InputError(
                "--redis takes a URL such as redis://localhost:6379/0, rediss://:PASSWORD@HOST, "
                "redis+cluster://HOST,HOST "
                "or redis+sentinel://HOST,HOST/SERVICE; percent-encode any special character in the password"
            ) from None

    def connection(self, node: Node | None = None) -> AbstractConnection:
        """Make a connection, not yet open, to `node` or else to the URL's one host.

        It has no retries and no timeouts of its own: callers put one deadline around each exchange.
        """
        overrides: dict[str, Any] = {
            "protocol": 2,
            "socket_timeout": None,
            "decode_responses": False,
            "socket_keepalive": True,
        }
        overrides |= {"host": node[0], "port": node[1]} if node else {}
        connection: AbstractConnection = ConnectionPool(**self._options | overrides).make_connection()
        return connection

    @property
    def client_options(self) -> dict[str, Any]:
        """The URL's options without its host, for redis-py's cluster and Sentinel clients."""
        options = {
            name: value for name, value in self._options.items() if name not in ("host", "port", "connection_class")
        }
        return options | {"protocol": 2} | ({"ssl": True} if self.url.startswith("rediss") else {})

    @property
    def sentinel_options(self) -> dict[str, Any]:
        """The options for connections to the sentinels themselves, which have their own password."""
        tls_options = {name: value for name, value in self.client_options.items() if name.startswith("ssl")}
        return tls_options | {
            "password": self._sentinel_password,
            "socket_timeout": _SENTINEL_TIMEOUT_SECONDS,
            "socket_connect_timeout": _SENTINEL_TIMEOUT_SECONDS,
            "retry": None,
        }

    def marker(self, entity: str) -> str:
        """The key that says that an entity was loaded."""
        return f"{self._prefix}:{entity}"

    def key_prefix(self, entity: str) -> str:
        """What the keys of an entity's records start with."""
        return f"{self._prefix}:{entity}:"

    def describe(self, error: BaseException) -> str:
        """An error's message, safe to log or return: shortened, and with the passwords masked."""
        message = str(error) or "no answer in time"
        for password in filter(None, [self._options.get("password"), self._sentinel_password]):
            message = message.replace(password, "***")
        return message[:_MAX_ERROR_LENGTH]
