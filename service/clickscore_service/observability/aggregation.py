"""Metrics across workers: each counts in its own memory, and the parent process adds them up.

The parent asks for every worker's values at each scrape, and between scrapes. So a counter never falls when a worker
dies, and lacks only what that worker counted since it was last asked. Nothing here touches a disk.
"""

import pickle
import socket
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from threading import Thread
from time import monotonic
from typing import NamedTuple

from prometheus_client import Metric

from clickscore.errors import Unavailable
from clickscore_service.observability import logs, metrics

_SECONDS_BETWEEN_REPORTS = 1  # less loses fewer of a killed worker's counts, and takes more CPU
_SECONDS_FOR_A_REPORT = 2  # more keeps a busy worker's values fresh; less lets a hung one delay a scrape less
_SECONDS_FOR_TOTALS = 5  # more outwaits a slow parent; less fails well within Prometheus's own timeout
_JOIN, _SCRAPE = b"j", b"s"  # what a worker sends to the parent, each with a new socket to answer on

_parent: socket.socket | None = None


class Family(NamedTuple):
    """A metric, without its values."""

    name: str
    help_text: str
    type: str
    is_summed: bool  # else the lowest value counts


Series = tuple[str, tuple[tuple[str, str], ...]]  # a sample's name and labels
Report = dict[Family, dict[Series, float]]


def join(parent: socket.socket) -> None:
    """Make this worker report to the parent, and `collect` give the totals."""
    global _parent
    _parent = parent
    Thread(target=_send_reports, args=[Connection(_call(parent, _JOIN).detach())], name="metrics", daemon=True).start()


def collect() -> Iterable[Metric]:
    """The whole server's metrics. Blocks."""
    if _parent is None:
        return metrics.collect()
    try:
        with _call(_parent, _SCRAPE) as answer, answer.makefile("rb") as content:
            answer.settimeout(_SECONDS_FOR_TOTALS)
            totals: Report = pickle.load(content)
    except (OSError, EOFError, pickle.UnpicklingError):  # one worker's share would read as a reset of every counter
        raise Unavailable("the parent process, which adds up the workers' metrics, does not answer") from None
    families = []
    for family, values in totals.items():
        families.append(Metric(family.name, family.help_text, family.type))
        for (name, labels), value in values.items():
            families[-1].add_sample(name, dict(labels), value)
    return families


def _call(parent: socket.socket, purpose: bytes) -> socket.socket:
    """Open a connection to the parent, by sending it one end of a new socket pair."""
    worker_end, parent_end = socket.socketpair()
    with parent_end:
        socket.send_fds(parent, [purpose], [parent_end.fileno()])
    return worker_end


def _send_reports(parent: Connection) -> None:
    with suppress(EOFError, OSError):  # the parent has gone, which the worker's supervision logs
        while True:
            parent.recv_bytes()
            parent.send(report())


def report() -> Report:
    """This process's values."""
    return {
        Family(metric.name, metric.documentation, metric.type, metric.name not in metrics.lowest_gauges): {
            (sample.name, tuple(sample.labels.items())): sample.value for sample in metric.samples
        }
        for metric in metrics.collect()
    }


class MetricTotals:
    """The workers' reports, added up: counts over all workers, dead ones too, and gauges over the living."""

    def __init__(self) -> None:
        self._latest: dict[object, Report] = {}
        self._counted: Report = {}

    def add(self, worker: object, new: Report) -> None:
        """Take a worker's latest report, and count what has risen since its last."""
        old, self._latest[worker] = self._latest.get(worker, {}), new
        for family, values in new.items():
            if family.type != "gauge":
                counted, before = self._counted.setdefault(family, {}), old.get(family, {})
                for series, value in values.items():
                    rise = value - before.get(series, 0)
                    counted[series] = counted.get(series, 0) + (rise if rise >= 0 else value)  # it began again

    def remove(self, worker: object) -> None:
        self._latest.pop(worker, None)

    def prune(self) -> None:
        """Drop the series of the models, versions and features that no worker has. With no worker, that is unknown."""
        if self._latest:
            reported = {series for latest in self._latest.values() for values in latest.values() for series in values}
            subjects = {(), *map(_subject, reported)}
            for counted in self._counted.values():
                for series in counted.keys() - reported:
                    if _subject(series) not in subjects:
                        del counted[series]

    def report(self) -> Report:
        gauges: Report = {}
        for latest in self._latest.values():
            for family in filter(lambda family: family.type == "gauge", latest):
                values, combine = gauges.setdefault(family, {}), sum if family.is_summed else min
                for series, value in latest[family].items():
                    values[series] = combine((values[series], value)) if series in values else value
        return self._counted | gauges


def _subject(series: Series) -> tuple[tuple[str, str], ...]:
    """The labels that say which model, version or feature a series is about."""
    return tuple(label for label in series[1] if label[0] in ("model", "version", "feature"))


class Aggregator:
    """The parent's side, on a thread of its own. Workers `join` through `address`."""

    def __init__(self) -> None:
        self._calls, self.address = socket.socketpair(type=socket.SOCK_DGRAM)
        self._calls.settimeout(_SECONDS_BETWEEN_REPORTS)
        self._totals = MetricTotals()
        self._idle: set[Connection] = set()
        self._asked: set[Connection] = set()
        Thread(target=self._run, name="metrics", daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                self._answer_a_call()
            except Exception:  # one failure must not be the last of the metrics
                logs.exception("could not add up the workers' metrics")

    def _answer_a_call(self) -> None:
        try:
            purpose, (descriptor,), *_ = socket.recv_fds(self._calls, 1, 1)
        except TimeoutError:
            self._gather()
            return
        if purpose == _JOIN:
            self._idle.add(Connection(descriptor))
            return
        with socket.socket(fileno=descriptor) as caller, suppress(OSError):  # it may have given up
            self._gather()
            caller.settimeout(_SECONDS_FOR_A_REPORT)
            caller.sendall(pickle.dumps(self._totals.report()))

    def _gather(self) -> None:
        """Ask every worker for a report. One that is late keeps its last, and is not waited for until it answers."""
        self._receive(0)
        awaited, self._idle, due = self._idle, set(), monotonic() + _SECONDS_FOR_A_REPORT
        self._asked |= awaited
        for worker in awaited:
            with suppress(OSError):  # the next read shows that it has gone
                worker.send_bytes(b"")
        while awaited & self._asked and monotonic() < due:
            self._receive(due - monotonic())
        self._totals.prune()

    def _receive(self, seconds: float) -> None:
        for worker in self._asked.intersection(wait(self._asked, seconds)):
            self._asked.remove(worker)
            try:
                self._totals.add(worker, worker.recv())
                self._idle.add(worker)
            except (EOFError, OSError):
                self._totals.remove(worker)
                worker.close()
