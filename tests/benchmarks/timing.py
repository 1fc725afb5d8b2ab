"""What every benchmark shares. Each module offers `run(scale)`, which gives `Row`s."""

import argparse
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path

from threadpoolctl import threadpool_limits

TITLES = (
    "Feature",
    "Through",
    "Size",
    "Wall s",
    "CPU-s",
    "MB",
    "Peer",
    "Its CPU-s",
    "Ratio",
    "Note",
)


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
    through: str = "Python"

    def against(self, peer, seconds, note=""):
        return replace(self, peer=peer, peer_seconds=seconds, note=note or self.note)


def cpu_seconds(function, *args, **kwargs):
    """(result, CPU-seconds), with one BLAS thread."""
    with threadpool_limits(1):
        start = time.process_time()
        result = function(*args, **kwargs)
        return result, time.process_time() - start


def called(feature, size, function, *args):
    """(result, its row). Memory is how far the call raised the process's, and needs Linux."""
    with threadpool_limits(1):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, wall, cpu = megabytes("self/status", "VmHWM"), time.monotonic(), time.process_time()
        result = function(*args)
        wall, cpu = time.monotonic() - wall, time.process_time() - cpu
    peak = max(megabytes("self/status", "VmHWM") - before, 0)
    return result, Row(feature, size, cpu, wall=wall, peak_mb=peak)


def megabytes(file, key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc", file).read_text())[1]) * 1024 / 1e6


def show(rows, header=True):
    if header:
        print(f"| {' | '.join(TITLES)} |\n|" + "---|" * len(TITLES), flush=True)
    for row in rows:
        peak = "" if row.peak_mb is None else f"{row.peak_mb:,.0f}"
        ratio = f"{_number(row.peer_seconds / row.seconds)}x" if row.peer_seconds else ""
        ours = _number(row.wall), _number(row.seconds), peak
        peer = row.peer, _number(row.peer_seconds), ratio
        cells = row.feature, row.through, row.size, *ours, *peer, row.note
        print(f"| {' | '.join(cells)} |", flush=True)


def _number(value):
    if not value:
        return ""
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def main(run):
    parser = argparse.ArgumentParser()
    parser.add_argument("--scale", type=int, default=1, help="1 is the papers' size")
    parser.add_argument("--no-header", action="store_true")
    given = parser.parse_args()
    show(run(given.scale), not given.no_header)
