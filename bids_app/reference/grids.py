"""The template's boxes, and how its 1 mm images are carried onto other grids."""

from functools import cache

import numpy as np

from bids_app.core.images import Array, Grid, Image

_BRAIN_BOX = ((-78, 78), (-114, 78), (-78, 90))
_HEAD_BOX = ((-102, 102), (-132, 102), (-78, 114))


@cache
def grid(spacing: float) -> Grid:
    """The box round the intracranial space, with a voxel centred on the origin."""
    return _box(_BRAIN_BOX, spacing)


@cache
def head_grid(spacing: float) -> Grid:
    """The box round the whole head, with air on every side but the neck."""
    return _box(_HEAD_BOX, spacing)


def _box(bounds: tuple[tuple[int, int], ...], spacing: float) -> Grid:
    first, last = np.array(bounds).T / spacing
    first, last = np.floor(first + 1e-6), np.ceil(last - 1e-6)
    affine = np.diag([spacing, spacing, spacing, 1.0])
    affine[:3, 3] = first * spacing
    affine.flags.writeable = False
    return Grid(tuple(int(n) for n in last - first + 1), affine)


def average_onto(image: Image, on: Grid) -> Array:
    """Each voxel's mean of a 1 mm image, as float32. The image's edge continues outwards."""
    to_source = np.linalg.inv(image.affine) @ on.affine
    steps = np.diag(to_source)[:3]
    if not np.allclose(to_source[:3, :3], np.diag(steps)):
        return _average_obliquely(image, on, to_source)
    axes = zip(steps, to_source[:3, 3], on.shape, image.data.shape, strict=True)
    x, y, z = (
        _overlaps(start + step * np.arange(count), max(abs(step), 1), length)
        for step, start, count, length in axes
    )
    return np.tensordot(x, [y @ plane.astype(np.float32) @ z.T for plane in image.data], 1)


def _overlaps(centres: Array, width: float, length: int) -> Array:
    """(centres, length): the share of each interval that lies in each unit cell."""
    edges = np.r_[-np.inf, np.arange(length - 1) + 0.5, np.inf]
    below = np.clip((edges - centres[:, None]) / width + 0.5, 0, 1)
    return np.diff(below, axis=1).astype(np.float32)


def _average_obliquely(image: Image, on: Grid, to_source: Array) -> Array:
    from scipy import ndimage

    box_variance = ((to_source[:3, :3] ** 2).sum(axis=1) - 1).clip(0) / 12
    smoothed = ndimage.gaussian_filter(image.data, np.sqrt(box_variance), output=np.float32)
    return ndimage.affine_transform(
        smoothed, to_source, output_shape=on.shape, order=1, mode="nearest"
    )


def labels_onto(image: Image, on: Grid) -> Array:
    """The label at each voxel's centre, from an image whose voxels lie on whole millimetres.

    Rounding in world space settles ties alike on the left and the right.
    """
    i, j, k = np.ogrid[: on.shape[0], : on.shape[1], : on.shape[2]]
    padded = np.pad(image.data, 1)
    indices = []
    for row, origin, length in zip(on.affine, image.affine[:3, 3], padded.shape, strict=False):
        world = row[3] + sum(w * n for w, n in zip(row, (i, j, k), strict=False) if w)
        indices.append((np.rint(world) - origin + 1).clip(0, length - 1).astype(np.intp))
    return padded[tuple(indices)]
