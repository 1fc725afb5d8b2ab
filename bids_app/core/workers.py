"""Where calls run: in processes on this machine, or on a Dask cluster."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from bids_app.core.errors import Exit, Refusal

#: Calls a function on each item, and yields as each call ends.
Spread = Callable[[Callable[[Any], None], list[Any]], Iterable[None]]


@contextmanager
def processes(count: int) -> Iterator[Spread]:
    from concurrent.futures import BrokenExecutor, as_completed

    def spread(function: Callable[[Any], None], items: list[Any]) -> Iterator[None]:
        try:
            for call in as_completed([pool.submit(function, item) for item in items]):
                yield call.result()
        except BrokenExecutor as error:
            raise Refusal(
                "A worker was killed, most often for lack of memory. Finished work is kept: "
                "run the same command again, with more memory or a lower --nprocs.",
                Exit.TEMPORARY,
            ) from error

    others = set(multiprocessing.active_children())
    with _pool(count) as pool:
        try:
            yield spread
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise


def _pool(count: int) -> Any:
    """Forked workers need not import the scientific stack again, but only Linux forks safely."""
    start: dict[str, Any] = {"initializer": _start, "initargs": (os.getpid(),)}
    if sys.platform == "linux":
        from concurrent.futures import ProcessPoolExecutor

        return ProcessPoolExecutor(count, multiprocessing.get_context("fork"), **start)
    from joblib.externals import loky

    return loky.ProcessPoolExecutor(count, **start)


@contextmanager
def cluster(address: str) -> Iterator[Spread]:
    from joblib import Parallel, delayed, parallel_config

    try:
        from distributed import Client

        client = Client(address, timeout=20)
    except ImportError as error:
        message = "--scheduler needs Dask: install parkdx with its 'cluster' extra."
        raise Refusal(message, Exit.USAGE) from error
    except (OSError, ValueError) as error:
        message = f"--scheduler {address}: no Dask scheduler answers there ({error})."
        raise Refusal(message, Exit.TEMPORARY) from error

    def spread(function: Callable[[Any], None], items: list[Any]) -> Iterator[None]:
        with parallel_config("dask", n_jobs=-1, wait_for_workers_timeout=3600):
            parallel = Parallel(return_as="generator_unordered", batch_size=1)
            yield from parallel(map(delayed(function), items))

    with client:
        yield spread


def _start(parent: int) -> None:
    """Leave Ctrl-C to the command that started this worker, and end when that is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # collecting the parent's objects would copy its memory

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(Exit.FAILED)

    threading.Thread(target=watch, daemon=True).start()
