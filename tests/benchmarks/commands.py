"""Time the installed command, as a user's shell would."""

import os
import subprocess
import sys
import time

from tests.benchmarks.timing import Row


def command(*arguments):
    return [sys.executable, "-m", "bids_app", *map(str, arguments)]


def timed(feature, size, *arguments, nprocs=2, note=""):
    """A row with the wall time, and the CPU time and peak memory of all the command's processes."""
    import psutil

    start = time.perf_counter()
    process = subprocess.Popen(
        command(*arguments, "--nprocs", nprocs), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    os.set_blocking(process.stderr.fileno(), False)
    top, peak, log = psutil.Process(process.pid), 0, b""
    before = os.times()
    while process.poll() is None:
        log += process.stderr.read() or b""
        try:
            peak = max(peak, sum(_own_memory(p) for p in (top, *top.children(recursive=True))))
        except psutil.Error:
            continue
        time.sleep(min(0.25, 0.01 + (time.perf_counter() - start) / 50))
    wall, after = time.perf_counter() - start, os.times()
    if process.returncode:
        raise RuntimeError((log + (process.stderr.read() or b"")).decode())
    cpu = sum(after[2:4]) - sum(before[2:4])
    return Row(f"command: {feature}", size, cpu, note=note, wall=wall, peak_mb=peak / 1e6)


def _own_memory(process):
    """Resident memory, less what is mapped from files and can be dropped."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)
