"""A scan under region outlines, to show whether they fit."""

import numpy as np

from bids_app.core.extraction import Overlay
from bids_app.core.images import Array
from bids_app.reports.slices import View, colour, side_by_side

_OUTLINE = (70, 220, 255)
_MISSING = (45, 50, 70)


def draw_overlay(overlay: Overlay) -> bytes:
    """A JPEG of two axial slices, a coronal and a sagittal one."""
    x, y, z = overlay.centre
    middle = y - 14  # deep structures lie in front of the brain's middle
    views = [
        View(0, 1, (x, middle, z)),
        View(0, 1, (x, middle, z - 28)),
        View(0, 2, (x, y, z)),
        View(1, 2, (x, middle, z)),
    ]
    slices = [view.cut(overlay.image, order=1) for view in views]
    seen = np.concatenate([values[np.isfinite(values)] for values in slices] + [np.zeros(1)])
    top = float(np.quantile(seen, 0.998)) or 1.0
    panels = []
    for values, view in zip(slices, views, strict=True):
        pixels = colour(values / top, overlay.colours)
        pixels[np.isnan(values)] = _MISSING
        if overlay.outlines is not None:
            pixels[_edges(np.nan_to_num(view.cut(overlay.outlines, order=0)))] = _OUTLINE
        panels.append(pixels)
    return side_by_side(panels, views, [])


def _edges(labels: Array) -> Array:
    edges = np.zeros(labels.shape, bool)
    edges[1:] |= labels[1:] != labels[:-1]
    edges[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    return edges
