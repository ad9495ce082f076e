"""Redis Sentinel and Redis Cluster, on real nodes."""

import json
from contextlib import suppress

import pytest
import redis

from clickscore.errors import StoreDown
from clickscore_service.stores.redis.sampling import KeySample, find_emptied_shards
from tests.support import history_oracle
from tests.support.helpers import ok
from tests.support.processes import Redis, eventually, free_port
from tests.support.redis_setup import add_documented_users, as_user, certify, load_shop, mgets, refusals, with_store
from tests.support.serving import close, refused
from tests.support.shop import request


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
    for node in (primary, replica):
        add_documented_users(node)
    load_shop(as_user(url, "load"), trained)
    server = serve("--redis", as_user(url, "serve"), "--cache-seconds", 3600)
    follows_changes(server, primary.client, 3)

    primary.client.wait(1, 5000)
    eventually(lambda: [each["master-link-status"] for each in sentinel.client.sentinel_slaves("main")] == ["ok"])
    primary.process.kill()
    eventually(lambda: replica.client.info("replication")["role"] == "master", 40)

    follows_changes(server, replica.client, 3)
    close(server.predict(request())["scores"], expected[1][7, :6])
    assert "s3cret" not in server.log
    assert refusals(replica) == set()


SLOTS = [(0, 5000), (5001, 10_000), (10_001, 16_383)]


def cluster(node, *command):
    return node.client.execute_command("CLUSTER", *command)


def form_cluster(members, port, bus):
    """`port` and `bus` are the first member's."""
    for node in members[1:]:
        cluster(node, "MEET", "127.0.0.1", port, bus)
    wanted = [b"cluster_state:ok", b"cluster_known_nodes:%d" % len(members)]
    eventually(lambda: all(words in cluster(node, "INFO") for node in members for words in wanted), 40)
    eventually(lambda: not any(b"handshake" in cluster(node, "NODES") for node in members))


def check_history_is_written_and_deleted_on_every_shard(url, writer, folder):
    (folder / "ads.yaml").write_text(json.dumps(history_oracle.experiment()))
    for users in (40, 5):
        history_oracle.frame(history_oracle.random_rows(0, 60, users=users)).write_parquet(folder / "log.parquet")
        summary = ok("features", "refresh", folder / "ads.yaml", "--redis", url, "--full").out
        assert summary.endswith(f" of {len(list(writer.scan_iter('features:history-*:*')))}\n")


def test_cluster_resharding_and_failover(running, serve, tmp_path, trained, expected):
    options = ["--cluster-enabled", "yes", "--cluster-node-timeout", 1000, "--repl-diskless-sync-delay", 0]
    buses = [free_port() for _ in range(5)]
    nodes = [running(Redis(tmp_path / str(bus), *options, "--cluster-port", bus)) for bus in buses]
    first, *_, replica, newcomer = nodes

    def gather(members):
        form_cluster(members, first.port, buses[0])

    for node in nodes:
        add_documented_users(node)
    for node, slots in zip(nodes, SLOTS, strict=False):
        cluster(node, "ADDSLOTSRANGE", *slots)
    gather(nodes[:4])
    cluster(replica, "REPLICATE", cluster(first, "MYID"))
    url = f"redis+cluster://127.0.0.1:{first.port}"
    load_shop(as_user(url, "load"), trained)
    server = serve("--redis", as_user(url, "serve"), "--cache-seconds", 3600)
    writer = redis.RedisCluster("127.0.0.1", nodes[1].port)
    check_history_is_written_and_deleted_on_every_shard(as_user(url, "load"), writer, tmp_path)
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
    assert [refusals(node) for node in nodes[1:]] == [set()] * 4


