"""`group` through the command line, beside peers, on made-up features of the papers' sizes.

Peers that would take hours run a stated part of the job, and their time is multiplied up.
"""

import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from bids_app.core.labels import Contrast
from bids_app.dataset.images import load_image
from bids_app.evaluation import voxels
from bids_app.learning.forest import TunedForest
from bids_app.learning.logistic import TunedLogistic
from bids_app.learning.multiple_kernel import CS, simplex_grid
from bids_app.learning.svm import TunedSVC
from bids_app.recipes.loader import load_recipe
from tests import studies
from tests.benchmarks.commands import timed
from tests.benchmarks.timing import cpu_seconds, main
from tests.learning.peers import grid_search, multiple_kernel_loop

PLANTED = {"MSA-P": ("aal_putamen", "aal_caudate"), "PSP": ("aal_putamen", "aal_thalamus")}
SHAPE = {"PSP": ("midbrain",), "MSA-P": ("putamen",), "MSA-C": ("pons",)}
ONLY = 'analyses = []\nvariants = {{features = "{}", prepare = "{}", learner = "{}"}}\n'
GRID = """[[variants]]
features = ["volumes", "dti", "volumes+dti"]
prepare = ["controls", "patients"]
learner = {}"""


def afresh(feature, size, *arguments):
    """Timed with nothing left from an earlier row."""
    shutil.rmtree(arguments[1] / ".work", ignore_errors=True)
    return timed(feature, size, *arguments)


def roster(scale, **sizes):
    return studies.people({name.replace("_", "-"): n * scale for name, n in sizes.items()}, seed=31)


def segovia(folder, scale):
    people = roster(scale, PD=39, MSA_P=24, PSP=24)
    start = studies.image_study(folder, people, ["imax"], PLANTED, effect=0.25, seed=31)
    size, binary = f"{len(people)} people", ("--contrast", "PD:MSA+PSP")
    paths = sorted(folder.glob("out/sub-*/pet/*.nii.gz"))
    y = (people.diagnosis != "PD").to_numpy(int)

    whole = studies.recipe(folder, "segovia2017", ONLY.format("pet-brain", "", "svm"))
    row = afresh(
        "whole-brain SVM from images, with report", size, *start, "--recipe", whole, *binary
    )
    row.peer, row.peer_seconds = (
        "nilearn Decoder, from 1 of 11 fits",
        11 * cpu_seconds(decoder, paths, y)[1],
    )
    yield row

    count = 1000 if scale == 1 else 0
    primary = studies.recipe(folder, "segovia2017", ONLY.format("pet-regions", "top5", "mkl"))
    row = afresh(
        f"segovia2017's primary variant, {count:,} permutations",
        size,
        *start,
        "--recipe",
        primary,
        *binary,
        "--permutations",
        count,
    )
    share = 1 if scale == 1 else 126
    row.peer = f"SVC loop, from {11_340 // share:,} fits"
    row.peer_seconds = svc_loop(paths, y, share) * share * (10 * (count + 1) + 1)
    yield row
    if scale == 1:
        yield afresh(
            "segovia2017, every variant, no permutations",
            size,
            *start,
            "--recipe",
            "segovia2017",
            "--permutations",
            0,
        )
        yield timed(
            "group, nothing to do", size, *start, "--recipe", "segovia2017", "--permutations", 0
        )


def decoder(paths, y):
    """The same nine values of C and ten inner folds, on every brain voxel."""
    import nibabel as nib
    from nilearn.decoding import Decoder

    grid = voxels.grid_of("imax")
    mask = nib.Nifti1Image(voxels.region_mask("brain", grid).astype(np.uint8), grid.affine)
    train = next(StratifiedKFold(10).split(y, y))[0]
    inner = list(StratifiedKFold(10).split(train, y[train]))
    model = Decoder(
        "svc",
        mask=mask,
        cv=inner,
        param_grid={"C": list(CS)},
        screening_percentile=2,
        scoring="accuracy",
    )
    with warnings.catch_warnings(action="ignore"):
        model.fit([str(paths[row]) for row in train], y[train])


