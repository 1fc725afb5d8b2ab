"""Paint values on the template, region by region."""

from functools import cache

import numpy as np
from scipy import sparse

from bids_app import reference
from bids_app.core.images import Array, Grid, Image
from bids_app.imaging.resampling import label_fractions, sample


def by_region(values: dict[str, float], otherwise: float = 0.0) -> Array:
    """A value for each of our labels, from one for each region's name."""
    return np.array(
        [values.get(name, otherwise) for name, _ in reference.regions().regions.values()]
    )


def paint_regions(values: Array, on: Grid) -> Array:
    """Each voxel's sum over labels of its share of the label times the label's value."""
    return (_fractions(on) @ values.astype(np.float32)).reshape(on.shape)


def paint_tissues(values: dict[str, float], on: Grid) -> Array:
    weights = np.array([values.get(name, 0) for name in reference.TISSUES], dtype=np.float32)
    return (reference.tissues(on).data.reshape(-1, len(weights)) @ weights).reshape(on.shape)


def read_at(image: Image, points: Array) -> Array:
    """Values at (n, 3) template points. The edge continues outwards, which lengthens the neck."""
    voxels = (points - image.affine[:3, 3]) / image.affine[0, 0]
    return sample(image.data, np.clip(voxels, 0, np.array(image.grid.shape) - 1, out=voxels))


@cache
def _fractions(on: Grid) -> sparse.csc_array:
    return label_fractions(reference.regions(), on).T.astype(np.float32)
