"""Slices of an image under region outlines, drawn straight into pixels for speed."""

import io

import numpy as np

from bids_app.core.extraction import Overlay
from bids_app.core.images import Array, Image

_PIXEL_MM = 0.7
_HALF_WIDTH_MM = (84, 104, 88)
_OUTLINE = (70, 220, 255)
_MISSING = (45, 50, 70)
# Across axis, upward axis, and the offset of the slice from the centre along the third (mm).
_VIEWS = ((0, 1, 0.0), (0, 1, -28.0), (0, 2, 0.0), (1, 2, 0.0))
_SIDES = {0: ("L", "R"), 1: ("P", "A")}


def draw_overlay(overlay: Overlay) -> bytes:
    """A JPEG of two axial slices, a coronal and a sagittal one, with left on the left."""
    from matplotlib import colormaps
    from PIL import Image as Picture
    from PIL import ImageDraw, ImageFont

    planes = [_plane(overlay.centre, *view) for view in _VIEWS]
    slices = [_cut(overlay.image, plane, order=1) for plane in planes]
    seen = np.concatenate([values[np.isfinite(values)] for values in slices] + [np.zeros(1)])
    top = float(np.quantile(seen, 0.998)) or 1.0
    panels = []
    for values, plane in zip(slices, planes, strict=True):
        pixels = colormaps[overlay.colours](np.nan_to_num(values / top), bytes=True)[..., :3]
        pixels[np.isnan(values)] = _MISSING
        if overlay.outlines is not None:
            pixels[_edges(np.nan_to_num(_cut(overlay.outlines, plane, order=0)))] = _OUTLINE
        panels.append(pixels)

    picture = Picture.fromarray(np.concatenate(panels, axis=1))
    pen, font, left = ImageDraw.Draw(picture), ImageFont.load_default(14), 0
    for panel, (across, _, _) in zip(panels, _VIEWS, strict=True):
        for text, x in zip(_SIDES[across], (left + 8, left + panel.shape[1] - 18), strict=True):
            pen.text((x, 6), text, "white", font, stroke_width=1, stroke_fill="black")
        left += panel.shape[1]
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=85, subsampling=0)
    return content.getvalue()


def _plane(centre: tuple[float, float, float], across: int, up: int, offset: float) -> Array:
    """The world point under each pixel, shaped (3, rows, columns)."""
    half = _HALF_WIDTH_MM[across], max(_HALF_WIDTH_MM)
    middle = np.add(centre, (0, -14, 0))  # deep structures lie in front of the brain's middle
    columns, rows = (np.arange(-extent, extent, _PIXEL_MM) for extent in half)
    points = np.empty((3, len(rows), len(columns)))
    points[:] = np.add(centre, offset)[:, None, None]
    points[across] = middle[across] + columns
    points[up] = middle[up] - rows[:, None]
    return points


def _cut(image: Image, points: Array, order: int) -> Array:
    from scipy.ndimage import map_coordinates

    inverse = np.linalg.inv(image.affine)
    voxels = np.tensordot(inverse[:3, :3], points, 1) + inverse[:3, 3, None, None]
    return map_coordinates(image.data, voxels, np.float32, order=order, cval=np.nan)


def _edges(labels: Array) -> Array:
    edges = np.zeros(labels.shape, bool)
    edges[1:] |= labels[1:] != labels[:-1]
    edges[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    return edges
