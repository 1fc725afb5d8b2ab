"""Messages and progress, on a terminal or in a cluster's log file."""

import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

Item = TypeVar("Item")
_LOG_EVERY_SECONDS = 15


def say(message: str) -> None:
    """Print to standard error. Control characters in users' text cannot steer the terminal."""
    shown = "".join(c if c.isprintable() or c == "\n" else " " for c in message)
    print(shown, file=sys.stderr, flush=True)


def track(items: Iterable[Item], total: int, title: str) -> Iterator[Item]:
    """Pass items on, showing how many are done and an estimate of the time left."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import track as bar

        yield from bar(items, escape(title), total=total, console=Console(stderr=True))
        return
    start = shown = time.monotonic()
    for done, item in enumerate(items, 1):
        now = time.monotonic()
        if done == total or now - shown > _LOG_EVERY_SECONDS:
            left = timedelta(seconds=round((now - start) * (total - done) / done))
            say(f"{title}: {done} of {total}" + (f", about {left} left" if done < total else ""))
            shown = now
        yield item
