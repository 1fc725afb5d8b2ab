"""Slices through images, drawn straight into pixels: many times quicker than a figure."""

import io
from typing import Any, NamedTuple

import numpy as np

from bids_app.core.images import Array, Image

_SIDES = {0: ("L", "R"), 1: ("P", "A")}
_HALF_WIDTH_MM = (80, 100)


class View(NamedTuple):
    """The plane through `point` with these world axes across and upward, left on the left."""

    across: int
    up: int
    point: tuple[float, ...]
    pixel: float = 0.7
    half_height: float = 100

    def cut(self, image: Image, order: int) -> Array:
        """(rows, columns) values, NaN outside the image."""
        from scipy.ndimage import map_coordinates

        half = _HALF_WIDTH_MM[self.across], self.half_height
        columns, rows = (np.arange(-extent, extent, self.pixel) for extent in half)
        points = np.empty((3, len(rows), len(columns)))
        points[:] = np.reshape(self.point, (3, 1, 1))
        points[self.across] += columns
        points[self.up] -= rows[:, None]
        inverse = np.linalg.inv(image.affine)
        voxels = np.tensordot(inverse[:3, :3], points, 1) + inverse[:3, 3, None, None]
        return map_coordinates(image.data, voxels, np.float32, order=order, cval=np.nan)


def colour(values: Array, name: str) -> Array:
    """Values from 0 to 1 as RGB bytes."""
    from matplotlib import colormaps

    return colormaps[name](np.nan_to_num(values), bytes=True)[..., :3]


def side_by_side(
    panels: list[Array], views: list[View], labels: list[tuple[int, int, str]]
) -> bytes:
    """A JPEG of the panels, with the sides of each view marked, and with (x, y, text) labels."""
    from PIL import Image as Picture
    from PIL import ImageDraw, ImageFont

    picture = Picture.fromarray(np.concatenate(panels, axis=1))
    edges = np.cumsum([0, *(panel.shape[1] for panel in panels)]).tolist()
    for view, left, right in zip(views, edges, edges[1:], strict=False):
        first, second = _SIDES[view.across]
        labels = [*labels, (left + 8, 4, first), (right - 18, 4, second)]
    pen: Any = ImageDraw.Draw(picture)
    font = ImageFont.load_default(14)
    for x, y, text in labels:
        pen.text((x, y), text, "white", font, stroke_width=1, stroke_fill="black")
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=85, subsampling=0)
    return content.getvalue()
