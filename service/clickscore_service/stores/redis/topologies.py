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
from clickscore_service.stores.redis.pipeline import Answer, Pipeline

Values = list[bytes | None]
Primaries = frozenset[Node | None]  # None is the node that the URL names
REDIS_ERRORS = (RedisError, RedisClusterException, OSError)

_CLUSTER_KEYS_PER_TURN = 200


class Topology:
    most_in_flight = 1  # calls of `mget` that are not yet answered

    def __init__(self, address: RedisAddress, timeout: float) -> None:
        self.address, self._timeout = address, timeout

    async def primaries(self) -> Primaries:
        raise NotImplementedError

    def mget(self, keys: list[str], answer: Answer) -> None:
        """`answer` is called once, later: with the values, or with an exception."""
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError


class Single(Topology):
    most_in_flight = 16
    _pipeline: Pipeline | None = None

    async def primaries(self) -> Primaries:
        return frozenset([None])

    async def _connection(self) -> AbstractConnection:
        return self.address.connection(*await self.primaries())

    def mget(self, keys: list[str], answer: Answer) -> None:
        def answer_or_retry(reply: Any) -> None:
            if isinstance(reply, RedisConnectionError):  # Redis may have closed it while it was idle
                self._open().send(command, answer)
            else:
                answer(reply)

        command, pipeline = pack_command(("MGET", *keys)), self._open()  # type: ignore[arg-type]
        pipeline.send(command, answer_or_retry if pipeline.is_connected else answer)

    def _open(self) -> Pipeline:
        if self._pipeline is None or self._pipeline.has_ended:
            self._pipeline = Pipeline(self._connection, self._timeout)
        return self._pipeline

    async def close(self) -> None:
        if self._pipeline:
            self._pipeline.end(RedisError("shutting down"))


class Sentinels(Single):
    """Reads go to the primary that the sentinels name. While none answers, to the last one known."""

    def __init__(self, address: RedisAddress, timeout: float) -> None:
        super().__init__(address, timeout)
        self._sentinels = Sentinel(address.nodes, sentinel_kwargs=address.sentinel_options)
        self._primary: Node | None = None
        self._asked_at = 0.0
        self._asking: asyncio.Task[object] | None = None

    async def primaries(self) -> Primaries:
        self._asked_at = monotonic()
        try:
            primary = await self._sentinels.discover_master(self.address.service)
        except RedisError:
            if self._primary is None:
                raise RedisConnectionError(f"no sentinel names a primary for '{self.address.service}'") from None
        else:
            before, self._primary = self._primary, primary
            if before not in (None, primary) and self._pipeline and self._pipeline.is_connected:
                self._pipeline.end(RedisConnectionError("the primary has moved"))
        return frozenset([self._primary])

    def mget(self, keys: list[str], answer: Answer) -> None:
        if self._primary and monotonic() - self._asked_at > 1:  # an old primary that is cut off still answers
            self._asked_at, self._asking = monotonic(), asyncio.create_task(self.primaries())
        super().mget(keys, answer)


class Cluster(Topology):
    def __init__(self, address: RedisAddress, timeout: float) -> None:
        super().__init__(address, timeout)
        self._known = list(address.nodes)
        self._client: RedisCluster | None = None
        self._survey: AbstractConnection | None = None
        self._surveying = asyncio.Lock()
        self._reading: asyncio.Task[None] | None = None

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

    def mget(self, keys: list[str], answer: Answer) -> None:
        self._reading = asyncio.create_task(self._answer(keys, answer))

    async def _answer(self, keys: list[str], answer: Answer) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                values = await self._values(keys)
        except Exception as error:  # whatever went wrong, nobody may be left waiting
            await self.close()
            answer(error)
        else:
            answer(values)

    async def _values(self, keys: list[str]) -> Values:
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
            await connection.send_command("MGET", key)
            values = await connection.read_response()
            if not isinstance(values, list):
                raise RedisError("unexpected reply to MGET")
            return values
        except AskError as redirect:  # MOVED is one too
            if not hops:
                raise
            return await self._follow(key, (redirect.host, redirect.port), hops - 1)
        finally:
            await connection.disconnect(nowait=True)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            with suppress(*REDIS_ERRORS):
                await client.aclose()


def topology_of(address: RedisAddress, timeout: float) -> Topology:
    return {"single": Single, "sentinel": Sentinels, "cluster": Cluster}[address.kind](address, timeout)
