"""Commands that serve, or that touch the feature store."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

from clickscore.cli.options import (
    DEFAULT_REPOSITORY,
    ColumnNames,
    Config,
    Overrides,
    RepositoryPath,
    Tables,
    TimeFormat,
    Work,
)
from clickscore_service.settings import (
    CacheSettings,
    LoggedRequests,
    ProcessSettings,
    ServiceSettings,
    StoreSettings,
)

app = Typer()
features = Typer(help="Write the records and the history that a server looks up.")
app.add_typer(features, name="features")


def _setting(name: str, help_text: str, **options: Any) -> Any:
    """An option that its CLICKSCORE_ variable can set too."""
    variable = f"CLICKSCORE_{name.upper().replace('-', '_')}"
    return Option(f"--{name}", envvar=variable, help=help_text, **options)


Redis = Annotated[
    str | None,
    _setting("redis", "The feature store: redis://, rediss://, redis+cluster:// or redis+sentinel://.", metavar="URL"),
]
Prefix = Annotated[str, _setting("prefix", "Records are at PREFIX:ENTITY:KEY.")]
History = Annotated[
    Path | None, _setting("history", "Read history from the folder of `features refresh --out`.", metavar="FOLDER")
]


@app.command()
def serve(
    redis: Redis = None,
    table: Annotated[
        list[str] | None,
        _setting("table", "Hold a table in memory, in place of Redis.", metavar="ENTITY=FILE"),
    ] = None,
    history: History = None,
    model: Annotated[
        list[str] | None, _setting("model", "Serve only these; the first is the default.", metavar="NAME")
    ] = None,
    host: Annotated[str, _setting("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _setting("port", "The port to listen on.", min=0, max=65535)] = 8000,
    workers: Annotated[int, _setting("workers", "Processes; one for each core is best.", min=1)] = 1,
    threads: Annotated[
        int | None, _setting("threads", "Model threads a worker. Default: its share of the cores.", min=1)
    ] = None,
    device: Annotated[Literal["auto", "cpu", "cuda"], _setting("device", "auto uses CUDA if it works.")] = "auto",
    tf32: Annotated[bool, _setting("tf32", "On CUDA, allow quicker products with fewer digits.")] = False,
    padded: Annotated[
        bool | None,
        Option(
            "--padded/--no-padded",
            envvar="CLICKSCORE_PADDED",
            help="Batch whole requests together, at a few fixed sizes. Default: on CUDA.",
        ),
    ] = None,
    cuda_graphs: Annotated[bool, _setting("cuda-graphs", "On CUDA, replay captured graphs. Implies --padded.")] = False,
    timeout_ms: Annotated[
        int, _setting("timeout-ms", "The deadline of a request that sets none.", min=1, max=60_000)
    ] = 1000,
    prefix: Prefix = StoreSettings.prefix,
    redis_timeout_ms: Annotated[
        int, _setting("redis-timeout-ms", "Silence after which Redis counts as down.", min=1)
    ] = 1000,
    degrade: Annotated[bool, _setting("degrade", "With the store down, score on missing values.")] = False,
    cache_bytes: Annotated[
        int, _setting("cache-bytes", "Cache of records and towers for each loaded version; 0 turns it off.", min=0)
    ] = CacheSettings.bytes,
    cache_seconds: Annotated[
        float, _setting("cache-seconds", "The longest that a tracked record is kept.", min=0)
    ] = CacheSettings.seconds,
    token: Annotated[str | None, _setting("token", "A bearer token for all but the health routes.")] = None,
    log_requests: Annotated[
        LoggedRequests, _setting("log-requests", "identified: those with an X-Request-ID.")
    ] = "identified",
    drain_seconds: Annotated[int, _setting("drain-seconds", "Keep answering this long after SIGTERM.", min=0)] = 2,
    keep_alive_seconds: Annotated[
        int, _setting("keep-alive-seconds", "Keep it above your proxy's idle time.", min=1)
    ] = 620,
    poll_seconds: Annotated[
        float | None, _setting("poll-seconds", "Between looks at the repository. Default: 0.25, or 1 on S3.")
    ] = None,
    repository: RepositoryPath = DEFAULT_REPOSITORY,
) -> None:
    """Answer POST /predict, and follow the repository for new versions."""
    from clickscore.cpus import usable_cpus

    threads = threads or max(1, usable_cpus() // workers)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # both would start a thread for each of the host's cores
    os.environ.setdefault("POLARS_MAX_THREADS", str(threads))
    for name in ("PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"):
        os.environ.pop(name, None)  # either makes prometheus-client count in mapped files, which a full disk kills

    from clickscore.errors import InputError
    from clickscore.runtime.session import runtime_options
    from clickscore.tables.joins import parse_table_options
    from clickscore_service import server

    if token is not None and not token.strip():
        raise InputError("--token is empty; give one, or leave the option out")
    if poll_seconds is not None and not 0 < poll_seconds < math.inf:
        raise InputError(f"--poll-seconds must be a number above 0, not {poll_seconds:g}")
    runtime = runtime_options(device, threads)
    cuda_graphs &= runtime.cuda
    padded = cuda_graphs or (runtime.cuda if padded is None else padded)
    runtime = dataclasses.replace(runtime, tf32=tf32 and runtime.cuda, padded=padded, cuda_graphs=cuda_graphs)
    store = StoreSettings(redis, parse_table_options(table or []), prefix, redis_timeout_ms, history)
    cache = CacheSettings(cache_bytes, cache_seconds)
    server.serve(
        ServiceSettings(
            repository,
            store,
            cache,
            tuple(model or ()),
            timeout_ms,
            degrade,
            log_requests,
            token and token.strip(),
            poll_seconds,
        ),
        ProcessSettings(host, port, workers, drain_seconds, keep_alive_seconds),
        runtime,
    )


@features.command()
def load(
    entity: Annotated[str, Argument(metavar="ENTITY", help="As the experiment file names it.")],
    file: Annotated[str, Argument(metavar="FILE", help="The table: a file, a folder or a glob.")],
    key: Annotated[str, Option(metavar="COLUMN", help="The column that holds the key.")],
    redis: Annotated[
        str,
        _setting(
            "redis", "The feature store: redis://, rediss://, redis+cluster:// or redis+sentinel://.", metavar="URL"
        ),
    ],
    time: Annotated[str | None, Option(metavar="COLUMN", help="For a history: store each key's latest row.")] = None,
    time_format: TimeFormat = None,
    columns: ColumnNames = None,
    prefix: Prefix = StoreSettings.prefix,
    ttl: Annotated[int | None, Option(metavar="SECONDS", min=1, help="Let the records expire.")] = None,
    replace: Annotated[bool, Option("--replace", help="Allow dropping columns that the last load had.")] = False,
) -> None:
    """Write a table's rows to Redis, one JSON record for each key."""
    from clickscore_service.stores.redis.address import RedisAddress
    from clickscore_service.stores.redis.loader import TableOptions, load_table

    table = TableOptions(file, key, time, time_format, columns.split(",") if columns else None)
    print(load_table(RedisAddress(redis, prefix), entity, table, ttl, replace))


