"""Several workers under one parent process, which replaces those that die. None outlives it."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing import parent_process
from threading import Thread

from uvicorn import Config
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from clickscore_service.observability import logs


def supervise(config: Config, listener: socket.socket) -> None:
    """Run the workers until a signal to stop. `config.app` is a factory."""
    config.app = partial(_start_worker, config, config.app)  # type: ignore[arg-type]
    supervisor = _Supervisor(config, [listener])
    supervisor.run()
    if any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes):
        sys.exit(STARTUP_FAILURE)  # as one worker alone does; uvicorn's parent would report success


class _Supervisor(Multiprocess):
    """uvicorn's parent process, which here also logs why each worker died.

    uvicorn itself kills a worker that fails its health check, so SIGKILL may be that, or a lack of memory.
    """

    def keep_subprocess_alive(self) -> None:
        workers = list(self.processes)
        super().keep_subprocess_alive()
        for worker in workers:
            if worker not in self.processes and (status := worker.exitcode) is not None:
                cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
                logs.warning("worker died, and is replaced", worker=worker.pid, cause=cause)


def _start_worker(config: Config, create_app: Callable[[], object]) -> object:
    Thread(target=_stop_with_parent, args=[config], name="parent", daemon=True).start()
    return create_app()


def _stop_with_parent(config: Config) -> None:
    """Stop when the parent dies. Requests in flight are finished, with no drain: the next server needs the port."""
    if parent := parent_process():
        parent.join()
        config.timeout_lame_duck = 0
        os.kill(os.getpid(), signal.SIGTERM)
        logs.warning("the parent process died, so this worker stops")
