"""Masks: growing, shrinking and cleaning them, and finding the brain in a diffusion image."""

import numpy as np
from scipy import ndimage

from bids_app.core.images import Array, Grid, Image
from bids_app.imaging.smoothing import smooth

_BRIDGE_MM = 10.0


def brain_mask(unweighted: Image, weighted: Image) -> Array:
    """Brain and CSF, from the mean b = 0 and the mean diffusion-weighted image.

    In their product the scalp is dark and CSF is not. Its fourth root evens out the shading of
    a many-channel coil enough for one threshold.
    """
    from dipy.segment.threshold import otsu

    product = (
        np.nan_to_num(unweighted.data).clip(0) ** 0.25
        * np.nan_to_num(weighted.data).clip(0) ** 0.25
    )
    return largest_body(product > otsu(product), unweighted.grid)


def largest_body(mask: Array, grid: Grid) -> Array:
    """The largest thick piece of a mask, with its holes filled and thin bridges cut."""
    core = largest_part(density(mask, grid, _BRIDGE_MM) > 0.7)
    return np.asarray(ndimage.binary_fill_holes(mask & (density(core, grid, _BRIDGE_MM) > 0.03)))


def density(mask: Array, grid: Grid, fwhm: float) -> Array:
    """The share of each voxel's Gaussian neighbourhood that the mask fills."""
    return smooth(Image(mask.astype(np.float32), grid.affine), fwhm).data


def grow(mask: Array) -> Array:
    """Dilate by a 3 x 3 x 3 block."""
    for axis in range(3):
        before, mask = np.moveaxis(mask, axis, 0), mask.copy()
        after = np.moveaxis(mask, axis, 0)
        after[1:] |= before[:-1]
        after[:-1] |= before[1:]
    return mask


def shrink(mask: Array) -> Array:
    return ~grow(np.pad(~mask, 1, constant_values=True))[1:-1, 1:-1, 1:-1]


def largest_part(mask: Array) -> Array:
    parts, _ = ndimage.label(mask)
    return np.asarray(parts == 1 + np.bincount(parts[mask], minlength=2)[1:].argmax())
