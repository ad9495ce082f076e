"""What real clients do on a connection, against a server that has a token."""

import gzip
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from http.client import parse_headers

import psutil
import pytest

from tests.support.generator import wire
from tests.support.helpers import Proxy, copy_version
from tests.support.processes import Redis, Server, eventually
from tests.support.redis_setup import load_shop
from tests.support.serving import close
from tests.support.shop import request

pytestmark = pytest.mark.xdist_group("clients")

TOKEN = "authorization: Bearer sesame\r\n"
BODY = json.dumps(request()).encode()
PLAIN = wire(BODY, headers=TOKEN)
LIMIT = 64 * 2**10

JAVA = """
import java.io.ByteArrayInputStream;
import java.net.URI;
import java.net.http.*;

class Client {
    public static void main(String[] given) throws Exception {
        var client = HttpClient.newHttpClient();
        var whole = HttpRequest.BodyPublishers.ofString(given[1]);
        var chunked = HttpRequest.BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(given[1].getBytes()));
        for (var body : java.util.List.of(whole, chunked))
            for (var waits : java.util.List.of(false, true)) {
                var request = HttpRequest.newBuilder(URI.create(given[0])).header("Authorization", "Bearer sesame");
                request.expectContinue(waits).POST(body);
                System.out.println(client.send(request.build(), HttpResponse.BodyHandlers.ofString()).body());
            }
    }
}
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory, trained):
    """The way to Redis, where a test can hold its replies."""
    with Redis(tmp_path_factory.mktemp("redis")) as redis:
        load_shop(redis.url, trained)
        yield (proxy := Proxy(redis.port))
        proxy.close()


@pytest.fixture(scope="module")
def models(tmp_path_factory, bundles):
    return copy_version(bundles[1], tmp_path_factory.mktemp("models"), 1).parent.parent


@pytest.fixture(scope="module")
def server(models, store):
    options = ["--redis", f"redis://127.0.0.1:{store.port}", "--redis-timeout-ms", 20_000, "--timeout-ms", 20_000]
    own = Server(models, *options, "--token", "sesame")
    limited = ["sh", "-c", 'ulimit -Sn 128 && exec "$@"', "sh"]
    own._command = limited + own._command
    with own:
        own.http.headers["authorization"] = "Bearer sesame"
        yield own
    assert "Traceback" not in own.log


class Client:
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._server, self._file = server, self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()

    def send(self, *parts):
        """A round trip on another connection lets the server read each part by itself."""
        for at, part in enumerate(parts):
            if at:
                self._server.http.get("/healthz")
            self.socket.sendall(part)
        return self

    def reply(self):
        """The next reply's status, or None after the last."""
        if not (line := self._file.readline()):
            return None
        version, status, _ = line.split(b" ", 2)
        assert version == b"HTTP/1.1"
        self.headers = parse_headers(self._file)
        self.body = self._file.read(int(self.headers.get("content-length", 0)))
        return int(status)

    def replies(self):
        self.socket.shutdown(socket.SHUT_WR)
        return list(iter(self.reply, None))


def chunked(body=BODY, headers="", trailers=""):
    head = f"POST /predict HTTP/1.1\r\nhost: x\r\n{TOKEN}{headers}transfer-encoding: chunked\r\n\r\n".encode()
    chunks = [b"%x\r\n%s\r\n" % (len(part), part) for part in (body[:9], body[9:])]
    return head + b"".join(chunks) + f"0\r\n{trailers}\r\n".encode()


def with_head_of(size):
    bare = wire(BODY, headers=f"{TOKEN}x: \r\n")
    return bare.replace(b"x: ", b"x: " + b"a" * (size - len(bare) + len(BODY)))


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_javas_default_client_is_answered(server, expected, tmp_path):
    (tmp_path / "Client.java").write_text(JAVA)
    command = ["java", "-XX:TieredStopAtLevel=1", tmp_path / "Client.java", f"{server.url}/predict", BODY]
    lines = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.splitlines()
    close([json.loads(line)["scores"] for line in lines], [expected[1][7, :6]] * 4)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_may_offer_http2(server, expected):
    if b"HTTP2" not in subprocess.check_output(["curl", "--version"]):
        pytest.skip("needs a curl that has HTTP/2")
    command = ["curl", "-s", "--noproxy", "*", "--http2", "-H", TOKEN.strip(), "-d", BODY, "-w", r"\n"]
    lines = subprocess.check_output([*command, *[f"{server.url}/predict"] * 2], timeout=60).splitlines()
    close([json.loads(line)["scores"] for line in lines], [expected[1][7, :6]] * 2)


