"""The one runner: skips finished work and spreads the rest over processes or a cluster."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bids_app.core.errors import Exit, Refusal
from bids_app.core.progress import track

_WORKER_GROWTH_BYTES = 1_500_000_000


@dataclass(frozen=True)
class Task:
    """`function(output, *arguments)` writes `output` last, so its presence means finished.

    The output's name holds a digest of everything that the result depends on.
    """

    output: Path
    function: Callable[..., object]
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Runner:
    nprocs: int = 1
    scheduler: str | None = None

    def __call__(self, tasks: Iterable[Task], title: str) -> None:
        pending = [t for t in {t.output: t for t in tasks}.values() if not t.output.exists()]
        if not pending:
            return
        with self._executing(pending) as finished:
            for _ in track(finished, len(pending), title):
                pass

    @contextmanager
    def _executing(self, tasks: list[Task]) -> Iterator[Iterable[None]]:
        if not self.scheduler and min(self.nprocs, len(tasks)) == 1:
            yield map(_execute, tasks)
            return
        from concurrent.futures import BrokenExecutor

        from joblib import Parallel, delayed, parallel_config

        with self._backend() as backend, parallel_config(**backend):
            parallel = Parallel(return_as="generator_unordered", batch_size=1)
            try:
                yield parallel(delayed(_execute)(task) for task in tasks)
            except BrokenExecutor as error:
                raise Refusal(
                    "A worker was killed, most often for lack of memory. Finished work is kept: "
                    "run the same command again, with more memory or a lower --nprocs.",
                    Exit.TEMPORARY,
                ) from error

    @contextmanager
    def _backend(self) -> Iterator[dict[str, Any]]:
        if not self.scheduler:
            yield {
                "backend": "loky",
                "n_jobs": self.nprocs,
                "inner_max_num_threads": 1,
                "initializer": _start_worker,
                "initargs": (os.getpid(),),
            }
            return
        try:
            from distributed import Client

            client = Client(self.scheduler, timeout=20)
        except ImportError as error:
            message = "--scheduler needs Dask: install parkdx with its 'cluster' extra."
            raise Refusal(message, Exit.USAGE) from error
        except (OSError, ValueError) as error:
            message = f"--scheduler {self.scheduler}: no Dask scheduler answers there ({error})."
            raise Refusal(message, Exit.TEMPORARY) from error
        with client:
            yield {"backend": "dask", "n_jobs": -1, "wait_for_workers_timeout": 3600}


def _execute(task: Task) -> None:
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):
        task.function(task.output, *task.arguments)


def _start_worker(parent: int) -> None:
    """End this worker when the command that started it is killed, and not for filling caches."""
    from joblib.externals.loky import process_executor

    process_executor._MAX_MEMORY_LEAK_SIZE = _WORKER_GROWTH_BYTES

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(Exit.FAILED)

    threading.Thread(target=watch, daemon=True).start()
