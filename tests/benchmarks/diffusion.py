"""Upstream volumes and diffusion: speed beside dipy, and accuracy on phantoms and real scans."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine

from bids_app.core.extraction import Context
from bids_app.core.images import Image
from bids_app.core.settings import ParticipantOptions
from bids_app.dataset import diffusion as diffusion_files
from bids_app.dataset import volumes as volume_files
from bids_app.dataset.diffusion_images import read_maps
from bids_app.dataset.layout import Index, find_datasets
from bids_app.features import diffusion, volumes
from bids_app.features.tensors import fit_tensors
from bids_app.imaging.masks import brain_mask
from bids_app.imaging.motion import displacements, estimate_motion, undo_motion
from bids_app.imaging.resampling import resample
from tests import diffusion_phantom as phantom
from tests.benchmarks.timing import Row, cpu_seconds, main
from tests.freesurfer_files import aparc_text, aseg_text, brainstem_text, write

PEER_VOLUMES = 2
BESIDE_CSF = ("caudate", "thalamus", "midbrain", "pons", "cerebellar_white_matter")


def measure_all(root, find, measure):
    options = ParticipantOptions()
    index = Index(find_datasets(root, options))
    sources = [source for label in index.labels for source in find(index.person(label), options)]
    return [found for source in sources for found in measure(source, Context())]


def stats_files(root, people):
    for number in range(people):
        folder = root / f"sub-{number}"
        write(folder / "stats/aseg.stats", "#\n" * 70 + aseg_text(dict.fromkeys(range(4, 49), 9)))
        write(folder / "mri/brainstemSsVolumes.v13.txt", brainstem_text())
        for hemi in ("lh", "rh"):
            write(folder / f"stats/{hemi}.aparc.stats", aparc_text(hemi))
    found, seconds = cpu_seconds(measure_all, root, volume_files.find, volumes.measure)
    return Row("find and read stats files", f"{len(found)} people", seconds)


def motion_error(scan, truth):
    """Mean distances (mm) from the truth, before and after; with the matrices and the points."""
    brain = brain_mask(*scan.volumes[:2])
    points = apply_affine(scan.volumes[0].affine, np.argwhere(brain)[::20])
    found = estimate_motion(scan.volumes, scan.bvals, scan.directions, brain)
    errors = (displacements(m[1:], points).mean() for m in (truth, np.linalg.inv(truth) @ found))
    return *errors, points


def dipy_peer(scan, truth, points):
    """dipy's motion correction on a sample of volumes, and its tensor fit; seconds and error."""
    import nibabel as nib
    from dipy.align import motion_correction
    from dipy.core.gradients import gradient_table
    from dipy.reconst.dti import TensorModel

    data, few = np.stack([volume.data for volume in scan.volumes], axis=-1), PEER_VOLUMES + 1
    image = nib.Nifti1Image(data[..., :few], scan.volumes[0].affine)
    table = gradient_table(scan.bvals[:few], bvecs=scan.directions[:few])
    (_, matrices), aligning = cpu_seconds(motion_correction, image, table)
    model = TensorModel(gradient_table(scan.bvals, bvecs=scan.directions))
    _, fitting = cpu_seconds(model.fit, data, mask=brain_mask(*scan.volumes[:2]))
    errors = displacements(np.linalg.inv(truth[:few]) @ np.moveaxis(matrices, 2, 0), points)
    return aligning * (len(scan.bvals) - 1) / PEER_VOLUMES + fitting, errors[1:].mean()


