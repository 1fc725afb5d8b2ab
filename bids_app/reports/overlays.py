"""A scan under region outlines, to show whether they fit."""

import numpy as np

from bids_app.core.extraction import Overlay
from bids_app.core.images import Array, Image
from bids_app.imaging.resampling import resample
from bids_app.reports.slices import View, colour, side_by_side

_OUTLINE = (70, 220, 255)
_MISSING = (45, 50, 70)


def draw_overlay(overlay: Overlay) -> bytes:
    """A JPEG of two axial slices, a coronal and a sagittal one."""
    (x, y, z), (mid_x, mid_y, mid_z) = overlay.centre, _middle(overlay.image)
    views = [
        View(0, 1, (mid_x, mid_y, z)),
        View(0, 1, (mid_x, mid_y, z - 20)),
        View(0, 2, (mid_x, y, mid_z)),
        View(1, 2, (x, mid_y, mid_z)),
    ]
    slices = [resample(overlay.image, view.grid).data[0] for view in views]
    seen = np.concatenate([values[np.isfinite(values)] for values in slices] + [np.zeros(1)])
    top = float(np.quantile(seen, 0.998)) or 1.0
    panels = []
    for values, view in zip(slices, views, strict=True):
        pixels = colour(values / top, overlay.colours)
        pixels[np.isnan(values)] = _MISSING
        if overlay.outlines is not None:
            pixels[_edges(resample(overlay.outlines, view.grid, order=0, fill=0).data[0])] = (
                _OUTLINE
            )
        panels.append(pixels)
    return side_by_side(panels, views, [])


def _middle(image: Image) -> tuple[float, ...]:
    """The centre of the box round the image's brighter half, on which each view is centred."""
    coarse = np.nan_to_num(image.data[::3, ::3, ::3])
    voxels = 3 * np.argwhere(coarse >= coarse.mean())
    ends = np.quantile(voxels, [0.005, 0.995], axis=0)
    return tuple(image.affine[:3] @ [*ends.mean(axis=0), 1])


def _edges(labels: Array) -> Array:
    edges = np.zeros(labels.shape, bool)
    edges[1:] |= labels[1:] != labels[:-1]
    edges[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    return edges
