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
from clickscore_service.stores.redis.pipeline import PipelinedConnection, ReplyCallback, is_refusal

Values = list[bytes | None]  # what MGET answers
Primaries = frozenset[Node | None]  # None is the node that the URL names
Probe = tuple[str, str | bytes]  # a command about one key, such as PTTL or TYPE, and the key
NO_EXPIRY, NO_KEY = -1, -2  # what PTTL answers
REDIS_ERRORS = (RedisError, RedisClusterException, OSError)

_COMMANDS_PER_CLUSTER_PIPELINE = 200  # more needs fewer round trips, and holds the event loop for longer at a time
_REDISCOVER_SECONDS = 1  # between questions to the sentinels; shorter leaves an old primary sooner, and asks more often
# Shorter moves on from a cluster's dead node sooner, and may give up on a slow one.
_CLUSTER_COMMAND_TIMEOUT_SECONDS = 0.5
_CLUSTER_CONNECT_TIMEOUT_SECONDS = 0.3
_CLUSTER_RETRIES = 2  # more rides out more of a resharding or a failover, and reports a failure later
_MAX_REDIRECTS = 3  # more follows a slot that moves again, and gives up later on nodes that disagree


class SlotRange(NamedTuple):
    """Hash slots from `first` to `last` inclusive, and the primary that holds them."""

    first: int
    last: int
    node: Node | None


class Topology:
    """The base class for a kind of Redis deployment. `timeout` is the seconds that a read may take."""

    max_in_flight = 1  # unanswered calls of `read`; more keeps reads from waiting, and fewer coalesces more of them

    def __init__(self, address: RedisAddress, timeout: float) -> None:
        self.address, self._timeout = address, timeout

    async def primaries(self) -> Primaries:
        """Return the nodes that take writes now."""
        raise NotImplementedError

    async def slots(self) -> list[SlotRange]:
        """Return the slot ranges as they are now, in order. Outside a cluster, the one primary has them all."""
        return [SlotRange(0, REDIS_CLUSTER_HASH_SLOTS - 1, *await self.primaries())]

    def read(self, keys: list[str], probes: list[Probe], callback: ReplyCallback) -> None:
        """Start a read. `callback` is called once, after this returns, with a list of replies or an exception.

        The list starts with the keys' `Values`, if there are keys. Each probe's reply, or its refusal, follows.
        """
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError


class SingleTopology(Topology):
    """One server. A read is one MGET and any PTTL or TYPE, on a pipelined connection that is replaced if it fails."""

    max_in_flight = 16  # the connection is pipelined, so a read need not wait for the one before
    _pipeline: PipelinedConnection | None = None

    async def primaries(self) -> Primaries:
        return frozenset([None])

    async def _make_connection(self) -> AbstractConnection:
        return self.address.connection(*await self.primaries())

    def read(self, keys: list[str], probes: list[Probe], callback: ReplyCallback) -> None:
        def callback_or_retry(reply: Any) -> None:
            if isinstance(reply, RedisConnectionError):  # Redis may have closed it while it was idle
                self._open_pipeline().send(packed, len(commands), callback)
            else:
                callback(reply)

        commands: list[Any] = [("MGET", *keys), *probes] if keys else probes
        packed, pipeline = b"".join(map(pack_command, commands)), self._open_pipeline()
        pipeline.send(packed, len(commands), callback_or_retry if pipeline.is_connected else callback)

    def _open_pipeline(self) -> PipelinedConnection:
        if self._pipeline is None or self._pipeline.is_closed:
            self._pipeline = PipelinedConnection(self._make_connection, self._timeout)
        return self._pipeline

    async def close(self) -> None:
        if self._pipeline:
            self._pipeline.close(RedisError("shutting down"))


class SentinelTopology(SingleTopology):
    """A Sentinel group. Reads go to the primary that the sentinels name, or if none answers, to the last known."""

    def __init__(self, address: RedisAddress, timeout: float) -> None:
        super().__init__(address, timeout)
        self._sentinels = Sentinel(address.nodes, sentinel_kwargs=address.sentinel_options)
        self._primary: Node | None = None
        self._discovered_at = 0.0
        self._discovery_task: asyncio.Task[object] | None = None

    async def primaries(self) -> Primaries:
        """Ask the sentinels for the primary. If it has moved, close the connection to the old one."""
        self._discovered_at = monotonic()
        try:
            primary = await self._sentinels.discover_master(self.address.service)
        except RedisError:
            if self._primary is None:
                raise RedisConnectionError(f"no sentinel names a primary for '{self.address.service}'") from None
        else:
            previous, self._primary = self._primary, primary
            if previous not in (None, primary) and self._pipeline and self._pipeline.is_connected:
                self._pipeline.close(RedisConnectionError("the primary has moved"))
        return frozenset([self._primary])

    def read(self, keys: list[str], probes: list[Probe], callback: ReplyCallback) -> None:
        if (
            self._primary and monotonic() - self._discovered_at > _REDISCOVER_SECONDS
        ):  # an old primary that is cut off still answers
            self._discovered_at, self._discovery_task = monotonic(), asyncio.create_task(self.primaries())
            self._discovery_task.add_done_callback(
                lambda task: task.cancelled() or task.exception()
            )  # the read reports it
        super().read(keys, probes, callback)


