"""Slices through images, drawn straight into pixels: many times quicker than a figure."""

import io
import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bids_app.core.images import Array, Grid

_SIDES = {0: ("L", "R"), 1: ("P", "A")}
_HALF_WIDTH_MM = (80, 100)


class View(NamedTuple):
    """The plane through `point` with these world axes across and upward, left on the left."""

    across: int
    up: int
    point: tuple[float, ...]
    pixel: float = 0.7
    half_height: float = 100

    @property
    def grid(self) -> Grid:
        """The pixels, as (1, rows, columns)."""
        half = self.half_height, _HALF_WIDTH_MM[self.across]
        affine = np.zeros((4, 4))
        affine[:, 3] = *self.point, 1
        affine[3 - self.up - self.across, 0] = 1
        affine[self.up, [1, 3]] += -self.pixel, half[0]
        affine[self.across, [2, 3]] += self.pixel, -half[1]
        return Grid((1, *(math.ceil(2 * extent / self.pixel) for extent in half)), affine)


def colour(values: Array, name: str) -> Array:
    """Values from 0 to 1 as RGB bytes. NaN takes the colour of 0."""
    return _palette(name).take(np.fmin(np.fmax(values * 256, 0), 255).astype(np.intp), axis=0)


@cache
def _palette(name: str) -> Array:
    from matplotlib import colormaps

    return colormaps[name](np.arange(256), bytes=True)[:, :3].copy()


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
