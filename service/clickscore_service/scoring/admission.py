"""Refuse at once what could not be answered in time. An idle server refuses nothing."""

import asyncio
from concurrent.futures import Executor
from dataclasses import dataclass

from clickscore.errors import Overloaded
from clickscore_service.scoring.lanes import PLUMBING_SECONDS, Lane
from clickscore_service.versions.costs import TURN_SECONDS
from clickscore_service.versions.engine import Engine

MAX_IN_FLIGHT = 4096
MAX_ROWS_IN_FLIGHT = 200_000

_WAITED_SHARE = 0.6  # of the time that a request has to spare, leaving room for the estimate to be wrong


@dataclass
class Line:
    """Requests that wait for each other, from admission to reply."""

    lane: Lane
    requests: int = 0
    seconds: float = 0

    @property
    def wait(self) -> float:
        return self.seconds * self.lane.slowdown if self.requests else 0


@dataclass(slots=True)
class Ticket:
    line: Line
    seconds: float
    rows: int


class Admission:
    """A quick job runs on the event loop, where it costs no thread switch. A slow one must not block the loop."""

    def __init__(self, model_thread: Executor) -> None:
        threaded = Lane(model_thread)
        self._quick, self._slow, self._long = Line(Lane(None)), Line(threaded), Line(threaded)
        self.in_flight = self._rows = 0
        self.idle = asyncio.Event()
        self.idle.set()

    @property
    def longest_wait(self) -> float:
        return max(self._quick.wait, self._slow.wait, self._long.wait)

    def admit(self, engine: Engine, rows: int, seconds_left: float) -> Ticket:
        seconds = engine.seconds(rows)
        is_slow = seconds > TURN_SECONDS or engine.needs_one_thread
        line = self._long if rows > engine.slice_rows else self._slow if is_slow else self._quick
        if line.requests and line.wait > _WAITED_SHARE * (seconds_left - seconds):
            raise Overloaded(
                f"overloaded: the queue is about {line.wait * 1000:.0f} ms long; retry, or allow more time"
            )
        if self.in_flight >= MAX_IN_FLIGHT or (self._rows + rows > MAX_ROWS_IN_FLIGHT and rows > engine.slice_rows):
            raise Overloaded("overloaded: too many requests are in flight; retry")
        ticket = Ticket(line, seconds + PLUMBING_SECONDS, rows)
        self._count(ticket, 1)
        return ticket

    def release(self, ticket: Ticket) -> None:
        self._count(ticket, -1)

    def _count(self, ticket: Ticket, sign: int) -> None:
        ticket.line.requests += sign
        ticket.line.seconds += sign * ticket.seconds
        self.in_flight += sign
        self._rows += sign * ticket.rows
        if self.in_flight:
            self.idle.clear()
        else:
            self.idle.set()
