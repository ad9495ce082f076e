"""A small HTTP load generator that keeps every reply, so that each can be checked."""

import asyncio
import gc
import json
import random
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter

import httptools
import numpy as np
import uvloop

from tests.support.alarm import Alarm

MOST_SECONDS, MOST_CONNECTIONS = 3600, 2000


def wire(body, path="/predict", headers=""):
    """A request as bytes on the wire."""
    body = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\n{headers}content-type: application/json\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


@dataclass(slots=True)
class Exchange:
    request: int  # its index in the list
    due: float  # when it was meant to be sent, so that a stalled server cannot hide its queue
    ended: float
    status: int  # 0 if the connection was lost
    body: bytes


@dataclass
class Run:
    started: float = 0
    seconds: float = 0
    exchanges: list[Exchange] = field(default_factory=list)

    def statuses(self):
        return Counter(each.status for each in self.exchanges)

    def rate(self):
        """Answered requests a second."""
        return sum(each.status == 200 for each in self.exchanges) / self.seconds

    def milliseconds(self, percentile, status=200):
        times = [each.ended - each.due for each in self.exchanges if each.status == status]
        return 1000 * float(np.percentile(times, percentile)) if times else float("nan")


class _Connection(asyncio.Protocol):
    def __init__(self, on_done):
        self._on_done, self._parser, self._pending = on_done, httptools.HttpResponseParser(self), None
        self.is_open = True

    def connection_made(self, transport):
        self.transport = transport

    def send(self, index, request, due):
        self._pending, self._body = (index, due), b""
        self.transport.write(request)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, body):
        self._body += body

    def on_message_complete(self):
        self.is_open = self._parser.should_keep_alive()
        self._finish(self._parser.get_status_code())

    def connection_lost(self, _):
        self.is_open = False
        self._finish(0)

    def _finish(self, status):
        if self._pending:
            (index, due), self._pending = self._pending, None
            self._on_done(self, Exchange(index, due, perf_counter(), status, self._body))


class _Load:
    def __init__(self, port, requests, seconds, until, sink):
        self.port, self.requests, self.until = port, requests, until or (lambda: False)
        self.run, self.seconds = Run(), min(seconds, MOST_SECONDS)
        self.sink, self.indices = sink or self.run.exchanges.append, count()
        self.idle, self.all, self.busy, self.tasks = deque(), [], 0, set()
        self.after_reply = lambda: None

    def is_on(self):
        return perf_counter() - self.run.started < self.seconds and not self.until()

    async def connect(self):
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(lambda: _Connection(self.on_done), "127.0.0.1", self.port)
        self.all.append(connection)
        return connection

    def on_done(self, connection, exchange):
        self.sink(exchange)
        self.busy -= 1
        if connection and connection.is_open:
            self.idle.append(connection)
        self.after_reply()

    def send(self, due):
        index = next(self.indices) % len(self.requests)
        self.busy += 1
        while self.idle:
            if (connection := self.idle.pop()).is_open:
                return connection.send(index, self.requests[index], due)
        if self.busy > MOST_CONNECTIONS:
            return self.on_done(None, Exchange(index, due, perf_counter(), 0, b""))
        self.tasks.add(task := asyncio.create_task(self._send_on_new(index, due)))
        return task.add_done_callback(self.tasks.discard)

    async def _send_on_new(self, index, due):
        try:
            (await self.connect()).send(index, self.requests[index], due)
        except OSError:
            await asyncio.sleep(0.01)
            self.on_done(None, Exchange(index, due, perf_counter(), 0, b""))

    async def drive(self, connections, pace):
        self.idle.extend([await self.connect() for _ in range(connections)])
        self.run.started = perf_counter()
        await pace()
        while self.busy and perf_counter() - self.run.started < self.seconds + 120:
            await asyncio.sleep(0.001)
        self.run.seconds, self.after_reply = perf_counter() - self.run.started, lambda: None
        for connection in self.all:
            connection.transport.close()
        await asyncio.sleep(0)
        return self.run


def _run(load):
    """A full collection of a benchmark's objects takes half a second, which would count as the server's."""
    gc.freeze()
    try:
        return uvloop.run(load)
    finally:
        gc.unfreeze()


def closed_loop(port, requests, seconds, connections=16, until=None, sink=None):
    """Each connection sends its next request when the last is answered."""
    load = _Load(port, requests, seconds, until, sink)

    async def pace():
        load.after_reply = lambda: load.is_on() and load.send(perf_counter())
        for _ in range(connections):
            load.send(perf_counter())
        while load.is_on():
            await asyncio.sleep(0.01)

    return _run(load.drive(connections, pace))


def open_loop(port, requests, seconds, rate, connections=64, until=None, sink=None):
    """Requests arrive at random (Poisson) times, whether or not earlier ones were answered."""
    load, arrivals = _Load(port, requests, seconds, until, sink), random.Random(0)

    async def pace():
        due = load.run.started
        with Alarm() as alarm:
            while load.is_on():
                while due <= perf_counter():
                    load.send(due)
                    due += arrivals.expovariate(rate)
                await alarm.sleep(due - perf_counter())

    return _run(load.drive(connections, pace))
