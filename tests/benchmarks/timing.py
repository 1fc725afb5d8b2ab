"""What every benchmark shares. Each module offers `run(scale) -> list[Row]`."""

import argparse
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


def cpu_seconds(function, *args, **kwargs):
    """(result, CPU-seconds), with one BLAS thread."""
    with threadpool_limits(1):
        start = time.process_time()
        result = function(*args, **kwargs)
        return result, time.process_time() - start


def show(rows):
    print("| feature | size | CPU-s | peer | peer CPU-s | ratio | note |\n|" + "---|" * 7)
    for row in rows:
        peer = row.peer_seconds
        against = f"{peer:.3g} | {peer / row.seconds:.1f}x" if peer else " | "
        print(
            f"| {row.feature} | {row.size} | {row.seconds:.3g} | {row.peer} | {against} "
            f"| {row.note} |",
            flush=True,
        )


def main(run):
    parser = argparse.ArgumentParser()
    parser.add_argument("--scale", type=int, default=1, help="1 is the papers' size")
    show(run(parser.parse_args().scale))
