"""Voxel-wise t maps between classes, and against controls."""

from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

from bids_app import reference
from bids_app.core.files import digest
from bids_app.core.labels import CONTROL, Contrast
from bids_app.core.tasks import Task
from bids_app.dataset import archive
from bids_app.dataset.images import load_image
from bids_app.evaluation import voxelwise
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.results import RecipeResult
from bids_app.evaluation.voxels import BRAIN, components_of, region_mask
from bids_app.group.running import Bench

_CLUSTER_FWHM, _CLUSTER_P = 8.0, 0.001
Pairs = dict[str, tuple[list[str], list[str]]]


def add_cluster_maps(result: RecipeResult, bench: Bench) -> None:
    """Between the classes of each two-class contrast or, with none, every pair of the first's."""
    contrasts = [entry.contrast for entry in result.contrasts]
    pairs = {
        f"{one} minus {other}": (first, second)
        for contrast in [c for c in contrasts if len(c.pools) == 2] or contrasts[:1]
        for (one, first), (other, second) in combinations(_pools(contrast, result.cohort), 2)
    }
    _t_maps(result, pairs, bench, _CLUSTER_FWHM, with_clusters=True)


def add_control_maps(result: RecipeResult, bench: Bench) -> None:
    pairs = {
        f"{name} minus {CONTROL}": (pool, [CONTROL])
        for entry in result.contrasts
        for name, pool in _pools(entry.contrast, result.cohort)
        if CONTROL not in pool
    }
    _t_maps(result, pairs, bench, 0.0, with_clusters=False)


def _pools(contrast: Contrast, cohort: Cohort) -> list[tuple[str, list[str]]]:
    """Each class, with the cohort's labels that belong to it."""
    labels = sorted(set(cohort.labels.tolist()))
    codes = dict(zip(labels, contrast.codes(labels), strict=True))
    return [
        (name, [label for label in labels if codes[label] == code])
        for code, name in enumerate(contrast.classes)
    ]


def _t_maps(
    result: RecipeResult, pairs: Pairs, bench: Bench, fwhm: float, with_clusters: bool
) -> None:
    """Of the primary variant's first map, over training participants, in the packaged template."""
    cohort, block = result.cohort, result.contrasts[0].primary.experiment.blocks[0]
    if not block.voxels:
        return
    kind = block.voxels.kind
    rows = np.flatnonzero(cohort.has_map(block.channel, kind) & ~cohort.tested & ~cohort.spare)
    counts = Counter(cohort.labels[rows].tolist())
    pairs = {
        title: ([x for x in first if counts[x]], [x for x in second if counts[x]])
        for title, (first, second) in pairs.items()
        if min(sum(counts[x] for x in pool) for pool in (first, second)) > 1
    }
    used = {label for pair in pairs.values() for pool in pair for label in pool}
    people = [
        (cohort.maps[block.channel][r][kind], str(cohort.labels[r]))
        for r in rows
        if cohort.labels[r] in used
    ]
    if not pairs:
        return
    arguments = (people, pairs, fwhm)
    name = f"t-{digest(bench.warehouse.state(block.channel), arguments)}.npz"
    task = Task(bench.work_dir / "results" / name, _compute_t_maps, arguments)
    bench.runner([task], f"{bench.title}, t maps")
    for title, (t, freedom) in archive.load(task.output).items():
        freedoms = components_of(freedom, kind)
        for component, one in components_of(t, kind).items():
            key, dof = f"{title}, {block.channel} {component}", freedoms[component]
            result.t_maps[key] = one
            if with_clusters:
                clusters = voxelwise.clusters(one, dof, _CLUSTER_P, reference.aal())
                result.tables[f"Clusters: {title}, {component}"] = clusters
                result.thresholds[key] = float(-stdtrit(np.nanmax(dof.data, initial=1), _CLUSTER_P))


def _compute_t_maps(output: Path, people: list[tuple[str, str]], pairs: Pairs, fwhm: float) -> None:
    images = (load_image(Path(path)) for path, _ in people)
    groups = voxelwise.two_sample_t(images, [label for _, label in people], fwhm=fwhm)
    maps = {title: groups.t(first, second) for title, (first, second) in pairs.items()}
    for t, _ in maps.values():
        t.data[~region_mask(BRAIN, t.grid)] = np.nan
    archive.save(output, maps)
