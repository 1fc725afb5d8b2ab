"""Filtering and regridding between grids with parallel axes, as one matrix product per axis."""

from collections.abc import Callable, Sequence

import numpy as np

from bids_app.core.images import Array, Grid

Kernel = Callable[[Array], Array]


def along_axes(data: Array, matrices: Sequence[Array]) -> Array:
    """Apply one (new, old) matrix to each of the last three axes."""
    x, y, z = matrices
    *channels, nx, ny, nz = data.shape
    if len(x) > nx:  # the last axis is the slowest, so it goes where the array is smallest
        data = y @ (data.reshape(-1, nz) @ z.T).reshape(-1, ny, len(z))
        data = x @ data.reshape(-1, nx, len(y) * len(z))
    else:
        data = y @ (x @ data.reshape(-1, nx, ny * nz)).reshape(-1, ny, nz)
        data = data.reshape(-1, nz) @ z.T
    return data.reshape(*channels, len(x), len(y), len(z))


def tent(distance: Array) -> Array:
    return np.maximum(1 - abs(distance), 0)


def lanczos(distance: Array) -> Array:
    return np.sinc(distance) * np.sinc(distance / 3) * (abs(distance) < 3)


def gaussian(distance: Array) -> Array:
    return np.exp(-0.5 * distance**2) * (abs(distance) < 4)


def regrid(
    data: Array, source: Grid, target: Grid, kernel: Kernel = tent, width: float | None = None
) -> Array:
    """Weighted means of (..., x, y, z) data round the target's voxels, as float32.

    The kernel's unit is `width` mm, or else the coarser of the two spacings, so the default
    interpolates linearly on the way up and averages on the way down.
    """
    to_source = np.linalg.inv(source.affine) @ target.affine
    matrices = []
    for axis, (old, new) in enumerate(zip(source.shape, target.shape, strict=True)):
        step, start = to_source[axis, axis], to_source[axis, 3]
        unit = max(step if width is None else width / source.spacing[axis], 1)
        centres = np.clip(start + step * np.arange(new), 0, old - 1)
        weights = kernel((centres[:, None] - np.arange(old)) / unit)
        matrices.append((weights / weights.sum(axis=1, keepdims=True)).astype(np.float32))
    return along_axes(data.astype(np.float32, copy=False), matrices)
