"""Brain masks for diffusion images."""

import numpy as np
from scipy import ndimage

from bids_app.core.images import Array, Grid, Image
from bids_app.imaging.resampling import smooth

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
    pieces, _ = ndimage.label(density(mask, grid, _BRIDGE_MM) > 0.7)
    core = pieces == 1 + np.argmax(np.bincount(pieces.ravel(), minlength=2)[1:])
    return np.asarray(ndimage.binary_fill_holes(mask & (density(core, grid, _BRIDGE_MM) > 0.03)))


def density(mask: Array, grid: Grid, fwhm: float) -> Array:
    """The share of each voxel's Gaussian neighbourhood that the mask fills."""
    return smooth(Image(mask.astype(np.float32), grid.affine), fwhm).data