@features.command()
def refresh(
    config: Config,
    redis: Redis = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="In place of Redis, for `serve --history`.")] = None,
    overrides: Overrides = None,
    prefix: Prefix = StoreSettings.prefix,
    full: Annotated[bool, Option("--full", help="Check every record, as after Redis has lost some.")] = False,
    work: Work = None,
) -> None:
    """Store each key's history features, from all rows of an experiment's log. Writes only what has changed."""
    from clickscore.errors import InputError
    from clickscore.history.refresh import refresh as refresh_history
    from clickscore_service.stores.history_folder import open_folder_writer
    from clickscore_service.stores.redis.address import RedisAddress
    from clickscore_service.stores.redis.history_writer import open_redis_writer

    if not out and not redis:
        raise InputError("say where to write: --redis URL, or --out FOLDER")
    if out and redis and redis != os.environ.get("CLICKSCORE_REDIS"):
        raise InputError("give --redis or --out, not both")
    with open_folder_writer(out) if out else open_redis_writer(RedisAddress(str(redis), prefix)) as writer:
        print(refresh_history(config, overrides or [], writer, work, full))


@app.command()
def explain(
    request: Annotated[Path, Argument(metavar="REQUEST.json", help="A body as POST /predict takes it.")],
    redis: Redis = None,
    table: Tables = None,
    history: History = None,
    prefix: Prefix = StoreSettings.prefix,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    repository: RepositoryPath = DEFAULT_REPOSITORY,
) -> None:
    """Show each feature's value, source and state for a request, beside the scores."""
    import asyncio
    import json

    from clickscore.errors import InputError
    from clickscore.registry.catalog import Catalog
    from clickscore.registry.repository import Repository
    from clickscore.runtime.session import RuntimeOptions
    from clickscore.tables.joins import parse_table_options
    from clickscore_service.features import explain as explaining
    from clickscore_service.messages import parse_request
    from clickscore_service.stores.factory import open_store

    body = parse_request(request.read_text(encoding="utf-8-sig", errors="replace").encode())
    models = Repository(repository)
    names = [body.model] if body.model else models.names()
    if len(names) != 1:
        raise InputError(f"{request} needs a 'model'; {repository} has: {', '.join(names) or 'none'}")
    catalog = Catalog(models, names[0])
    version = catalog.choose(body.version)
    store = open_store(StoreSettings(redis, parse_table_options(table or []), prefix, history=history))
    bundle = catalog.open(version, RuntimeOptions())
    explanation = asyncio.run(explaining.explain(bundle, store, body.context, body.candidates))
    explanation = {"model": names[0], "version": version} | explanation
    print(json.dumps(explanation, indent=1) if as_json else explaining.as_text(explanation))
