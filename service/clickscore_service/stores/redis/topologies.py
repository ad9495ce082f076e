"""How to read from each kind of Redis, and which of its nodes take writes."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

from hiredis import pack_command
from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS
from redis.exceptions import AskError, RedisClusterException, RedisError
from redis.exceptions import ConnectionError as RedisConnectionError

from clickscore_service.stores.redis.address import Node, RedisAddress
from clickscore_service.stores.redis.pipeline import Answer, PipelinedConnection, is_refusal

Values = list[bytes | None]
Primaries = frozenset[Node | None]  # None is the node that the URL names
Probe = tuple[str, str | bytes]  # a command that takes one key, and the key
NO_EXPIRY, NO_KEY = -1, -2  # what PTTL answers
REDIS_ERRORS = (RedisError, RedisClusterException, OSError)

_CLUSTER_KEYS_PER_TURN = 200


class SlotRange(NamedTuple):
    first: int
    last: int
    node: Node | None


class Topology:
    most_in_flight = 1  # calls of `read` that are not yet answered

    def __init__(self, address: RedisAddress, timeout: float) -> None:
        self.address, self._timeout = address, timeout

    async def primaries(self) -> Primaries:
        raise NotImplementedError

    async def slots(self) -> list[SlotRange]:
        """In order, and as they are now."""
        return [SlotRange(0, REDIS_CLUSTER_HASH_SLOTS - 1, *await self.primaries())]

    def read(self, keys: list[str], probes: list[Probe], answer: Answer) -> None:
        """`answer` is called once, later: with the keys' values, if any, and each probe's reply; or an exception."""
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError


class Single(Topology):
    most_in_flight = 16
    _pipeline: PipelinedConnection | None = None

    async def primaries(self) -> Primaries:
        return frozenset([None])

    async def _connection(self) -> AbstractConnection:
        return self.address.connection(*await self.primaries())

    def read(self, keys: list[str], probes: list[Probe], answer: Answer) -> None:
        def answer_or_retry(reply: Any) -> None:
            if isinstance(reply, RedisConnectionError):  # Redis may have closed it while it was idle
                self._open().send(packed, len(commands), answer)
            else:
                answer(reply)

        commands: list[Any] = [("MGET", *keys), *probes] if keys else probes
        packed, pipeline = b"".join(map(pack_command, commands)), self._open()
        pipeline.send(packed, len(commands), answer_or_retry if pipeline.is_connected else answer)

    def _open(self) -> PipelinedConnection:
        if self._pipeline is None or self._pipeline.has_ended:
            self._pipeline = PipelinedConnection(self._connection, self._timeout)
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

    def read(self, keys: list[str], probes: list[Probe], answer: Answer) -> None:
        if self._primary and monotonic() - self._asked_at > 1:  # an old primary that is cut off still answers
            self._asked_at, self._asking = monotonic(), asyncio.create_task(self.primaries())
            self._asking.add_done_callback(lambda task: task.cancelled() or task.exception())  # the read reports it
        super().read(keys, probes, answer)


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
        listing, asked = await self._ask("NODES")
        members = []
        for _, address, flags, *_ in map(str.split, listing.decode().splitlines()):
            if {"fail", "noaddr", "handshake"}.isdisjoint(flags.split(",")):
                endpoint, name, *_ = *address.split(","), ""  # IP:PORT@BUS[,HOSTNAME]
                ip, _, port = endpoint.partition("@")[0].rpartition(":")
                members.append((ip or asked[0], name, int(port), "master" in flags.split(",")))
        # The slots give the address that the cluster wants clients to use, and so the one on its certificates.
        names = {name for _, name, _, _ in members if name}
        by_name = bool(names) and any(each.node and each.node[0] in names for each in await self.slots())
        nodes = {(name if by_name and name else ip, port): is_primary for ip, name, port, is_primary in members}
        self._known += [node for node in nodes if node not in self._known]
        return frozenset(filter(nodes.get, nodes))

    async def slots(self) -> list[SlotRange]:
        ranges, asked = await self._ask("SLOTS")
        if not ranges:
            raise RedisConnectionError("no node of the cluster has a slot")
        return sorted(
            SlotRange(first, last, (host.decode() if host else asked[0], port))
            for first, last, (host, port, *_), *_ in ranges
        )

    async def _ask(self, subcommand: str) -> tuple[Any, Node]:
        """The reply to a CLUSTER command, and the node that gave it."""
        async with self._surveying:
            for node in list(self._known):
                self._survey = self._survey or self.address.connection(node)
                with suppress(*REDIS_ERRORS):
                    async with asyncio.timeout(0.5):
                        await self._survey.send_command("CLUSTER", subcommand)
                        return await self._survey.read_response(), node
                await self._survey.disconnect(nowait=True)
                self._survey, self._known = None, [*self._known[1:], node]
        raise RedisConnectionError("no node of the cluster answers")

    def read(self, keys: list[str], probes: list[Probe], answer: Answer) -> None:
        self._reading = asyncio.create_task(self._answer(keys, probes, answer))

    async def _answer(self, keys: list[str], probes: list[Probe], answer: Answer) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                # One key each: several fail while their slot is moving.
                replies = await self._replies([*(("MGET", key) for key in keys), *probes])
            if keys:
                replies[: len(keys)] = [[value for (value,) in replies[: len(keys)]]]
        except Exception as error:  # whatever went wrong, nobody may be left waiting
            await self.close()
            answer(error)
        else:
            answer(replies)

    async def _replies(self, commands: list[Probe]) -> list[Any]:
        if self._client is None:
            nodes = [ClusterNode(*node) for node in self._known]
            options: dict[str, Any] = {
                "retry": Retry(NoBackoff(), 2),
                "require_full_coverage": False,
                "socket_connect_timeout": 0.3,
            }
            self._client = RedisCluster(startup_nodes=nodes, **self.address.client_options | options)
        replies = []
        for start in range(0, len(commands), _CLUSTER_KEYS_PER_TURN):
            part, pipeline = commands[start : start + _CLUSTER_KEYS_PER_TURN], self._client.pipeline()
            for command in part:
                pipeline.execute_command(*command)
            for command, reply in zip(part, await pipeline.execute(raise_on_error=False), strict=True):
                if isinstance(reply, AttributeError):  # redis-py cannot follow ASK to a node that has no slot yet
                    reply = await self._follow(command, self._known[0])
                if isinstance(reply, Exception) and (command[0] == "MGET" or not is_refusal(reply)):
                    raise reply
                replies.append(reply)
        return replies

    async def _follow(self, command: Probe, node: Node, hops: int = 3) -> Any:
        connection = self.address.connection(node)
        try:
            await connection.send_command("ASKING")
            await connection.read_response()
            await connection.send_command(*command)
            return await connection.read_response()
        except AskError as redirect:  # MOVED is one too
            if not hops:
                raise
            return await self._follow(command, (redirect.host, redirect.port), hops - 1)
        finally:
            await connection.disconnect(nowait=True)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            with suppress(*REDIS_ERRORS):
                await client.aclose()


def topology_of(address: RedisAddress, timeout: float) -> Topology:
    return {"single": Single, "sentinel": Sentinels, "cluster": Cluster}[address.kind](address, timeout)
