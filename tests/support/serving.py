"""Checks on a running server and its replies."""

import json

import numpy as np
import psutil

from tests.support.generator import closed_loop, wire
from tests.support.shop import request


def close(scores, expected):
    np.testing.assert_allclose(scores, expected, atol=1e-6, rtol=0)


def refused(reply, status, *words):
    assert reply.status_code == status, reply.text
    assert reply.headers["content-type"] == "application/problem+json"
    assert reply.json()["status"] == status
    assert all(word in reply.json()["detail"] for word in words), reply.text


def versions_answering(server, connections=12):
    """Each new connection may reach another worker."""
    load = closed_loop(server.port, [wire(request())], seconds=0.05, connections=connections)
    assert load.statuses().keys() == {200}
    return {json.loads(each.body)["version"] for each in load.exchanges}


def workers_of(server):
    return [
        child for child in psutil.Process(server.process.pid).children() if "spawn_main" in " ".join(child.cmdline())
    ]
