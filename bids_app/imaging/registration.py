"""Find the initial velocity whose geodesic best matches a person to a template."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from bids_app.core.images import Array, Grid
from bids_app.imaging.matching import Mismatch
from bids_app.imaging.separable import regrid
from bids_app.imaging.shooting import Penalty, Warp, newton_step, shoot

_STEP_LENGTHS = (0.9, 0.4, 0.1)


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
        return Flow(regrid(self.velocity, self.knots, knots), knots, self.penalty)


def descend(
    flow: Flow,
    grid: Grid,
    compare: Callable[[Warp], Sequence[Mismatch]],
    stiffnesses: Iterable[float],
) -> Flow:
    """Minimise stiffness <Lv, v> / 2 + mismatch, by one Gauss-Newton step for each stiffness.

    `compare` is given the current warp on `grid`. A step that would fold the warp is shortened,
    and dropped if that does not help.
    """
    spectrum = flow.penalty.spectrum(flow.knots)
    for stiffness in stiffnesses:
        warp = flow.warp.on(grid)
        terms = compare(warp)
        volume = warp.jacobian.clip(0)
        gradient = regrid(volume * sum(term.force for term in terms), grid, flow.knots)
        curvature = regrid(volume, grid, flow.knots) * sum(term.curvature for term in terms)
        step = newton_step(flow.velocity, gradient, curvature, stiffness * spectrum)
        trials = (Flow(flow.velocity - t * step, flow.knots, flow.penalty) for t in _STEP_LENGTHS)
        flow = next((trial for trial in trials if trial.warp.is_regular), flow)
    return flow
