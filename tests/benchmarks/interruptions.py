"""Kill each level at random moments, fill a disk, and run many jobs at once.

Each must end with the files of an undisturbed run. The full disk is a small tmpfs, so needs root.
"""

import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

from bids_app.core.errors import Exit
from bids_app.simulation.cohort import simulate_cohort
from tests.benchmarks.commands import command
from tests.benchmarks.timing import Row, main
from tests.studies import snapshot

KILLS = 20
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
GROUP = (
    "group",
    "--recipe",
    "multimodal",
    "segovia2017",
    "--contrast",
    "PD:PSP",
    "--permutations",
    60,
)


def finish(*arguments):
    start = time.perf_counter()
    subprocess.run(command(*arguments), check=True, **QUIET)
    return time.perf_counter() - start


def finished_work(output):
    marks = (*output.glob("sub-*/log/finished-*"), *output.glob(".work/*/[!.]*.np[yz]"))
    return {path: path.stat().st_mtime_ns for path in marks}


def killed(bids, output, level, calm, seconds):
    """Each kill comes at a random share of what an undisturbed run has left to do."""
    rng, done, kills = random.Random(0), {}, 0
    for number in range(KILLS):
        process = subprocess.Popen(command(bids, output, *level), **QUIET)
        time.sleep(rng.uniform(0.1, 0.3 + 0.3 * number / KILLS) * seconds * 0.6)
        kills += process.poll() is None
        process.kill()
        process.wait()
        time.sleep(0.3)
        whole = {
            name: digest for name, digest in snapshot(output).items() if not name.endswith(".part")
        }
        assert whole.items() <= calm.items(), set(whole.items()) - set(calm.items())
        done = finished_work(output) | done
        if process.returncode == 0:
            assert snapshot(output) == calm
            done = forget(output, level, rng, done)
    finish(bids, output, *level)
    assert snapshot(output) == calm
    assert done.items() <= finished_work(output).items()
    return Row(f"kill {level[0]}", f"{kills} kills", seconds, note="same files; nothing redone")


def forget(output, level, rng, done):
    """Undo some finished work, so that later kills still land inside the run."""
    own = [path for path in done if (".work" in path.parts) == (level[0] == "group")]
    (output / ".work/finished.json").unlink(missing_ok=True)
    for path in rng.sample(own, len(own) * 2 // 3):
        path.unlink()
    return {path: stamp for path, stamp in done.items() if path.exists()}


def full_disk(bids, folder, calm):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", folder], check=True)
    try:
        for level, grown in ((("participant",), None), (GROUP, 4)):
            if grown:
                used = sum(path.stat().st_blocks for path in folder.rglob("*")) // 2048
                subprocess.run(["mount", "-o", f"remount,size={used + grown}m", folder], check=True)
            assert (
                subprocess.run(command(bids, folder / "out", *level), **QUIET).returncode == Exit.IO
            )
            assert snapshot(folder / "out").items() < calm.items()
            subprocess.run(["mount", "-o", "remount,size=2g", folder], check=True)
            finish(bids, folder / "out", *level)
        assert snapshot(folder / "out") == calm
    finally:
        subprocess.run(["umount", folder], check=True)
    return Row("full disk, each level", "", 0, note="exit 74, then the same files")


def run(scale=1):
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch), []
        bids = folder / "bids"
        simulate_cohort(bids, sizes={"PD": 10, "PSP": 10}, modalities=["spect"], nprocs=2)
        for level in (("participant",), GROUP):
            seconds = finish(bids, folder / "calm", *level)
            calm = snapshot(folder / "calm")
            rows.append(killed(bids, folder / "killed", level, calm, seconds))
        if os.geteuid() == 0:
            rows.append(full_disk(bids, folder / "disk", calm))
        jobs = [
            subprocess.Popen(
                command(bids, folder / "array", "participant", "--participant-label", path.name),
                **QUIET,
            )
            for path in bids.glob("sub-*")
        ]
        assert [job.wait() for job in jobs] == [0] * 20
        assert snapshot(folder / "array") == {
            k: v for k, v in calm.items() if not k.startswith("group")
        }
        return [*rows, Row("concurrent participant jobs", "20 jobs", 0, note="same files")]


if __name__ == "__main__":
    main(run)
