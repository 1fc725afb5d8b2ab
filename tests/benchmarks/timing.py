"""What every benchmark shares. Each module offers `run(scale) -> list[Row]`."""

import argparse
import resource
import time
from dataclasses import dataclass

from threadpoolctl import threadpool_limits


@dataclass
class Row:
    """CPU-seconds for us and for a peer on the same input; `note` says how the answers compare."""

    feature: str
    size: str
    seconds: float
    peer: str = ""
    peer_seconds: float | None = None
    note: str = ""
    wall: float | None = None
    peak_mb: float | None = None


def cpu_seconds(function, *args, **kwargs):
    """(result, CPU-seconds), with one BLAS thread."""
    with threadpool_limits(1):
        start = time.process_time()
        result = function(*args, **kwargs)
        return result, time.process_time() - start


def show(rows, header=True):
    """A row that ran in this process, on one thread, has the process's peak memory so far."""
    if header:
        titles = (
            "feature",
            "size",
            "wall s",
            "CPU-s",
            "peak MB",
            "peer",
            "peer CPU-s",
            "ratio",
            "note",
        )
        print(f"| {' | '.join(titles)} |\n|" + "---|" * len(titles), flush=True)
    own_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    for row in rows:
        peak = f"{row.peak_mb:.0f}" if row.peak_mb else f"<{own_peak:.0f}" * bool(row.seconds)
        ratio = f"{row.peer_seconds / row.seconds:.1f}x" if row.peer_seconds else ""
        times = [_time(value) for value in (row.wall, row.seconds, row.peer_seconds)]
        cells = (row.feature, row.size, *times[:2], peak, row.peer, times[2], ratio, row.note)
        print(f"| {' | '.join(cells)} |", flush=True)


def _time(seconds):
    return "" if not seconds else f"{seconds:,.0f}" if seconds >= 100 else f"{seconds:.3g}"


def main(run):
    parser = argparse.ArgumentParser()
    parser.add_argument("--scale", type=int, default=1, help="1 is the papers' size")
    parser.add_argument("--no-header", action="store_true")
    given = parser.parse_args()
    show(run(given.scale), not given.no_header)
