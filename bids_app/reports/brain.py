"""A map of weights or statistics on slices of the template."""

from functools import cache, lru_cache

import numpy as np
from scipy.ndimage import affine_transform

from bids_app import reference
from bids_app.core.images import Array, Grid, GridKey, Image
from bids_app.reports.pages import data_uri
from bids_app.reports.slices import View, colour, side_by_side

_HEIGHTS = (-32, -14, 4, 56)
_VIEWS = [*(View(0, 1, (0, -17, z), 0.9, 96) for z in _HEIGHTS), View(1, 2, (-4, -17, 8), 0.9, 96)]
_BAR = slice(14, 28)


def draw_map(image: Image, threshold: float = 0.0, signed: bool = True) -> str:
    """Red is positive and blue negative. An unsigned map runs from dark to light instead."""
    values = np.append(image.data, 0)
    values[~np.isfinite(values)] = 0
    top = max(float(values.max()), float(-values.min()), threshold) or 1.0
    low, colours = (-top, "bwr") if signed else (0.0, "inferno")

    def blend(background: Array, cut: Array, opacity: Array) -> Array:
        pixels, shown = background.copy(), np.nonzero(opacity)
        share, tint = opacity[shown][:, None], colour((cut[shown] - low) / (top - low), colours)
        pixels[shown] = share * tint + (1.0 - share) * background[shown]
        return pixels

    panels = []
    voxels = _voxels(image.grid.key)
    for cut, background in zip(map(values.take, voxels), _backgrounds(), strict=True):
        opacity = np.abs(cut) >= threshold if threshold else np.clip(4 * np.abs(cut) / top, 0, 1)
        panels.append(blend(background, cut, opacity))
    (height, width), left = panels[0].shape[:2], sum(panel.shape[1] for panel in panels)
    scale, opacity = np.zeros((2, height, 84))
    scale[24:-24, _BAR], opacity[24:-24, _BAR] = np.linspace(top, low, height - 48)[:, None], 1
    panels.append(blend(np.zeros((height, 84, 3), np.uint8), scale, opacity))
    labels = [(left + 33, 16, f"{top:.2g}"), (left + 33, height - 34, f"{low:.2g}")]
    labels += [(n * width + 8, height - 20, f"z = {z}") for n, z in enumerate(_HEIGHTS)]
    return data_uri(side_by_side(panels, _VIEWS, labels), "jpeg")


@lru_cache(maxsize=4)
def _voxels(key: GridKey) -> list[Array]:
    """The voxel under each pixel of each view, or -1."""
    grid = Grid.from_key(key)
    numbered = Image(np.arange(np.prod(grid.shape)).reshape(grid.shape), grid.affine)
    return [_cut(numbered, view, order=0, outside=-1) for view in _VIEWS]


@cache
def _backgrounds() -> list[Array]:
    return [colour(0.7 * _cut(reference.brain(), view, order=1), "gray") for view in _VIEWS]


def _cut(image: Image, view: View, order: int, outside: float = 0) -> Array:
    """By SciPy, since loading compiled code would take longer than a patient's page."""
    to_voxels, shape = np.linalg.inv(image.affine) @ view.grid.affine, view.grid.shape
    return affine_transform(image.data, to_voxels, output_shape=shape, order=order, cval=outside)[0]
