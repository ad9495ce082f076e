"""The files under deploy/, against the real programs wherever they run without a container engine."""

import getpass
import grp
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support import shop
from tests.support.generator import closed_loop, wire
from tests.support.helpers import copy_version, ok
from tests.support.processes import ROOT, Http, eventually, free_port
from tests.support.serving import close

DEPLOY = ROOT / "deploy"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}; `make tools` installs it")


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs("docker-compose")
def test_compose_publishes_on_loopback_only_and_mounts_what_exists():
    profiles = ["--profile", "gpu", "--profile", "train", "--profile", "features"]
    services = json.loads(output("docker-compose", *profiles, "config", "--format", "json", cwd=ROOT))["services"]
    ports = {name: [port["host_ip"] for port in own.get("ports", [])] for name, own in services.items()}
    assert ports["redis"] == [] and {ip for own in ports.values() for ip in own} == {"127.0.0.1"}
    targets = re.findall(r"^FROM .* AS (\S+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    for name, service in services.items():
        assert service.get("build", {"target": "serve"})["target"] in targets
        for mount in [each for each in service.get("volumes", []) if each["type"] == "bind"]:
            assert (ROOT / mount["source"]).exists() and (mount.get("read_only") or name == "train")
    assert targets[-1] == "serve"


@needs("kustomize")
@pytest.mark.parametrize("overlay", ["base", "gpu"])
def test_kubernetes_objects_fit_each_other_and_the_server(overlay, serve):
    built = {
        each["kind"]: each for each in yaml.safe_load_all(output("kustomize", "build", DEPLOY / "kubernetes" / overlay))
    }
    pod = built["Deployment"]["spec"]["template"]
    (container,), labels = pod["spec"]["containers"], pod["metadata"]["labels"]
    assert pod["spec"]["enableServiceLinks"] is False
    assert (
        built["Service"]["spec"]["selector"]
        == built["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"]
        == labels
    )
    assert built["ServiceMonitor"]["spec"]["selector"]["matchLabels"] == built["Service"]["metadata"]["labels"]
    assert (
        built["HorizontalPodAutoscaler"]["spec"]["minReplicas"] == 2 and "replicas" not in built["Deployment"]["spec"]
    )
    assert (
        ("nvidia.com/gpu" in container["resources"]["limits"])
        == container["image"].endswith("gpu")
        == (overlay == "gpu")
    )
    settings = built["ConfigMap"]["data"]
    assert container["envFrom"][0]["configMapRef"]["name"] == built["ConfigMap"]["metadata"]["name"]
    assert int(settings["CLICKSCORE_DRAIN_SECONDS"]) < pod["spec"]["terminationGracePeriodSeconds"]
    options = ok("serve", "--help").out
    assert all(f"--{name.removeprefix('CLICKSCORE_').lower().replace('_', '-')}" in options for name in settings)
    server = serve()
    assert all(
        server.http.get(container[f"{kind}Probe"]["httpGet"]["path"]).is_success
        for kind in ("startup", "readiness", "liveness")
    )


@needs("promtool")
def test_every_alert_fires_on_its_fault_and_not_before():
    folder = DEPLOY / "prometheus"
    output("promtool", "check", "config", folder / "prometheus.yml")
    output("promtool", "test", "rules", folder / "alerts.test.yml")
    alerts = re.findall(r"alert: (\w+)", (folder / "alerts.yml").read_text())
    for text in ((folder / "alerts.test.yml").read_text(), (ROOT / "docs/operations.md").read_text()):
        assert [alert for alert in alerts if alert not in text] == []


@needs("prometheus")
def test_every_dashboard_query_returns_data_from_a_real_prometheus(
    running, serve, redis, repository, bundles, tmp_path
):
    copy_version(bundles[2], repository, 2)
    ok("models", "shadow", "shop", 2, "--repository", repository)
    server, port = serve("--redis", redis.url, "--workers", 2), free_port()
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    job = config["scrape_configs"][0] | {
        "scrape_interval": "1s",
        "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}],
    }
    config |= {"scrape_configs": [job], "rule_files": [str(DEPLOY / "prometheus/alerts.yml")]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    options = [
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    prometheus = running(Http(["prometheus", *options], port, "/-/ready"))
    panels = json.loads((DEPLOY / "grafana/clickscore.json").read_text())["panels"]
    empty = {
        target["expr"].replace("$model", ".+").replace("$__rate_interval", "1m")
        for panel in panels
        for target in panel["targets"]
    }

    def has_data(query):
        found = prometheus.http.get("/api/v1/query", params={"query": query}).json()["data"]["result"]
        return any(series["value"][1] != "NaN" for series in found)

    def all_have_data():
        server.predict(shop.request([1, 2, 3, 4, 5, "new"]))
        empty.difference_update(list(filter(has_data, empty)))
        return not empty

    eventually(all_have_data, 60)
    used = set(re.findall(r"clickscore_\w+", (DEPLOY / "prometheus/alerts.yml").read_text()))
    assert [name for name in used if not has_data(name) and "_history_" not in name] == []  # test_history.py has those


@needs("nginx")
def test_two_replicas_behind_nginx_lose_no_request_through_a_rolling_restart_and_a_swap(
    running, serve, repository, bundles, expected, tmp_path
):
    replicas, port, done = [serve(drain_seconds=1), serve(drain_seconds=1)], free_port(), threading.Event()
    site = (DEPLOY / "nginx.conf").read_text()
    for usual, own in {8000: port, 8001: replicas[0].port, 8002: replicas[1].port}.items():
        site = site.replace(f":{usual}", f":{own}")
    scratch = "".join(f"{kind}_temp_path {tmp_path};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    user = f"user {getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name};"
    main = (
        f"{user} daemon off; master_process off; pid {tmp_path}/pid; "
        f"events {{}} http {{ access_log off; {scratch} {site} }}"
    )
    (tmp_path / "nginx.conf").write_text(main)
    running(Http(["nginx", "-p", tmp_path, "-e", "stderr", "-c", tmp_path / "nginx.conf"], port))

    with ThreadPoolExecutor() as threads:
        load = threads.submit(closed_loop, port, [wire(shop.request())], 120, connections=4, until=done.is_set)
        try:
            for replica in replicas:
                replica.stop()
                replica.start()
            copy_version(bundles[2], repository, 2)
            for replica in replicas:
                eventually(lambda own=replica: own.metric("scores_total", version=2))
        finally:
            done.set()

    assert load.result().statuses().keys() == {200}
    replies = [json.loads(body) for body in {each.body for each in load.result().exchanges}]
    assert {reply["version"] for reply in replies} == {1, 2}
    for reply in replies:
        close(reply["scores"], expected[reply["version"]][7, :6])


@needs("k6")
def test_replay_loads_a_server_with_requests_drawn_from_a_log(serve, trained, tmp_path):
    server = serve()
    options = shlex.split("--rates 20,40 --seconds 1 --candidates 7 --timeout-ms 900")
    printed = output(
        sys.executable,
        "-m",
        "load_tests.replay",
        server.url,
        "shop",
        trained / "log.csv",
        *options,
        "--out",
        tmp_path / "p.png",
        cwd=ROOT,
    )
    rows = [line.split() for line in printed.splitlines() if line[:1].isdigit()]
    assert [row[0] for row in rows] == ["20", "40"] and all(int(row[1]) > 0 and float(row[6]) > 0 for row in rows)
    assert server.metric("scores_total", le="+Inf") == 7 * server.metric("requests_total", outcome="ok")
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