class ClusterTopology(Topology):
    """A Redis Cluster. Reads go through redis-py's cluster client, one at a time and with a command for each key.

    A failed read discards the client, so that the next one learns the slots afresh.
    """

    def __init__(self, address: RedisAddress, timeout: float) -> None:
        super().__init__(address, timeout)
        self._known_nodes = list(address.nodes)
        self._client: RedisCluster | None = None
        self._admin_connection: AbstractConnection | None = None  # for CLUSTER commands, to the first known node
        self._admin_lock = asyncio.Lock()
        self._read_task: asyncio.Task[None] | None = None  # the event loop holds a task only weakly

    async def primaries(self) -> Primaries:
        """Return the live primaries, even those with no slot yet: a resharding may give them keys at any moment."""
        listing, replying_node = await self._cluster_command("NODES")
        members = []
        for _, address, flags, *_ in map(str.split, listing.decode().splitlines()):
            if {"fail", "noaddr", "handshake"}.isdisjoint(flags.split(",")):
                endpoint, hostname, *_ = *address.split(","), ""  # IP:PORT@BUS[,HOSTNAME]
                ip, _, port = endpoint.partition("@")[0].rpartition(":")
                members.append((ip or replying_node[0], hostname, int(port), "master" in flags.split(",")))
        # The slots give the address that the cluster wants clients to use, and so the one on its certificates.
        hostnames = {hostname for _, hostname, _, _ in members if hostname}
        use_hostnames = bool(hostnames) and any(
            slot_range.node and slot_range.node[0] in hostnames for slot_range in await self.slots()
        )
        nodes = {
            (hostname if use_hostnames and hostname else ip, port): is_primary
            for ip, hostname, port, is_primary in members
        }
        self._known_nodes += [node for node in nodes if node not in self._known_nodes]
        return frozenset(filter(nodes.get, nodes))

    async def slots(self) -> list[SlotRange]:
        ranges, replying_node = await self._cluster_command("SLOTS")
        if not ranges:
            raise RedisConnectionError("no node of the cluster has a slot")
        return sorted(
            SlotRange(first, last, (host.decode() if host else replying_node[0], port))
            for first, last, (host, port, *_), *_ in ranges
        )

    async def _cluster_command(self, subcommand: str) -> tuple[Any, Node]:
        """Return the reply to a CLUSTER command, and the node that gave it. A node that fails goes to the back."""
        async with self._admin_lock:
            for node in list(self._known_nodes):
                self._admin_connection = self._admin_connection or self.address.connection(node)
                with suppress(*REDIS_ERRORS):
                    async with asyncio.timeout(_CLUSTER_COMMAND_TIMEOUT_SECONDS):
                        await self._admin_connection.send_command("CLUSTER", subcommand)
                        return await self._admin_connection.read_response(), node
                await self._admin_connection.disconnect(nowait=True)
                self._admin_connection, self._known_nodes = None, [*self._known_nodes[1:], node]
        raise RedisConnectionError("no node of the cluster answers")

    def read(self, keys: list[str], probes: list[Probe], callback: ReplyCallback) -> None:
        self._read_task = asyncio.create_task(self._read_and_call_back(keys, probes, callback))

    async def _read_and_call_back(self, keys: list[str], probes: list[Probe], callback: ReplyCallback) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                # One key each: an MGET of several fails while their slot is moving.
                replies = await self._execute([*(("MGET", key) for key in keys), *probes])
            if keys:
                replies[: len(keys)] = [[value for (value,) in replies[: len(keys)]]]
        except Exception as error:  # whatever went wrong, nobody may be left waiting
            await self.close()
            callback(error)
        else:
            callback(replies)

    async def _execute(self, commands: list[Probe]) -> list[Any]:
        """Return each command's reply. The refusal of a probe counts as a reply, and any other error is raised."""
        if self._client is None:
            nodes = [ClusterNode(*node) for node in self._known_nodes]
            options: dict[str, Any] = {
                "retry": Retry(NoBackoff(), _CLUSTER_RETRIES),
                "require_full_coverage": False,
                "socket_connect_timeout": _CLUSTER_CONNECT_TIMEOUT_SECONDS,
            }
            self._client = RedisCluster(startup_nodes=nodes, **self.address.client_options | options)
        replies = []
        for start in range(0, len(commands), _COMMANDS_PER_CLUSTER_PIPELINE):
            part, pipeline = commands[start : start + _COMMANDS_PER_CLUSTER_PIPELINE], self._client.pipeline()
            for command in part:
                pipeline.execute_command(*command)
            for command, reply in zip(part, await pipeline.execute(raise_on_error=False), strict=True):
                if isinstance(reply, AttributeError):  # redis-py cannot follow ASK to a node that has no slot yet
                    reply = await self._follow_redirects(command, self._known_nodes[0])
                if isinstance(reply, Exception) and (command[0] == "MGET" or not is_refusal(reply)):
                    raise reply
                replies.append(reply)
        return replies

    async def _follow_redirects(self, command: Probe, node: Node, max_hops: int = _MAX_REDIRECTS) -> Any:
        """Send a command to `node` on a new connection, and follow its ASK and MOVED redirects."""
        connection = self.address.connection(node)
        try:
            await connection.send_command("ASKING")
            await connection.read_response()
            await connection.send_command(*command)
            return await connection.read_response()
        except AskError as redirect:  # MOVED is one too
            if not max_hops:
                raise
            return await self._follow_redirects(command, (redirect.host, redirect.port), max_hops - 1)
        finally:
            await connection.disconnect(nowait=True)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            with suppress(*REDIS_ERRORS):
                await client.aclose()


def make_topology(address: RedisAddress, timeout: float) -> Topology:
    """Return the topology for the address's kind of Redis. It connects to nothing yet."""
    return {"single": SingleTopology, "sentinel": SentinelTopology, "cluster": ClusterTopology}[address.kind](
        address, timeout
    )
