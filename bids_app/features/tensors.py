"""From a diffusion series to maps of FA and diffusivity."""

from dataclasses import dataclass, field

import numpy as np
from nibabel.affines import apply_affine

from bids_app.core.errors import Refusal
from bids_app.core.images import Array, Image
from bids_app.imaging.masks import brain_mask
from bids_app.imaging.motion import (
    displacements,
    estimate_motion,
    mean_aligned,
    rotate_directions,
    undo_motion,
)

UNITS = {"fa": "1", "md": "mm2/s", "ad": "mm2/s", "rd": "mm2/s"}
TYPICAL_MD = (0.2e-3, 2e-3)
_FREE_WATER_AT_MOST = 5e-3


@dataclass(frozen=True)
class Series:
    """3D volumes on one grid, with b-values (0 if unweighted) and (n, 3) RAS unit directions.

    aligned: motion and eddy currents have been corrected upstream.
    """

    name: str
    volumes: list[Image]
    bvals: Array
    directions: Array
    aligned: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Tensors:
    """Maps on one grid, named as in `UNITS`: "fa" and "md" at least.

    They are 0 outside the brain, and NaN where the scan says nothing.
    standard: they were warped to a template upstream. method: the upstream model, if any.
    """

    maps: dict[str, Image]
    standard: bool = False
    method: dict[str, str] = field(default_factory=dict)
    quality: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def fit_tensors(series: Series) -> Tensors:
    """Align the volumes if need be, and fit a tensor to each voxel of the brain."""
    volumes, bvals, directions = series.volumes, series.bvals, series.directions
    affine = volumes[0].affine
    brain = brain_mask(*(_mean(volumes, chosen) for chosen in (bvals == 0, bvals > 0)))
    _check_weighting(series, brain)
    quality = {"b_value": float(bvals.max()), "directions": float((bvals > 0).sum())}
    if series.aligned:
        signal = np.stack([volume.data[brain] for volume in volumes], axis=1)
    else:
        matrices = estimate_motion(volumes, bvals, directions, brain)
        directions = rotate_directions(directions, matrices)
        weighted = mean_aligned([volumes[n] for n in np.flatnonzero(bvals)], matrices[bvals > 0])
        brain = brain_mask(volumes[np.argmin(bvals)], weighted)
        signal = undo_motion(volumes, matrices, brain)
        moved = displacements(matrices, apply_affine(affine, np.argwhere(brain)[::20]))
        quality |= {"mean_motion_mm": float(moved.mean()), "max_motion_mm": float(moved.max())}
    maps = {}
    for name, values in _scalars(signal, bvals, directions).items():
        maps[name] = Image(np.zeros(brain.shape, np.float32), affine)
        maps[name].data[brain] = values
    note = f"Tensors were fitted to {len(bvals)} volumes, with b up to {bvals.max():.0f} s/mm2."
    return Tensors(maps, quality=quality, notes=[*series.notes, note])


def _mean(volumes: list[Image], chosen: Array) -> Image:
    total = sum(volumes[n].data for n in np.flatnonzero(chosen))
    return Image(total / np.float32(chosen.sum()), volumes[0].affine)


def _check_weighting(series: Series, brain: Array) -> None:
    """Each volume must be about as dark as its b-value says, or the tables are another scan's."""
    if not brain.any():
        raise Refusal(f"{series.name}: no brain was found in it. Convert it again.")
    levels = np.array([np.nan_to_num(volume.data[brain]).mean() for volume in series.volumes])
    losses = -np.log(np.maximum(levels / levels.max(), 1e-9))
    least = np.where(series.bvals >= 500, TYPICAL_MD[0] * series.bvals, 0)
    wrong = (losses < least) | (losses > 0.35 + 1.5 * TYPICAL_MD[1] * series.bvals)
    if wrong.any():
        raise Refusal(
            f"{series.name}: {wrong.sum()} of its volumes are too bright or too dark for their "
            "b-values. Check that the .bval file is this scan's, in s/mm2, and that no volume "
            "is blank."
        )


def _scalars(signal: Array, bvals: Array, directions: Array) -> dict[str, Array]:
    """dipy's weighted least squares on (voxels, n) signal; NaN where any volume is missing."""
    from dipy.core.gradients import gradient_table
    from dipy.reconst.dti import TensorModel

    usable = np.isfinite(signal).all(axis=1) & (signal[:, bvals == 0].mean(axis=1) > 0)
    scaled = signal[usable] / signal[usable][:, bvals == 0].mean(axis=1, keepdims=True)
    # A value at or below zero has no logarithm; nothing diffuses faster than free water.
    scaled = np.maximum(scaled, np.maximum(0.5 * np.exp(-_FREE_WATER_AT_MOST * bvals), 2e-3))
    fit = TensorModel(gradient_table(bvals, bvecs=directions)).fit(scaled)
    scalars = {name: np.full(len(signal), np.nan) for name in UNITS}
    for name, values in scalars.items():
        values[usable] = getattr(fit, name)
    return scalars
