"""Cut a box out of an image, and put it back."""

import numpy as np
from nibabel.affines import apply_affine

from bids_app.core.images import Array, Grid, Image


def crop(image: Image, points: Array, margin: float) -> Image:
    """The part of an image within `margin` mm of the box round some world points."""
    voxels = apply_affine(np.linalg.inv(image.affine), points)
    room = margin / image.grid.spacing
    first = np.maximum(np.floor(voxels.min(axis=0) - room), 0).astype(int)
    last = np.ceil(voxels.max(axis=0) + room).astype(int)
    return cropped(image, tuple(map(slice, first, last + 1)))


def cropped(image: Image, box: tuple[slice, ...]) -> Image:
    affine = image.affine.copy()
    affine[:3, 3] = apply_affine(image.affine, [edge.start for edge in box])
    return Image(image.data[box], affine)


def uncropped(data: Array, box: tuple[slice, ...], grid: Grid) -> Image:
    whole = np.zeros(grid.shape, data.dtype)
    whole[box] = data
    return Image(whole, grid.affine)