@pytest.mark.parametrize("protocol", ["h2c", "websocket", "TLS/1.2, other"])
def test_an_offer_to_upgrade_is_ignored(server, expected, protocol):
    offer = f"connection: Upgrade, HTTP2-Settings\r\nupgrade: {protocol}\r\nhttp2-settings: AAMAAABk\r\n"
    whole, health = wire(BODY, headers=TOKEN + offer), f"GET /healthz HTTP/1.1\r\nhost: x\r\n{offer}\r\n".encode()
    with Client(server) as client:
        for parts in (
            [whole],
            [whole[: -len(BODY)], BODY],
            [whole[:70], whole[70:]],
            [chunked(headers=offer)],
            [PLAIN],
        ):
            assert client.send(*parts).reply() == 200
            close(json.loads(client.body)["scores"], expected[1][7, :6])
        waiting = wire(BODY, headers=f"{TOKEN}{offer}expect: 100-continue\r\n")
        assert client.send(waiting[: -len(BODY)]).reply() == 100 and client.send(BODY).reply() == 200
        last = whole.replace(b"Upgrade, ", b"Upgrade, close, ")
        assert client.send(chunked(headers=offer) * 2 + health + whole + last).replies() == [200] * 5
    assert "upgrade" not in server.log.lower()


@pytest.mark.parametrize(
    ("sent", "statuses"),
    [
        (PLAIN, [200]),
        (PLAIN.replace(b"HTTP/1.1", b"HTTP/1.0"), [200]),
        (wire(BODY.ljust(2**20), headers=TOKEN), [200]),
        (b"GET /readyz HTTP/1.1\r\nhost: x\r\n\r\n", [200]),
        (PLAIN + wire(b"{", headers=TOKEN) + chunked(), [200, 422, 200]),
        (PLAIN + PLAIN[:-1], [200]),
        (PLAIN[:-1], []),
        (b"", []),
    ],
    ids=range(8),
)
def test_a_client_that_half_closes_gets_a_reply_to_each_whole_request(server, sent, statuses):
    with Client(server) as client:
        assert client.send(sent).replies() == statuses


@pytest.mark.parametrize(("user", "version", "count"), [(11, b"1.1", 1), (12, b"1.0", 1), (13, b"1.1", 3)])
def test_a_slow_reply_reaches_a_half_closed_client_and_is_dropped_for_one_that_left(
    server, store, expected, user, version, count
):
    sent = wire(request(user=user), headers=TOKEN).replace(b"1.1", version, 1) * count
    abandoned, files = server.metric("requests_total", outcome="abandoned"), psutil.Process(server.process.pid)
    store.may_reply.clear()
    with Client(server) as staying:
        staying.send(sent).socket.shutdown(socket.SHUT_WR)
        with Client(server) as leaving:
            port = leaving.send(sent).socket.getsockname()[1]
            leaving.socket.shutdown(socket.SHUT_WR)
            assert all(each.socket.recv(1, socket.MSG_PEEK) == b"H" for each in (staying, leaving))
            (fd,) = [each.fd for each in files.net_connections() if each.raddr and each.raddr.port == port]
            descriptor = f"/proc/{files.pid}/fd/{fd}"
            opened = os.path.realpath(descriptor)
        eventually(lambda: os.path.realpath(descriptor) != opened)  # a socket loses its address before it is closed
        eventually(lambda: server.metric("requests_in_flight") == 2)
        store.may_reply.set()
        assert list(iter(staying.reply, None)) == [200] * count
    close(json.loads(staying.body)["scores"], expected[1][user, :6])
    eventually(lambda: server.metric("requests_total", outcome="abandoned") == abandoned + 1)


@pytest.mark.parametrize(("size", "status"), [(LIMIT, 200), (LIMIT + 1, 431), (120 * 2**10, 431), (2**22, 431)])
def test_the_limit_on_a_head_is_exact_however_it_arrives(server, size, status):
    sent = with_head_of(size)
    padded = sent.replace(b"x: " + b"a" * 1000, b"x: " + b" " * 1000)
    cuts = [[sent[:cut], sent[cut:]] for cut in (1, 60_000, size - 3, size - 2, size - 1, size)]
    for parts in ([sent], [padded], *cuts):
        with Client(server) as client:
            assert client.send(*parts).replies() == [status]
    blank_lines = BODY + b"\r\n" * 50_000
    for earlier in (PLAIN, chunked(), wire(blank_lines, headers=TOKEN), chunked(blank_lines)):
        for parts in ([earlier + sent], [earlier + sent[:500], sent[500:]], [earlier[:-1], earlier[-1:] + sent]):
            with Client(server) as client:
                assert client.send(*parts).replies() == [200, status]


