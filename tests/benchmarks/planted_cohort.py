"""The main job, whole, on 87 test scans each of DMFP and FP-CIT with planted differences.

It runs whichever `parkdx` is on the PATH, from another folder, so it can check an installed wheel.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed

from tests import studies
from tests import tracer_scans as scans
from tests.benchmarks.timing import Row, main

PLANTED = {
    "MSA-P": {"aal_putamen": 0.8, "aal_olfactory": 0.8, "aal_supp_motor_area": 0.8},
    "PSP": {"aal_caudate": 0.8, "aal_thalamus": 0.8, "aal_supp_motor_area": 0.8},
}
REGIONS = {region for changes in PLANTED.values() for region in changes}


def write_person(bids, name, diagnosis, seed):
    """Everyone also varies by 4% in each planted region, and by 5% in head size."""
    rng, data = np.random.default_rng(seed), Path(os.environ["PARKDX_TEST_DATA"])
    for source, datatype in (("dmfp", "pet"), ("fpcit-b", "spect")):
        changes = {
            r: PLANTED.get(diagnosis, {}).get(r, 1) * rng.normal(1, 0.04) for r in sorted(REGIONS)
        }
        pose = scans.random_pose(rng, zoom=0.05)
        scan = scans.make_scan(data, source, changes=changes, seed=seed, matrix=pose)
        path = bids / name / datatype / f"{name}_trc-{scans.TRACERS[source]}_{datatype}.nii.gz"
        scans.save_scan(scan.image, path, axes=rng.choice(["RAS", "LAS", "LPS"]), dtype=np.int16)


def cohort(folder, sizes, seed):
    people = studies.people(sizes, ["A"], seed, prefix=f"c{seed}")
    Parallel(2)(
        delayed(write_person)(folder / "bids", p.participant_id, p.diagnosis, 1000 * seed + p.Index)
        for p in people.itertuples()
    )
    return people


def check(folder):
    def parkdx(home, *arguments):
        subprocess.run(
            ["parkdx", "bids", "out", *map(str, arguments)], cwd=folder / home, check=True
        )

    studies.write(
        cohort(folder / "study", {"PD": 39, "MSA-P": 24, "PSP": 24}, 1),
        folder / "study/bids/participants.tsv",
    )
    new = cohort(folder / "new", {"PD": 3, "MSA-P": 3, "PSP": 3}, 2)
    studies.write(new.drop(columns="diagnosis"), folder / "new/bids/participants.tsv")
    parkdx("study", "participant")
    parkdx("study", "group", "--recipe", "segovia2017", "--permutations", 49)
    results = folder / "study/out/group/segovia2017"
    parkdx("new", "participant")
    parkdx("new", "group", "--model", results / "PD-vs-MSA-vs-PSP/model")
    right = (
        studies.read(folder / "new/out/group/predictions.tsv").predicted == new.diagnosis.str[:3]
    ).sum()
    for path in sorted(results.glob("*/regions.tsv")):
        chosen = studies.read(path).query("variant == 'pet-regions_top5_mkl'")
        counts = dict(zip(chosen.region.str.split().str[1], chosen.times_chosen, strict=True))
        hits = sum(counts.get(region, 0) for region in REGIONS)
        yield Row(
            f"planted regions, {path.parent.name}",
            "87 people",
            0,
            note=f"{hits} of 50 choices: {counts}",
        )
    yield Row("planted cohort, new people", "9 people", 0, note=f"{right} labelled rightly")


def run(scale=1):
    with tempfile.TemporaryDirectory() as folder:
        return list(check(Path(folder)))


if __name__ == "__main__":
    main(run)
