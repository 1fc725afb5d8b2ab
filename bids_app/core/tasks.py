"""The one runner: skips finished work and spreads the rest over processes or a cluster."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from bids_app.core import workers
from bids_app.core.progress import track


@dataclass(frozen=True)
class Task:
    """`function(output, *arguments)` writes `output` last, so its presence means finished.

    The output's name holds a digest of everything that the result depends on.
    """

    output: Path
    function: Callable[..., object]
    arguments: tuple[Any, ...] = ()


class Runner(ExitStack):
    """Use it in a `with` block. Workers start when first needed, and last until it ends."""

    def __init__(self, nprocs: int = 1, scheduler: str | None = None) -> None:
        super().__init__()
        self.nprocs, self.scheduler = nprocs, scheduler
        self._spread: workers.Spread | None = None

    def __call__(self, tasks: Iterable[Task], title: str) -> None:
        pending = [t for t in {t.output: t for t in tasks}.values() if not t.output.exists()]
        if not pending:
            return
        if self._spread is None and self.scheduler:
            self._spread = self.enter_context(workers.cluster(self.scheduler))
        elif self._spread is None and min(self.nprocs, len(pending)) > 1:
            self._spread = self.enter_context(workers.processes(self.nprocs))
        for _ in track((self._spread or map)(_execute, pending), len(pending), title):
            pass


def _execute(task: Task) -> None:
    with _thread_pools(len(sys.modules)).limit(limits=1):
        task.function(task.output, *task.arguments)


@lru_cache(maxsize=1)
def _thread_pools(_imported: int) -> Any:
    """Finding them takes longer than a small task, and only an import can add one."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
