"""A map of weights or statistics on slices of the template."""

from functools import cache

import numpy as np

from bids_app import reference
from bids_app.core.images import Array, Image
from bids_app.reports.pages import data_uri
from bids_app.reports.slices import View, colour, side_by_side

_HEIGHTS = (-32, -14, 4, 56)
_VIEWS = [*(View(0, 1, (0, -17, z), 0.9, 96) for z in _HEIGHTS), View(1, 2, (-4, -17, 8), 0.9, 96)]
_BAR = slice(14, 28)


def draw_map(image: Image, threshold: float = 0.0, most: float | None = None) -> str:
    """Red is positive and blue negative, to the largest size in the map or to `most`."""
    values = np.nan_to_num(image.data)
    top = most or max(float(np.abs(values).max()), threshold) or 1.0
    panels = []
    for view, background in zip(_VIEWS, _backgrounds(), strict=True):
        cut = np.nan_to_num(view.cut(Image(values, image.affine), order=0))
        opacity = np.abs(cut) >= threshold if threshold else np.clip(4 * np.abs(cut) / top, 0, 1)
        panels.append(_blend(background, cut / top, opacity))

    height, left = len(panels[0]), sum(panel.shape[1] for panel in panels)
    low = -1.0 if values.min() < 0 else 0.0
    scale, opacity = np.zeros((2, height, 84))
    scale[24:-24, _BAR], opacity[24:-24, _BAR] = np.linspace(1, low, height - 48)[:, None], 1
    panels.append(_blend(np.zeros((height, 84, 3)), scale, opacity))
    labels = [(left + 33, 16, f"{top:.2g}"), (left + 33, height - 34, f"{low * top:.2g}")]
    width = panels[0].shape[1]
    labels += [(n * width + 8, height - 20, f"z = {z}") for n, z in enumerate(_HEIGHTS)]
    return data_uri(side_by_side(panels, _VIEWS, labels), "jpeg")


def _blend(background: Array, values: Array, opacity: Array) -> Array:
    share = np.asarray(opacity, float)[..., None]
    return (share * colour(0.5 + values / 2, "bwr") + (1 - share) * background).astype(np.uint8)


@cache
def _backgrounds() -> list[Array]:
    return [colour(0.7 * view.cut(reference.brain(), order=1), "gray") for view in _VIEWS]
