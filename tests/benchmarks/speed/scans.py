"""A 1 mm T1w scan from file to every output, and with --peer, ANTsPy on the same scan.

The peer takes several minutes. Both carry the same atlas to the scan, and are scored against the
scan's FreeSurfer labels.
"""

import os
import resource
import sys
import tempfile
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np

from bids_app import reference
from bids_app.core.images import Atlas, Image
from bids_app.dataset.images import load_image
from bids_app.dataset.output_images import write_image, write_map
from bids_app.features import shape_template
from bids_app.features.anatomy import Structural, measure_structural
from bids_app.imaging.resampling import resample
from bids_app.imaging.smoothing import coarsen
from bids_app.reports.overlays import draw_overlay
from tests import heads
from tests.benchmarks.timing import Row, cpu_seconds, main

FREESURFER = ((12, 51), (11, 50), (13, 52), (10, 49), (14,), (15,), (16,), (7, 46))
OTHERS = (
    "freesurfer/7.2/mri/norm.mgz",
    "scans/sub-xa30/anat/sub-xa30_T1w.nii.gz",
    "scans/sub-forrest/anat/sub-forrest_T1w.nii.gz",
)


def ours(image, folder):
    found = measure_structural(Structural(load_image(image)))
    assert not found.failure, found.failure
    for kind, item in found.maps.items():
        write_map(folder / kind, item, {})
    for overlay in found.overlays:
        draw_overlay(overlay)
    return found


def peer(scan, folder):
    """ANTsPy's defaults for N4, a three-class Atropos and SyN. Returns the atlas on the scan."""
    os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"
    import ants

    def converted(image):
        path = folder / "ants.nii"
        nib.save(nib.Nifti1Image(image.data.astype(np.float32), image.affine), path)
        return ants.image_read(str(path))

    regions = reference.regions()
    image, template, labels = map(converted, (scan, reference.head(), regions.labels))

    def pipeline():
        corrected = ants.n4_bias_field_correction(image)
        ants.atropos(corrected, ants.get_mask(corrected), i="kmeans[3]", m="[0.2,1x1x1]")
        warp = ants.registration(template, corrected, "SyN", outprefix=str(folder / "ants"))
        return ants.apply_transforms(
            image, labels, warp["invtransforms"], "nearestNeighbor", whichtoinvert=[True, False]
        )

    moved, seconds = cpu_seconds(pipeline)
    return Atlas("ants", Image(moved.numpy().astype(int), scan.affine), regions.regions), seconds


def dice(atlas, truth):
    labels = resample(truth, atlas.labels.grid, order=0).data
    return np.mean(heads.overlaps(atlas, labels, FREESURFER))


def other_scan(name, folder):
    found, seconds = cpu_seconds(ours, Path(os.environ["PARKDX_TEST_DATA"], name), folder)
    return Row("T1w to every output", name, seconds, note=f"fit {found.quality['fit']:.2f}")


def run(scale=1, with_peer=False):
    source = Path(os.environ["PARKDX_TEST_DATA"], "freesurfer/5.1/mri")
    scan, truth = load_image(source / "orig.mgz"), load_image(source / "aparc+aseg.mgz")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        coarse = write_image(folder / "coarse.nii.gz", coarsen(scan, 2.5, 2.5)[0])
        _, first = cpu_seconds(ours, source / "orig.mgz", folder)
        found, seconds = cpu_seconds(ours, source / "orig.mgz", folder)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        note = f"Dice {dice(found.anatomy().atlas, truth):.3f}; peak {peak:.2f} GB"
        row = Row("T1w to every output", "1 mm, 256^3", seconds, note=note)
        ours(coarse, folder)
        _, quick = cpu_seconds(ours, coarse, folder)
        others = [other_scan(name, folder) for name in OTHERS]
        if with_peer:
            atlas, row.peer_seconds = peer(scan, folder)
            row.peer = "ANTsPy N4 + Atropos + SyN"
            row.note += f"; peer's Dice {dice(atlas, truth):.3f}"
    people = [{kind: item.image for kind, item in found.maps.items()}] * 3 * scale
    template, building = cpu_seconds(shape_template.build, people)
    _, registering = cpu_seconds(lambda: [shape_template.register(p, template) for p in people])
    each = f"{(building + registering) / len(people):.2f} CPU-s a person"
    return [
        row,
        Row("the same, first in its process", "1 mm, 256^3", first),
        Row("T1w to every output", "2.5 mm", quick),
        *others,
        Row("study template: build, register", f"{len(people)}", building + registering, note=each),
    ]


if __name__ == "__main__":
    if with_peer := "--peer" in sys.argv:
        sys.argv.remove("--peer")
    main(partial(run, with_peer=with_peer))
