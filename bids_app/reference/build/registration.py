"""Non-linear fits of a neighbouring space to the template."""

from collections.abc import Iterable

import numpy as np
from dipy.align.imwarp import SymmetricDiffeomorphicRegistration
from dipy.align.metrics import CCMetric
from scipy import ndimage

from bids_app.core.images import Array, Grid, Image
from bids_app.reference.build.shapes import blur
from bids_app.reference.build.sources import GRID
from bids_app.reference.grids import average_onto, grid


def fit(template: Array, moving: Array, spacing: float, iterations: list[int]) -> Image:
    """SyN: the (x, y, z, 3) millimetres to add to a template point to find it in `moving`."""
    on = grid(spacing)
    fixed, other = (average_onto(Image(data, GRID.affine), on) for data in (template, moving))
    metric = CCMetric(3, sigma_diff=4 / spacing, radius=3)
    syn = SymmetricDiffeomorphicRegistration(metric, level_iters=iterations, inv_iter=5)
    syn.verbosity = 0
    mapping = syn.optimize(fixed, other, static_grid2world=on.affine, moving_grid2world=on.affine)
    return Image(np.asarray(mapping.get_forward_field()), on.affine)


def warped_labels(labels: Array, field: Image) -> Array:
    shifts = np.stack(_onto(np.moveaxis(field.data, -1, 0), field.affine, GRID))
    return ndimage.map_coordinates(labels, np.indices(GRID.shape, np.float32) + shifts, order=0)


def condensed(field: Image, sigma: float) -> Image:
    """A field smoothed by `sigma` millimetres, on the 4 mm grid that is packaged."""
    on = grid(4.0)
    smooth = [blur(axis, sigma / field.grid.spacing[0]) for axis in np.moveaxis(field.data, -1, 0)]
    return Image(np.stack(_onto(smooth, field.affine, on), axis=-1), on.affine)


def _onto(axes: Iterable[Array], affine: Array, on: Grid) -> list[Array]:
    to_field = np.linalg.inv(affine) @ on.affine
    return [
        ndimage.affine_transform(axis, to_field, output_shape=on.shape, order=1, mode="nearest")
        for axis in axes
    ]