def test_only_an_idle_connection_times_out(serve):
    server = serve("--keep-alive-seconds", 1)
    with Client(server) as sending, Client(server) as silent, Client(server) as used, Client(server) as piped:
        sending.send(PLAIN[:-1])
        assert used.send(PLAIN).reply() == piped.send(PLAIN * 2).reply() == piped.reply() == 200
        assert silent.reply() is used.reply() is piped.reply() is None
        assert sending.send(PLAIN[-1:]).reply() == 200


def test_trailers_are_limited_too(server):
    for size, status in ((100, 200), (3 * LIMIT, 431)):
        with Client(server) as client:
            assert client.send(chunked(trailers=f"x: {'a' * size}\r\n")).replies() == [status]


def test_every_refusal_is_a_problem_document_and_is_counted_once(server):
    for sent, status, outcome in [
        (wire(BODY), 401, "unauthorized"),
        (b"GET /metrics HTTP/1.1\r\nhost: x\r\n\r\n", 401, "unauthorized"),
        (PLAIN.replace(b"POST", b"PUT"), 405, "invalid"),
        (wire(BODY, "/predikt", TOKEN), 404, "not_found"),
        (with_head_of(LIMIT + 1), 431, "too_large"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400, "invalid"),
        (b"CONNECT localhost:1 HTTP/1.1\r\nhost: x\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n", 400, "invalid"),
        (chunked().replace(b"\r\n9\r\n", b"\r\nz\r\n"), 400, "invalid"),
    ]:
        before = server.metric("requests_total"), server.metric("requests_total", model="", outcome=outcome)
        with Client(server) as client:
            assert client.send(sent).replies() == [status] and json.loads(client.body)["status"] == status
        after = server.metric("requests_total"), server.metric("requests_total", model="", outcome=outcome)
        assert after == (before[0] + 1, before[1] + 1), sent[:40]


def test_a_refusal_in_place_of_100_continue_ends_the_connection(server):
    with Client(server) as client:
        assert client.send(wire(BODY, headers="expect: 100-continue\r\n")[: -len(BODY)]).reply() == 401
        assert client.headers["connection"] == "close" and client.reply() is None


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_stalled_uploads_give_way_to_other_callers_within_the_limit_on_all_bodies(server, encoding):
    body = BODY.ljust(7 * 2**20)
    sent = wire(gzip.compress(body) if encoding == "gzip" else body, headers=f"{TOKEN}content-encoding: {encoding}\r\n")
    with ExitStack() as stack:
        stalled = [stack.enter_context(Client(server)).send(sent[:-2]) for _ in range(4)]
        for client in stalled:
            client.send(b"", sent[-2:-1])  # a trickle is no progress
        with Client(server) as other:
            assert [other.send(sent).reply() for _ in range(3)] == [200] * 3
        assert sorted(client.send(sent[-1:]).reply() for client in stalled) == [200, 200, 200, 503]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
@pytest.mark.parametrize(("name", "sent"), [("silent", b""), ("stalled", PLAIN[:-1])], ids=["silent", "stalled"])
def test_idle_connections_at_the_file_limit_stop_no_health_check_swap_or_request(
    server, store, models, bundles, running, name, sent
):
    soft, hard = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    assert soft == min(hard, 65_536)
    evicted = server.metric("connections_evicted_total")
    store.may_reply.clear()
    busy = running(Client(server)).send(wire(request(user=name), headers=TOKEN))
    eventually(lambda: server.metric("requests_in_flight") == 1)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (256, hard))
    try:
        for _ in range(300):
            running(Client(server)).send(sent)
        assert running(Client(server)).send(b"GET /readyz HTTP/1.1\r\nhost: x\r\n\r\n").reply() == 200
        store.may_reply.set()
        assert busy.reply() == 200
        copy_version(bundles[2], models, 1, name=name)
        server.wait_for(name, 1)
        assert server.metric("connections_evicted_total") - evicted >= 300 - 128
    finally:
        store.may_reply.set()
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (soft, hard))