def test_a_tls_cluster_with_host_names_caches_spreads_its_reads_and_notices_an_emptied_shard(
    running, serve, tmp_path, trained, expected
):
    # redis-py turns "localhost" into an address, so the nodes spell it otherwise and the first is also known by its IP.
    seed, named = certify(tmp_path, "seed", "DNS:localhost,IP:127.0.0.1"), certify(tmp_path, "named", "DNS:localhost")
    (trusted := tmp_path / "ca.pem").write_text(
        (tmp_path / "seed.pem").read_text() + (tmp_path / "named.pem").read_text()
    )
    options = ["--cluster-enabled", "yes", "--tls-cluster", "yes", "--tls-ca-cert-file", trusted]
    options += ["--cluster-announce-hostname", "LocalHost", "--cluster-preferred-endpoint-type", "hostname"]
    ports, nodes = [(free_port(), free_port()) for _ in SLOTS], []
    for (port, bus), slots, own in zip(ports, SLOTS, [seed, named, named], strict=True):
        nodes.append(running(Redis(tmp_path / str(bus), *options, *own, "--tls-port", port, "--cluster-port", bus)))
        cluster(nodes[-1], "ADDSLOTSRANGE", *slots)
    form_cluster(nodes, *ports[0])
    eventually(lambda: all(cluster(node, "NODES").count(b"LocalHost") == 3 for node in nodes))
    url = f"rediss+cluster://127.0.0.1:{ports[0][0]}?ssl_ca_certs={trusted}"
    load_shop(url, trained)

    def owner(key):
        return next(
            node for node, (_, last) in zip(nodes, SLOTS, strict=True) if redis.crc.key_slot(key.encode()) <= last
        )

    for entity in ("user", "ad", "advertiser", "ad_live"):
        owner(f"features:{entity}").client.set(f"features:{entity}", "{}")  # as another pipeline writes it
    server = serve("--redis", url, "--cache-seconds", 3600)
    follows_changes(server, owner("features:ad:3").client, 3)
    assert server.metric("cache_bytes") > 0

    marked = owner("features:user")
    other = next(node for node in nodes if node is not marked)
    known, new = (
        [user for user in own if owner(f"features:user:{user}") is other] for own in (range(60), range(60, 99))
    )
    inline = [{"ad_id": 3, "ad_live.views": 1}]
    before = mgets(marked), mgets(other)
    for user in (known[:2] + new[:2]) * 25:
        assert ("missing" in server.predict(request(inline, user=user))) == (user in new)
    assert mgets(marked) - before[0] < 25 and mgets(other) - before[1] >= 100

    keys = other.client.keys("features:*:*")
    for key in keys:  # any marker that it has stays
        other.client.delete(key)
    refused(server.post(request(inline, user=known[0])), 503, "shard at LocalHost:", "features load user")
    other.client.set(f"features:user:{new[0]}", "{}")  # a pipeline writes on
    advertiser = next(key.decode().rpartition(":")[2] for key in keys if b":advertiser:" in key)
    with pytest.raises(StoreDown, match="shard at"):  # for a new worker, and an entity of five records
        with_store(url, lambda store: store.read({"advertiser": [advertiser]}))

    load_shop(url, trained)
    eventually(lambda: server.post(request(range(40))).json().keys() == {"model", "version", "scores"})
    close(server.predict(request(range(40)))["scores"], expected[1][7])
    eventually(lambda: server.post(request(inline, user=new[1])).json().get("missing") == {"user": [new[1]]})


@pytest.mark.parametrize(
    ("counts", "slots", "tag", "lost"),
    [
        ([0, 200, 200], [1, 1, 1], b"", {0}),
        ([30, 200, 200], [1, 1, 1], b"", {0}),
        ([0, 3, 2], [1, 1, 1], b"", set()),
        ([0, 200, 200], [1, 8000, 8000], b"", set()),
        ([0, 200, 200], [1, 1, 1], b"{shop}", set()),
    ],
)
def test_a_shard_counts_as_emptied_only_where_chance_cannot_explain_it(counts, slots, tag, lost):
    samples = [
        KeySample(node, slots[node], keys={b"%b%d" % (tag, key) for key in range(count)}, is_complete=True)
        for node, count in enumerate(counts)
    ]
    assert find_emptied_shards(samples) == lost
