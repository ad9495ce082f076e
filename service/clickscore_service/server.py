"""`clickscore serve`: check the settings, open the port, and run the workers."""

import gc
import logging
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType

from clickscore.errors import BundleError, InputError, did_you_mean
from clickscore.registry.catalog import Catalog
from clickscore.registry.repository import Repository
from clickscore.runtime.session import RuntimeOptions
from clickscore.schema import Schema
from clickscore.tables.joins import open_entity_table
from clickscore.tables.reader import open_table
from clickscore_service.lifecycle.local_cache import private_cache_dir
from clickscore_service.observability import logs
from clickscore_service.settings import ProcessSettings, ServiceSettings, SharedWithWorkers
from clickscore_service.shared_table import SharedTable

# The longest that a loading thread keeps the interpreter from the event loop; Python's default is 5 ms. With less,
# requests wait less during a load, and threads switch more.
_SWITCH_INTERVAL_SECONDS = 0.0005
_GC_THRESHOLD = 20_000  # new objects between collections: more collects less often, and keeps cycles for longer
_SECONDS_TO_FINISH = 65  # after the drain: just over the longest deadline
_SECONDS_UNTIL_HUNG = 30  # of a worker's silence: more tolerates a longer stall, and replaces a hung worker later


def serve(settings: ServiceSettings, process: ProcessSettings, runtime: RuntimeOptions) -> None:
    """Serve until a signal to stop."""
    _check(settings)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has drained
    with private_cache_dir() as cache_dir, _bind(process) as listener, suppress(KeyboardInterrupt):
        # Only now, so that a mistake in the settings is reported at once.
        from uvicorn import Config, Server

        from clickscore_service.http.protocol import HttpProtocol
        from clickscore_service.observability.aggregation import Aggregator
        from clickscore_service.stores.factory import open_store
        from clickscore_service.supervisor import supervise

        open_store(settings.store)  # so that a bad URL is one error here, and not a crash in each worker
        if process.workers > 1:
            tables = {entity: SharedTable() for entity in settings.store.tables}
            settings = replace(settings, shared=SharedWithWorkers(Aggregator().address, tables))
        config = Config(
            partial(_start_worker, settings, runtime, cache_dir),
            factory=True,
            workers=process.workers,
            http=HttpProtocol,
            ws="none",
            lifespan="on",
            log_config=logs.LOG_CONFIG,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=process.keep_alive_seconds,
            timeout_lame_duck=process.drain_seconds,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
            timeout_worker_healthcheck=_SECONDS_UNTIL_HUNG,
        )
        logs.info("starting", url=f"http://{process.host}:{listener.getsockname()[1]}", workers=process.workers)
        if process.workers > 1:
            supervise(config, listener)
        else:
            Server(config).run(sockets=[listener])


def _start_worker(settings: ServiceSettings, runtime: RuntimeOptions, cache_dir: Path) -> object:
    """Build a worker's application, and tune its process. uvicorn calls this once its signal handlers are set."""
    from clickscore_service.http.app import Application
    from clickscore_service.http.connection_limit import raise_file_limit
    from clickscore_service.observability import metrics

    raise_file_limit()
    logging.captureWarnings(True)  # they would be written to stderr from the event loop
    logs.on_dropped(metrics.log_lines_dropped.inc)
    app = Application(settings, runtime, cache_dir)
    uvicorn_handler = signal.getsignal(signal.SIGTERM)

    def drain(number: int, frame: FrameType | None) -> None:
        """Fail readiness at once. uvicorn tells an application of a shutdown only after the last request."""
        app.worker.is_draining = True
        if callable(uvicorn_handler):
            uvicorn_handler(number, frame)

    signal.signal(signal.SIGTERM, drain)
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    gc.freeze()  # the libraries' objects would make each full collection take tens of milliseconds
    gc.set_threshold(_GC_THRESHOLD)
    return app


def _bind(process: ProcessSettings) -> socket.socket:
    """The server's socket, not yet listening: a worker does that once its models are warm."""
    listener = socket.socket(socket.AF_INET6 if ":" in process.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((process.host, process.port))
    except OSError as error:
        raise InputError(
            f"cannot listen on {process.host}:{process.port}: {error.strerror}; see --host and --port"
        ) from None
    return listener


def _check(settings: ServiceSettings) -> None:
    """Refuse the mistakes that no later publication would mend. An empty repository is not one."""
    repository = Repository(settings.repository)
    repository.require_root()
    for name in settings.models:
        if repository.versions(name) or repository.names():
            repository.require(name)
    if settings.store.tables:
        _check_tables(settings.store.tables, _schemas(repository, settings.models or repository.names()))


def _schemas(repository: Repository, names: Sequence[str]) -> list[Schema]:
    schemas = []
    for name in names:
        with suppress(BundleError):
            schemas += [manifest.features for manifest in Catalog(repository, name).manifests.values()]
    return schemas


def _check_tables(tables: Mapping[str, str], schemas: list[Schema]) -> None:
    for entity, path in tables.items():
        if not schemas:  # so nothing names its key yet
            open_table(path, [])
        elif users := [schema for schema in schemas if entity in schema.entities]:
            for file in open_entity_table(users[-1], entity, path):
                file.require(users[-1].table_key(entity))
        else:
            known = [name for schema in schemas for name in schema.entities]
            raise InputError(f"--table: no model has an entity '{entity}'{did_you_mean(entity, known, cutoff=0)}")
