"""The multimodal classifier on volumes and scalar momentum measured from 30 real T1w scans."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import RepeatedStratifiedKFold

from bids_app import reference
from bids_app.dataset.images import load_image
from bids_app.features.anatomy import Structural, measure_structural
from tests.benchmarks.multimodal import SEED, against_papers
from tests.benchmarks.multimodal_tasks import Trial
from tests.benchmarks.timing import main
from tests.feature_cohorts import coordinates

BLOCKS = ("cerebellum", "brainstem", "caudate", "putamen", "pallidum", "thalamus", "other_cortex")


def measured(path):
    """[volumes, then each block's momentum] of one scan."""
    found = measure_structural(Structural(load_image(path)))
    volumes = [m.value for m in found.measures if (m.hemisphere, m.measure) == ("both", "volume")]
    momentum = found.maps["momentum"].image
    atlas = reference.regions(momentum.grid)
    return [volumes, *(momentum.data[atlas.mask(*reference.parts(b))].ravel() for b in BLOCKS)]


def compare(people, measures):
    volumes, *voxels = (np.array(part, dtype=float) for part in zip(*measures, strict=True))
    regions = volumes.shape[1]
    for name, y in {
        "sex": people.sex == "M",
        "age group": people.age > people.age.median(),
    }.items():
        y, trials = y.to_numpy(int), []
        for a, b in RepeatedStratifiedKFold(n_splits=5, n_repeats=6, random_state=SEED).split(y, y):
            order = np.r_[a, b]
            X = np.hstack([volumes[order], *(coordinates(v[order], len(a)) for v in voxels)])
            layout = {
                "groups": np.r_[:regions, regions + np.arange(len(voxels)).repeat(len(a) + 1)],
                "modalities": [0] * regions + [1] * len(voxels),
                "rotated": [False] * regions + [True] * len(voxels),
            }
            trials.append(Trial(X[: len(a)], y[a], X[len(a) :], y[b], layout))
        yield against_papers(f"IXI {name}, volumes and shape, 30", trials)


def run(scale=1):
    if not os.environ.get("PARKDX_TEST_DATA"):
        return []
    folder = Path(os.environ["PARKDX_TEST_DATA"]) / "ixi"
    people = pd.read_csv(folder / "participants.tsv", sep="\t", index_col=0)
    return list(
        compare(people, [measured(folder / f"{p}/anat/{p}_T1w.nii.gz") for p in people.index])
    )


if __name__ == "__main__":
    main(run)
