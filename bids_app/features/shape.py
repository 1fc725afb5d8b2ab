"""Shape features: grey and white matter shot to a template with the multinomial term alone.

The warp that measures volumes also matches intensities, and so leaves no atrophy in the tissue
residual. Scalar momentum is that residual, and needs this registration of its own.
Tissue images are shaped (x, y, z, 2), and are already affinely aligned with the template.
"""

from functools import cache

import numpy as np

from bids_app import reference
from bids_app.core.images import Array, Grid, Image
from bids_app.features.head_warp import Stage
from bids_app.imaging import fields
from bids_app.imaging.matching import Multinomial
from bids_app.imaging.registration import Flow, descend
from bids_app.imaging.separable import gaussian, regrid
from bids_app.imaging.shooting import Penalty, Warp
from bids_app.imaging.smoothing import FWHM_PER_SIGMA

PENALTY = Penalty(absolute=2e-3, membrane=0.2, bending=1.5)
SMOOTHING_MM = 10.0
KNOTS = reference.grid(3.0)
FROM_REST = (Stage(3.0, 6.0, (8, 3, 1, 1, 1)), Stage(3.0, 3.0, (1, 1)), Stage(1.5, 3.0, (1, 1)))


class Target:
    """A template's grey and white fractions, ready to be matched at any stage."""

    def __init__(self, template: Image) -> None:
        self.template = template
        self._terms: dict[tuple[float, float], Multinomial] = {}

    def term(self, stage: Stage) -> Multinomial:
        key = stage.voxels, stage.knots
        if key not in self._terms:
            grid, knots = map(reference.grid, key)
            self._terms[key] = Multinomial(channels_on(self.template, grid), grid, knots)
        return self._terms[key]


@cache
def packaged_target(spacing: float) -> Target:
    tissues = reference.tissues(reference.grid(spacing))
    return Target(Image(tissues.data[..., :2], tissues.affine))


def channels_on(image: Image, grid: Grid) -> Array:
    """(x, y, z, c) to float32 (c, x, y, z) on `grid`."""
    data = np.ascontiguousarray(np.moveaxis(image.data, -1, 0), np.float32)
    return data if image.grid.shape == grid.shape else regrid(data, image.grid, grid)


def as_image(channels: Array, grid: Grid) -> Image:
    return Image(np.moveaxis(channels, 0, -1), grid.affine)


def warped(tissues: Array, warp: Warp) -> Array:
    return fields.pull(tissues, fields.nodes(warp.grid.shape) + warp.in_voxels)


def match(tissues: Image, target: Target, velocity: Array, stages: tuple[Stage, ...]) -> Flow:
    """Improve a (3, x, y, z) velocity on `KNOTS`, through the stages that the template resolves."""
    flow = Flow(velocity, KNOTS, PENALTY)
    for stage in stages:
        if stage.voxels >= target.template.grid.spacing[0]:
            flow = _stage(flow.on(reference.grid(stage.knots)), tissues, target.term(stage), stage)
    return flow


def _stage(flow: Flow, tissues: Image, term: Multinomial, stage: Stage) -> Flow:
    grid = reference.grid(stage.voxels)
    own = channels_on(tissues, grid)
    return descend(flow, grid, lambda warp: [term(warped(own, warp))], stage.stiffnesses)


def shape_features(tissues: Image, target: Target, flow: Flow) -> dict[str, Image]:
    """Smoothed momentum J (f - mu), Jacobian J and modulated tissue J f, on `KNOTS`."""
    grid = target.template.grid
    warp = flow.warp.on(grid)
    modulated = warp.jacobian * warped(channels_on(tissues, grid), warp)
    momentum = modulated - warp.jacobian * channels_on(target.template, grid)

    def smoothed(data: Array) -> Array:
        return regrid(data, grid, KNOTS, gaussian, SMOOTHING_MM / FWHM_PER_SIGMA)

    return {
        "momentum": as_image(smoothed(momentum), KNOTS),
        "jacobian": Image(smoothed(warp.jacobian), KNOTS.affine),
        "modulated": as_image(smoothed(modulated), KNOTS),
    }
