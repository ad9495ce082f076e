"""Redis Sentinel and Redis Cluster, on real nodes."""

import json
from contextlib import suppress

import redis

from load_tests.processes import Redis, eventually, free_port
from tests.conftest import load_shop
from tests.shop import request
from tests.test_predict import close


def follows_changes(server, writer, ad):
    """A cached ad's score follows two changes: with an hour's lifetime, only tracking can bring that about."""
    eventually(
        lambda: server.metric("cache_tracking", entity="ad") == 1 and server.post(request()).status_code == 200, 40
    )
    key = f"features:ad:{ad}"
    original = json.loads(writer.get(key))
    for topic in ("opera", original["topic"]):
        wanted = server.predict(request([{"ad_id": ad, "ad.topic": topic}]))["scores"]
        assert server.predict(request([ad]))["scores"] != wanted
        writer.set(key, json.dumps(original | {"topic": topic}))
        eventually(lambda wanted=wanted: server.post(request([ad])).json().get("scores") == wanted)


class Sentinel(Redis):
    def __init__(self, folder, primary):
        super().__init__(folder)
        settings = [
            f"monitor main 127.0.0.1 {primary.port} 1",
            "auth-pass main s3cret",
            "down-after-milliseconds main 500",
        ]
        (folder / "sentinel.conf").write_text("".join(f"sentinel {each}\n" for each in settings))
        self._command = [
            "redis-server",
            str(folder / "sentinel.conf"),
            "--sentinel",
            "--port",
            str(self.port),
            "--bind",
            "127.0.0.1",
        ]


def test_sentinel_failover(running, serve, tmp_path, trained, expected):
    options = ["--masterauth", "s3cret", "--repl-diskless-sync-delay", 0]
    primary = running(Redis(tmp_path / "a", *options, password="s3cret"))
    replica = running(Redis(tmp_path / "b", *options, "--replicaof", "127.0.0.1", primary.port, password="s3cret"))
    eventually(lambda: replica.client.info("replication")["master_link_status"] == "up")
    sentinel = running(Sentinel(tmp_path / "s", primary))
    url = f"redis+sentinel://:s3cret@127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/main"
    load_shop(url, trained)
    server = serve("--redis", url, "--cache-seconds", 3600)
    follows_changes(server, primary.client, 3)

    primary.client.wait(1, 5000)
    eventually(lambda: [each["master-link-status"] for each in sentinel.client.sentinel_slaves("main")] == ["ok"])
    primary.process.kill()
    eventually(lambda: replica.client.info("replication")["role"] == "master", 40)

    follows_changes(server, replica.client, 3)
    close(server.predict(request())["scores"], expected[1][7, :6])
    assert "s3cret" not in server.log


def test_cluster_resharding_and_failover(running, serve, tmp_path, trained, expected):
    options = ["--cluster-enabled", "yes", "--cluster-node-timeout", 1000, "--repl-diskless-sync-delay", 0]
    buses = [free_port() for _ in range(5)]
    nodes = [running(Redis(tmp_path / str(bus), *options, "--cluster-port", bus)) for bus in buses]
    first, *_, replica, newcomer = nodes

    def cluster(node, *command):
        return node.client.execute_command("CLUSTER", *command)

    def gather(members):
        for node in members[1:]:
            cluster(node, "MEET", "127.0.0.1", first.port, buses[0])
        wanted = [b"cluster_state:ok", b"cluster_known_nodes:%d" % len(members)]
        eventually(lambda: all(words in cluster(node, "INFO") for node in members for words in wanted), 40)
        eventually(lambda: not any(b"handshake" in cluster(node, "NODES") for node in members))

    for node, slots in zip(nodes, [(0, 5000), (5001, 10_000), (10_001, 16_383)], strict=False):
        cluster(node, "ADDSLOTSRANGE", *slots)
    gather(nodes[:4])
    cluster(replica, "REPLICATE", cluster(first, "MYID"))
    url = f"redis+cluster://127.0.0.1:{first.port}"
    load_shop(url, trained)
    server, writer = serve("--redis", url, "--cache-seconds", 3600), redis.RedisCluster("127.0.0.1", nodes[1].port)
    close(server.predict(request(range(40)))["scores"], expected[1][7])
    on_first = [ad for ad in range(40) if writer.keyslot(f"features:ad:{ad}") <= 5000]
    follows_changes(server, writer, on_first[0])

    gather(nodes)
    for key in (f"features:ad:{on_first[0]}", "features:user:7"):
        slot = writer.keyslot(key)
        owner = nodes[(slot > 5000) + (slot > 10_000)]
        cluster(newcomer, "SETSLOT", slot, "IMPORTING", cluster(owner, "MYID"))
        cluster(owner, "SETSLOT", slot, "MIGRATING", cluster(newcomer, "MYID"))
        owner.client.migrate("127.0.0.1", newcomer.port, cluster(owner, "GETKEYSINSLOT", slot, 100), 0, 5000)
        close(server.predict(request(range(40)))["scores"], expected[1][7])  # while the slot is moving
        for node in (newcomer, *nodes[:3]):
            cluster(node, "SETSLOT", slot, "NODE", cluster(newcomer, "MYID"))
    eventually(lambda: newcomer.client.client_list("pubsub"))
    follows_changes(server, writer, on_first[0])

    eventually(lambda: replica.client.info("replication")["master_link_status"] == "up" and first.client.wait(1, 1000))
    first.process.kill()
    eventually(
        lambda: replica.client.info("replication")["role"] == "master" and replica.client.client_list("pubsub"), 40
    )
    eventually(lambda: all(b"cluster_state:ok" in cluster(node, "INFO") for node in nodes[1:]), 40)
    with suppress(redis.RedisError):
        writer.close()
    follows_changes(server, replica.client, on_first[1])
    close(server.predict(request(range(40)))["scores"], expected[1][7])
