"""Find the initial velocity whose geodesic best matches a person to a template."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from bids_app.core.images import Array, Grid
from bids_app.imaging.matching import Mismatch
from bids_app.imaging.separable import gaussian, regrid
from bids_app.imaging.shooting import Penalty, Warp, newton_step, shoot

_STEP_LENGTH = 0.8
_JACOBIANS = (0.08, 40.0)
# For each retry: how far (mm) round the trouble to relax, and how much of the step stays.
_RETRIES = ((4.0, 1.0), (6.0, 0.7), (9.0, 0.4), (9.0, 0.2), (9.0, 0.1), (9.0, 0.0))


@dataclass(frozen=True, eq=False)
class Flow:
    """An initial velocity (3, x, y, z), in millimetres, at the voxels of `knots`."""

    velocity: Array
    knots: Grid
    penalty: Penalty

    @cached_property
    def warp(self) -> Warp:
        return shoot(self.velocity, self.knots, self.penalty)

    def on(self, knots: Grid) -> "Flow":
        if knots.shape == self.knots.shape:
            return self
        return replace(self, velocity=regrid(self.velocity, self.knots, knots), knots=knots)


def descend(
    flow: Flow,
    grid: Grid,
    compare: Callable[[Warp], Sequence[Mismatch]],
    stiffnesses: Iterable[float],
) -> Flow:
    """Minimise stiffness <Lv, v> / 2 + mismatch, by one Gauss-Newton step for each stiffness.

    `compare` is given the current warp on `grid`.
    """
    spectrum = flow.penalty.spectrum(flow.knots)
    warp = flow.warp.on(grid)
    for stiffness in stiffnesses:
        terms = compare(warp)
        volume = warp.jacobian.clip(0)
        gradient = regrid(volume * sum(term.force for term in terms), grid, flow.knots)
        curvature = regrid(volume, grid, flow.knots) * sum(term.curvature for term in terms)
        step = newton_step(flow.velocity, gradient, curvature, stiffness * spectrum)
        flow, warp = _advance(flow, warp, _STEP_LENGTH * step)
    return flow


def _advance(flow: Flow, warp: Warp, step: Array) -> tuple[Flow, Warp]:
    """Take the step, but near any place that it would crush, relax the velocity instead."""
    velocity = flow.velocity - step
    for reach, kept in _RETRIES:
        trial = replace(flow, velocity=velocity)
        moved = trial.warp.on(warp.grid)
        sound = (moved.jacobian > _JACOBIANS[0]) & (moved.jacobian < _JACOBIANS[1])
        if sound.all():
            return trial, moved
        near = regrid(~sound, warp.grid, flow.knots) > 0
        near = regrid(near, flow.knots, flow.knots, gaussian, reach)
        near = (near * (2 / max(near.max(), 1e-9))).clip(0, 1)
        relaxed = regrid(flow.velocity, flow.knots, flow.knots, gaussian, flow.knots.spacing[0])
        velocity = flow.velocity + kept * (velocity - flow.velocity)
        velocity += near * (relaxed - velocity)
    return flow, warp
