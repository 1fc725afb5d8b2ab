"""`participant` through the command line: start-up, compilation, indexing, pages and reruns."""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

from bids_app.simulation.cohort import simulate_cohort
from tests import freesurfer_files as freesurfer
from tests.benchmarks.commands import timed
from tests.benchmarks.timing import main

FULL_SIZE = {"pet": 2.0, "spect": 3.3, "anat": 1.0, "dwi": 2.0}


def stats_files(folder, count):
    for number in range(count):
        home = folder / f"bids/derivatives/freesurfer/sub-{number:05d}/stats"
        freesurfer.write(home / "aseg.stats", freesurfer.aseg_text(etiv=1.4e6 + number))
        for side in ("lh", "rh"):
            freesurfer.write(home / f"{side}.aparc.stats", freesurfer.aparc_text(side))
    start, size = (folder / "bids", folder / "out", "participant"), f"{count:,} people"
    yield timed("index and check (--dry-run)", size, *start, "--dry-run")
    yield timed("stats files to features and pages", size, *start)
    yield timed("participant, nothing to do", size, *start)
    yield timed(
        "one job of an array",
        size,
        *start[:2],
        "participant",
        "--participant-label",
        "00007",
        "--session-label",
        "1",
    )


def pet_batch(folder, count):
    simulate_cohort(
        folder / "bids", sizes={"PD": count}, modalities=["pet"], spacing=2.0, seed=21, nprocs=2
    )
    one = ("participant", "--participant-label", min(folder.glob("bids/sub-*")).name)
    with patch.dict(os.environ, PARKDX_CACHE_DIR=str(folder / "cache")):
        yield timed("first PET scan, compiling", "1 scan", folder / "bids", folder / "cold", *one)
        yield timed("one PET scan", "1 scan", folder / "bids", folder / "warm", *one)
        serial, both = (
            timed(
                f"PET with pages, --nprocs {n}",
                f"{count} scans",
                folder / "bids",
                folder / f"out{n}",
                "participant",
                nprocs=n,
            )
            for n in (1, 2)
        )
    serial.note, both.note = (
        f"{serial.seconds / count:.1f} CPU-s a scan",
        f"{serial.wall / both.wall:.2f}x one worker",
    )
    yield from (serial, both)


def one_patient(folder):
    simulate_cohort(folder / "bids", sizes={"PSP": 1}, spacing=FULL_SIZE, directions=64, seed=22)
    size = "1 mm T1w, 2 mm DWI x 64, PET, SPECT"
    yield timed("one patient, every modality", size, folder / "bids", folder / "out", "participant")


def run(scale=1):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = list(stats_files(folder / "stats", 1000 * scale))
        rows += pet_batch(folder / "pet", 24 * scale)
        if scale == 1:
            rows += [timed("--help", "", "--help"), *one_patient(folder / "one")]
    return rows


if __name__ == "__main__":
    main(run)
