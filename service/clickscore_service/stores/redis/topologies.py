"""How to read from each kind of Redis, and which of its nodes take writes."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Any

from hiredis import pack_command
from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel
from redis.backoff import NoBackoff
from redis.exceptions import AskError, RedisClusterException, RedisError
from redis.exceptions import ConnectionError as RedisConnectionError

from clickscore_service.stores.redis.address import Node, RedisAddress

Values = list[bytes | None]
Primaries = frozenset[Node | None]  # None is the node that the URL names
REDIS_ERRORS = (RedisError, RedisClusterException, OSError)

_CLUSTER_KEYS_PER_TURN = 200


class Single:
    """`mget` is called by one task at a time, and `drop` after any that failed or was cut short."""

    def __init__(self, address: RedisAddress) -> None:
        self.address = address
        self._connection: AbstractConnection | None = None

    async def primaries(self) -> Primaries:
        return frozenset([None])

    async def mget(self, keys: list[str]) -> Values:
        command = pack_command(("MGET", *keys))  # type: ignore[arg-type]
        if self._connection:
            try:
                return await _exchange(self._connection, command)
            except RedisConnectionError:  # Redis may have closed it while it was idle
                await self.drop()
        self._connection = self.address.connection(*await self.primaries())
        return await _exchange(self._connection, command)

    async def drop(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.disconnect(nowait=True)


async def _exchange(connection: AbstractConnection, command: bytes) -> Values:
    await connection.send_packed_command(command, check_health=False)
    values = await connection.read_response()
    if not isinstance(values, list):
        raise RedisError("unexpected reply to MGET")
    return values


class Sentinels(Single):
    """Reads go to the primary that the sentinels name. While none answers, to the last one known."""

    def __init__(self, address: RedisAddress) -> None:
        super().__init__(address)
        self._sentinels = Sentinel(address.nodes, sentinel_kwargs=address.sentinel_options)
        self._primary: Node | None = None
        self._has_moved, self._asked_at = False, 0.0
        self._asking: asyncio.Task[object] | None = None

    async def primaries(self) -> Primaries:
        self._asked_at = monotonic()
        try:
            primary = await self._sentinels.discover_master(self.address.service)
        except RedisError:
            if self._primary is None:
                raise RedisConnectionError(f"no sentinel names a primary for '{self.address.service}'") from None
        else:
            self._has_moved, self._primary = self._has_moved or self._primary not in (None, primary), primary
        return frozenset([self._primary])

    async def mget(self, keys: list[str]) -> Values:
        if self._primary and monotonic() - self._asked_at > 1:  # an old primary that is cut off still answers
            self._asking = asyncio.create_task(self.primaries())
        if self._has_moved:
            self._has_moved = False
            await self.drop()
        return await super().mget(keys)


class Cluster(Single):
    def __init__(self, address: RedisAddress) -> None:
        super().__init__(address)
        self._known = list(address.nodes)
        self._client: RedisCluster | None = None
        self._survey: AbstractConnection | None = None
        self._surveying = asyncio.Lock()

    async def primaries(self) -> Primaries:
        """Also those that have no slot yet: a resharding may give them keys at any moment."""
        async with self._surveying:
            for node in list(self._known):
                self._survey = self._survey or self.address.connection(node)
                with suppress(*REDIS_ERRORS):
                    async with asyncio.timeout(0.5):
                        await self._survey.send_command("CLUSTER", "NODES")
                        return self._read_nodes((await self._survey.read_response()).decode(), node)
                await self._survey.disconnect(nowait=True)
                self._survey, self._known = None, [*self._known[1:], node]
        raise RedisConnectionError("no node of the cluster answers")

    def _read_nodes(self, listing: str, asked: Node) -> Primaries:
        primaries = set()
        for _, address, flags, *_ in map(str.split, listing.splitlines()):
            host, _, port = address.partition("@")[0].rpartition(":")
            if {"fail", "noaddr", "handshake"}.isdisjoint(flags.split(",")):
                node = host or asked[0], int(port)
                self._known += [node] * (node not in self._known)
                if "master" in flags.split(","):
                    primaries.add(node)
        return frozenset(primaries)

    async def mget(self, keys: list[str]) -> Values:
        if self._client is None:
            nodes = [ClusterNode(*node) for node in self._known]
            options: dict[str, Any] = {
                "retry": Retry(NoBackoff(), 2),
                "require_full_coverage": False,
                "socket_connect_timeout": 0.3,
            }
            self._client = RedisCluster(startup_nodes=nodes, **self.address.client_options | options)
        values: Values = []
        for start in range(0, len(keys), _CLUSTER_KEYS_PER_TURN):
            part, pipeline = keys[start : start + _CLUSTER_KEYS_PER_TURN], self._client.pipeline()
            for key in part:
                pipeline.execute_command("MGET", key)  # one key each: several fail while their slot is moving
            for key, found in zip(part, await pipeline.execute(raise_on_error=False), strict=True):
                if isinstance(found, AttributeError):  # redis-py cannot follow ASK to a node that has no slot yet
                    found = await self._follow(key, self._known[0])
                if isinstance(found, Exception):
                    raise found
                values += found
        return values

    async def _follow(self, key: str, node: Node, hops: int = 3) -> Values:
        connection = self.address.connection(node)
        try:
            await connection.send_command("ASKING")
            await connection.read_response()
            return await _exchange(connection, pack_command(("MGET", key)))  # type: ignore[arg-type]
        except AskError as redirect:  # MOVED is one too
            if not hops:
                raise
            return await self._follow(key, (redirect.host, redirect.port), hops - 1)
        finally:
            await connection.disconnect(nowait=True)

    async def drop(self) -> None:
        client, self._client = self._client, None
        if client:
            with suppress(*REDIS_ERRORS):
                await client.aclose()


def topology_of(address: RedisAddress) -> Single:
    return {"single": Single, "sentinel": Sentinels, "cluster": Cluster}[address.kind](address)