def svc_loop(paths, y, share):
    """CPU-seconds for one outer fold of shuffled labels, once the regions are chosen."""
    regions = [
        voxels.VoxelRegion("imax", f"aal_{r}").columns
        for r in ("putamen", "caudate", "thalamus", "olfactory", "pallidum")
    ]
    X = np.array(
        [voxels.to_vector(load_image(p), "imax")[np.concatenate(regions)] for p in paths], float
    )
    groups, y = (
        np.repeat(range(5), list(map(len, regions))),
        np.random.default_rng(0).permutation(y),
    )
    train, test = next(StratifiedKFold(10).split(X, y))
    SVC().fit(X[:20, :2], np.arange(20) % 2)
    return cpu_seconds(
        multiple_kernel_loop, X[train], y[train], groups, X[test], simplex_grid(5, 0.1)[::share], CS
    )[1]


def chougar(folder, scale):
    people = roster(scale, HC=94, PD=119, PSP=51, MSA_P=35, MSA_C=23)
    people["cohort"] = np.where(np.arange(len(people)) % 9 < 5, "training", "replication")
    table = studies.measures(people, effect=1.5, channels=("anat", "dwi"), seed=32)
    start = (*studies.table_study(folder, people, table), "--test-cohort", "cohort=replication")
    quick = {"logistic": TunedLogistic(), "linear_svm": TunedSVC(), "rbf_svm": TunedSVC("rbf")}
    jobs = [("logistic and SVMs", quick, 50), ("forests", {"forest": TunedForest()}, 2)]
    if scale > 1:
        jobs = [("logistic", {"logistic": TunedLogistic()}, 50)]
    for title, learners, splits in jobs:
        text = f"validation.repeats = {splits}\n" + GRID.format(list(learners))
        what = (
            f"chougar2020's {title}: 8 contrasts x {6 * len(learners)} variants x {splits} splits"
        )
        own = studies.recipe(folder, "chougar2020", text)
        row = afresh(what, f"{len(people):,} people", *start, "--recipe", own)
        contrasts = load_recipe("chougar2020").options.contrasts[:: 7 if splits < 50 else 1]
        fits = [
            pipeline_seconds(learner, people, table, contrast)
            for learner in learners.values()
            for contrast in contrasts
        ]
        row.peer = f"GridSearchCV pipelines, from {len(fits)} fits"
        row.peer_seconds = np.mean(fits) * 8 * 6 * len(learners) * (splits + 1)
        yield row


def pipeline_seconds(learner, people, table, contrast):
    """One split's search, on as many columns as the three sets of features have on average."""
    y = np.array(Contrast.parse(contrast).codes(people.diagnosis))
    rows = np.flatnonzero((y >= 0) & (people.cohort == "training"))
    rows = np.delete(rows, slice(None, None, 5))
    pipeline = make_pipeline(StandardScaler(), grid_search(learner, 39))
    return cpu_seconds(pipeline.fit, table.iloc[rows, 2:41].to_numpy(), y[rows])[1]


def marquand(folder, scale):
    people = roster(scale, HC=19, PD=14, PSP=17, MSA_P=12, MSA_C=7)
    kinds = ["momentum", "jacobian", "modulated"]
    start = studies.image_study(
        folder, people, kinds[: 3 if scale == 1 else 1], SHAPE, 0.7, 33, "anat"
    )
    size = f"{len(people)} people"
    if scale == 1:
        yield afresh("marquand2013, whole", size, *start, "--recipe", "marquand2013")
    else:
        primary = studies.recipe(folder, "marquand2013", ONLY.format("momentum-motor", "", "gp"))
        yield afresh(
            "marquand2013's primary variant, one contrast",
            size,
            *start,
            "--recipe",
            primary,
            "--contrast",
            "PSP:PD:MSA",
        )


def multimodal(folder, scale):
    people = roster(scale, HC=60, PD=100, PSP=60, MSA_P=45, MSA_C=35)
    channels = ("anat", "dwi", "pet-DMFP", "spect-FPCIT")
    start = studies.table_study(folder, people, effect=0.7, channels=channels, seed=34)
    what = "every modality" if scale == 1 else "regional measures"
    if scale == 1:
        studies.image_study(folder, people, ["momentum"], SHAPE, 0.3, 34, "anat")
    size = f"{len(people):,} people"
    yield afresh(
        f"default group, {what}", size, *start, *(() if scale == 1 else ("--permutations", 0))
    )
    model = folder / "out/group/multimodal/PD-vs-MSA-vs-PSP/model"
    yield timed(
        "--model, one patient's page",
        size,
        *start,
        "--model",
        model,
        "--participant-label",
        "p0100",
    )


def run(scale=1):
    rows = []
    for study in (multimodal, chougar, marquand, segovia):
        with tempfile.TemporaryDirectory() as folder:
            rows += study(Path(folder), scale)
    return rows


if __name__ == "__main__":
    main(run)
