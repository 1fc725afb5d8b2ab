"""Geodesic shooting: a diffeomorphism from its initial velocity, and Gauss-Newton steps on it.

Velocities and displacements are in millimetres, shaped (3, x, y, z), on isotropic RAS grids.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.fft import dct

from bids_app.core.images import Array, Grid
from bids_app.imaging import fields, particles
from bids_app.imaging.separable import along_axes, regrid

TIME_STEPS = 3
JACOBIAN_LIMITS = (0.01, 100.0)


@dataclass(frozen=True)
class Penalty:
    """The operator L = absolute + membrane (-Laplacian) + bending Laplacian^2, in millimetres.

    Its inverse is applied between two B-spline smoothings, which are counted as part of L. They
    stiffen only wavelengths of a few voxels, which the particles could not carry.
    """

    absolute: float
    membrane: float
    bending: float

    def spectrum(self, grid: Grid) -> Array:
        """L's eigenvalues. Its eigenvectors are cosines, so the box's faces move freely."""
        x, y, z = np.ix_(*(2 - 2 * np.cos(np.pi * np.arange(n) / n) for n in grid.shape))
        waves = ((x + y + z) / grid.spacing[0] ** 2).astype(np.float32)
        plain = self.absolute + waves * (self.membrane + self.bending * waves)
        return plain / particles.spline_gains(grid.shape) ** 2


def filtered(field: Array, gains: Array) -> Array:
    """Multiply each cosine component by its gain."""
    bases = [_cosines(n) for n in gains.shape]
    return along_axes(along_axes(field, bases) * gains, [basis.T for basis in bases])


@cache
def _cosines(length: int) -> Array:
    return dct(np.eye(length), axis=0, norm="ortho").astype(np.float32)


@dataclass(frozen=True, eq=False)
class Warp:
    """The map phi(x) = x + displacement(x), from the template's world to the aligned person's."""

    displacement: Array
    grid: Grid

    def on(self, grid: Grid) -> "Warp":
        same = grid.shape == self.grid.shape
        return self if same else Warp(regrid(self.displacement, self.grid, grid), grid)

    @cached_property
    def in_voxels(self) -> Array:
        return self.displacement / float(self.grid.spacing[0])

    @cached_property
    def jacobian(self) -> Array:
        """The person's volume per unit of the template's."""
        return fields.jacobian(self.in_voxels)

    @property
    def is_regular(self) -> bool:
        low, high = JACOBIAN_LIMITS
        return bool(low < self.jacobian.min() and self.jacobian.max() < high)

    def targets(self, matrix: Array) -> Array:
        """`matrix` applied to phi of every voxel's centre, shaped (3, x, y, z)."""
        moved = fields.nodes(self.grid.shape) + self.in_voxels
        return fields.transform(matrix @ self.grid.affine, moved)

    def origins(self, matrix: Array, points: Array) -> Array:
        """The template world points that phi takes to `matrix` applied to (3, ...) points."""
        voxels = fields.transform(np.linalg.inv(self.grid.affine) @ matrix, points)
        return fields.transform(self.grid.affine, fields.invert(self.in_voxels, voxels))


def geodesic(
    velocity: Array, grid: Grid, penalty: Penalty, steps: int = TIME_STEPS
) -> Iterator[tuple[Warp, float]]:
    """The warp at the end of each time step, and the energy <Lv, v> at its start.

    Each voxel is a particle that starts with the momentum Lv. Spreading the momenta and applying
    inv(L) gives the velocity that moves the particles and turns their momenta. Hamilton's
    equations are integrated by the two-step Adams-Bashforth rule.
    """
    spectrum, spacing = penalty.spectrum(grid), float(grid.spacing[0])
    gains = 1 / (spectrum * particles.spline_gains(grid.shape) ** 2)
    start = fields.nodes(grid.shape)
    state = np.stack([start, filtered(velocity / spacing, spectrum)]).reshape(2, 3, -1)
    earlier = rates = _rates(state, gains)
    for step in range(steps):
        if step:
            earlier, rates = rates, _rates(state, gains)
        energy = float(np.vdot(state[1], rates[0])) * spacing**5
        state += (1.5 / steps) * rates - (0.5 / steps) * earlier
        yield Warp(spacing * (state[0].reshape(start.shape) - start), grid), energy


def _rates(state: Array, gains: Array) -> Array:
    """The time derivative of the particles' (2, 3, n) positions and momenta."""
    (positions, momenta), rates = state, np.empty_like(state)
    field = np.zeros((3, *gains.shape), np.float32)
    particles.spread(momenta, positions, field)
    particles.drive(filtered(field, gains), positions, momenta, *rates)
    return rates


def shoot(velocity: Array, grid: Grid, penalty: Penalty) -> Warp:
    *_, (warp, _) = geodesic(velocity, grid, penalty)
    return warp


def newton_step(
    velocity: Array, gradient: Array, curvature: Array, spectrum: Array, iterations: int = 10
) -> Array:
    """Solve (H + L) step = gradient + L velocity, for a (3, 3, x, y, z) curvature H.

    Conjugate gradients, preconditioned by inv(L + c). Since (L + c) z = r for each
    preconditioned residual z, L times the search direction needs no transform of its own.
    """
    typical = float(np.einsum("ii...", curvature).mean()) / 3
    gains = 1 / (spectrum + typical)
    residual = gradient + filtered(velocity, spectrum)
    step, direction, penalised = np.zeros((3, *velocity.shape), np.float32)
    previous = np.inf
    for _ in range(iterations):
        smoothed = filtered(residual, gains)
        size = float(np.vdot(residual, smoothed))
        if not size > 0:
            break
        direction = smoothed + size / previous * direction
        penalised = residual - typical * smoothed + size / previous * penalised
        product = np.einsum("ij...,j...->i...", curvature, direction) + penalised
        length = size / float(np.vdot(direction, product))
        step += length * direction
        residual -= length * product
        previous = size
    return step
