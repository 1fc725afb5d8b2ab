"""A copy of a scan that is quick and safe to sample at a given resolution."""

import numpy as np

from bids_app.core.images import Array, Grid, Image
from bids_app.imaging.separable import lanczos, regrid


def _soft_sinc(distance: Array) -> Array:
    """Stops a little short of the finest detail that voxels can hold, which is mostly aliased."""
    return lanczos(distance / 1.3)


def band_limited(image: Image, resolution: float) -> Image:
    """A 3D image with no detail under `resolution` mm, in voxels two thirds of that size.

    Windowed-sinc resampling along the scan's own axes makes later trilinear sampling nearly
    independent of where the voxels fell. A rim of NaN marks the end of the field of view.
    """
    source = image.grid
    steps = resolution / 1.5 / source.spacing
    shape = tuple(int(n) for n in np.ceil(np.array(source.shape) / steps))
    affine = np.diag([*steps, 1.0])
    affine[:3, 3] = (steps - 1) / 2
    target = Grid(shape, source.affine @ affine)
    missing = np.isnan(image.data)
    data = regrid(np.where(missing, 0, image.data), source, target, _soft_sinc, resolution)
    if missing.any():
        data[regrid(missing, source, target) > 0.3] = np.nan
    shift = np.eye(4)
    shift[:3, 3] = -1
    return Image(np.pad(data, 1, constant_values=np.nan), target.affine @ shift)