def raw_series(root, spacing, count, peer=False):
    """From the file to the features, on a moving head with enlarged ventricles."""
    head, raised = (
        phantom.head(5.0),
        {(phantom.PEDUNCLE, "L"): 1.4, ("posterior_putamen", "R"): 1.4},
    )
    moves = phantom.movements(phantom.scheme(count)[1], phantom.centre_of(head), seed=7)
    scan = phantom.series(head, spacing, count, raised=raised, moves=moves, seed=7)
    phantom.write_series(root / "sub-01/dwi/sub-01_dwi", scan)
    if not peer:  # the first scan of a batch loads the template and the compiled code
        measure_all(root, diffusion_files.find, diffusion.measure)
    (found,), seconds = cpu_seconds(measure_all, root, diffusion_files.find, diffusion.measure)
    before, after, points = motion_error(scan, moves)

    def excess(region, side="both"):
        return phantom.values(found)[region, side, "md"] / phantom.TISSUES[region][1] - 1

    note = (
        f"simulated: motion {before:.2f} -> {after:.2f} mm; MD beside CSF at worst "
        f"{max(map(excess, BESIDE_CSF), key=abs):+.1%}; planted +40% read as "
        f"{excess('posterior_putamen', 'R'):+.0%} (putamen), {excess(phantom.PEDUNCLE, 'L'):+.0%} "
        f"(peduncle; other side {excess(phantom.PEDUNCLE, 'R'):+.0%})"
    )
    row = Row("raw DWI to features", f"{spacing:g} mm, {count} directions", seconds, note=note)
    if peer:
        row.peer = f"dipy motion correction ({PEER_VOLUMES} volumes, extrapolated) + fit"
        row.peer_seconds, error = dipy_peer(scan, moves, points)
        row.note += f"; dipy leaves {error:.2f} mm"
    return row


def still_series(b):
    scan = phantom.series(phantom.head(), 3.0, 20, b=b, seed=8)
    (_, invented, _), seconds = cpu_seconds(motion_error, scan, np.array([np.eye(4)] * 21))
    note = f"simulated: {invented:.2f} mm invented"
    return Row("align a still series", f"3 mm, 20 directions, b={b}", seconds, note=note)


def real_scan(data):
    options = ParticipantOptions()
    person = Index(find_datasets(data / "scans", options)).person("xa30")
    scan = diffusion_files.find(person, options)[0].read()
    ours, seconds = cpu_seconds(fit_tensors, replace(scan, aligned=True))
    paths = {
        "fa": data / "scanner-maps/xa30_FA.nii.gz",
        "md": data / "scanner-maps/xa30_ADC.nii.gz",
    }
    theirs = read_maps(paths, False, {}).maps
    fa, md = (resample(ours.maps[kind], theirs[kind].grid, order=0).data for kind in paths)
    both = (md > 0) & (theirs["md"].data > 0)
    correlation = np.corrcoef(fa[both], theirs["fa"].data[both])[0, 1]
    difference = np.median(md[both]) / np.median(theirs["md"].data[both]) - 1
    note = f"against the scanner's maps: FA r = {correlation:.3f}, median MD {difference:+.2%}"
    return [Row("tensor fit, alignment off", "xa30", seconds, note=note), real_moved(scan)]


def real_moved(scan):
    """The scan's own distortion is unknown, so compare its fits with and without added motion."""
    grid, brain = scan.volumes[0].grid, brain_mask(*scan.volumes[:2])
    points = apply_affine(grid.affine, np.argwhere(brain)[::20])
    moves = phantom.movements(scan.directions, points.mean(axis=0), seed=9)
    moved = undo_motion(scan.volumes, np.linalg.inv(moves), np.ones(grid.shape, bool)).T
    moved = [Image(np.nan_to_num(row).reshape(grid.shape), grid.affine) for row in moved]
    own = estimate_motion(scan.volumes, scan.bvals, scan.directions, brain)
    (_, after, _), seconds = cpu_seconds(motion_error, replace(scan, volumes=moved), moves @ own)
    note = f"injected motion {displacements(moves[1:], points).mean():.2f} -> {after:.2f} mm"
    return Row("align a real series", "xa30", seconds, note=note)


def run(scale=1):
    """Scale multiplies the people with stats files. A diffusion scan has no larger size."""
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            stats_files(Path(folder, "stats"), 1000 * scale),
            raw_series(Path(folder, "coarse"), 4.0, 12),
            raw_series(Path(folder, "fine"), 2.0, 64, peer=True),
            still_series(1000),
            still_series(2500),
        ]
    data = os.environ.get("PARKDX_TEST_DATA")
    return rows + (real_scan(Path(data)) if data else [])


if __name__ == "__main__":
    main(run)
