"""Morphology on the 1 mm grid, where a voxel is a millimetre."""

import numpy as np
from scipy import ndimage

from bids_app.core.images import Array


def distance_to(mask: Array) -> Array:
    return ndimage.distance_transform_edt(~mask).astype(np.float32)


def signed_distance(mask: Array) -> Array:
    """Millimetres from the mask's surface, negative inside."""
    return np.where(mask, 0.5 - distance_to(~mask), distance_to(mask) - 0.5)


def closed(mask: Array, radius: float) -> Array:
    """The mask with every hollow filled that a ball of this radius cannot enter."""
    return distance_to(distance_to(mask) > radius) > radius


def largest(mask: Array) -> Array:
    pieces, _ = ndimage.label(mask)
    return pieces == 1 + np.bincount(pieces.ravel())[1:].argmax()


def nearest(labels: Array, known: Array) -> Array:
    """At every voxel, the label of the nearest known voxel."""
    index = ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True)
    return labels[tuple(index)]


def ramp(values: Array, zero: float, one: float) -> Array:
    """0 at `zero`, 1 at `one`, and linear between them."""
    return np.clip((values - zero) / (one - zero), 0, 1).astype(np.float32)


def blur(values: Array, sigma: float) -> Array:
    return ndimage.gaussian_filter(values.astype(np.float32), sigma, mode="nearest")


def symmetrised(values: Array) -> Array:
    return (values + values[::-1]) / 2
