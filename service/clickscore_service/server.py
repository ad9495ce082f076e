"""`clickscore serve`: check the settings, open the port, and run the workers."""

import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from clickscore.errors import BundleError, InputError, did_you_mean
from clickscore.registry.catalog import Catalog
from clickscore.registry.repository import Repository
from clickscore.runtime.session import RuntimeOptions
from clickscore.schema import Schema
from clickscore.tables.joins import open_entity_table
from clickscore.tables.reader import open_table
from clickscore_service.lifecycle.local_cache import private_folder
from clickscore_service.observability import logs
from clickscore_service.settings import ProcessSettings, ServiceSettings, SharedWithWorkers
from clickscore_service.stores.shared_table import SharedTable


def serve(settings: ServiceSettings, process: ProcessSettings, runtime: RuntimeOptions) -> None:
    _check(settings)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has drained
    with private_folder() as private, _bound(process) as listener, suppress(KeyboardInterrupt):
        # Only now, so that a mistake in the settings is reported at once.
        from uvicorn import Config, Server

        from clickscore_service.http.app import create_app
        from clickscore_service.http.protocol import HttpProtocol
        from clickscore_service.observability.aggregation import Aggregator
        from clickscore_service.stores.factory import open_store
        from clickscore_service.supervisor import supervise

        open_store(settings.store)  # so that a bad URL is one error here, and not a crash in each worker
        if process.workers > 1:
            tables = {entity: SharedTable() for entity in settings.store.tables}
            settings = replace(settings, inherited=SharedWithWorkers(Aggregator().address, tables))
        config = Config(
            partial(create_app, settings, runtime, private / "models"),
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
            timeout_graceful_shutdown=65,
            timeout_worker_healthcheck=30,
        )
        logs.info("starting", url=f"http://{process.host}:{listener.getsockname()[1]}", workers=process.workers)
        if process.workers > 1:
            supervise(config, listener)
        else:
            Server(config).run(sockets=[listener])


def _bound(process: ProcessSettings) -> socket.socket:
    """Not yet listening: a worker does that once its models are warm."""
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
    """Mistakes that no later publication would mend. An empty repository is not one."""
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
