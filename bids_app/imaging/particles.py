"""Pass momentum from particles to a grid, and velocity back, through quadratic B-splines.

The two loops are exact transposes, and the force is the spline's exact slope, so particles that
move by them form a Hamiltonian system. Particles are shaped (3, n), in voxels; grids (3, x, y, z).
"""

from typing import Any

import numpy as np

from bids_app.core.compiled import jit
from bids_app.core.images import Array

_HALF, _ZERO = np.float32(0.5), np.float32(0)


def spline_gains(shape: tuple[int, ...]) -> Array:
    """How much one pass weakens each cosine component, when the particles sit on the voxels."""
    x, y, z = np.ix_(*(0.75 + 0.25 * np.cos(np.pi * np.arange(n) / n) for n in shape))
    return (x * y * z).astype(np.float32)


@jit(fastmath=True, forceinline=True)
def _taps(position: Any, length: int) -> tuple[Any, Any, Any]:
    """Three voxels, mirrored at the faces, with their weights and the weights' slopes."""
    inside: Any = min(max(position + _HALF, _ZERO), np.float32(length - 1e-3))
    middle: Any = min(max(np.int64(inside), 0), length - 1)
    t = inside - np.float32(middle)
    s = np.float32(1) - t
    voxels = (
        np.uint64(max(middle - 1, 0)),
        np.uint64(middle),
        np.uint64(min(middle + 1, length - 1)),
    )
    return voxels, (_HALF * s * s, _HALF + s * t, _HALF * t * t), (-s, s - t, t)


@jit(fastmath=True)
def spread(momenta: Array, positions: Array, field: Array) -> None:
    """Add each particle's momentum to the voxels round it."""
    _, nx, ny, nz = field.shape
    for n in range(positions.shape[1]):
        xs, wx, _ = _taps(positions[0, n], nx)
        ys, wy, _ = _taps(positions[1, n], ny)
        zs, wz, _ = _taps(positions[2, n], nz)
        for c in range(3):
            momentum = momenta[c, n]
            for a in range(3):
                for b in range(3):
                    share = momentum * wx[a] * wy[b]
                    for d in range(3):
                        field[c, xs[a], ys[b], zs[d]] += share * wz[d]


@jit(fastmath=True)
def drive(field: Array, positions: Array, momenta: Array, speeds: Array, forces: Array) -> None:
    """Fill in each particle's velocity v, and the rate of change of its momentum, -(Dv)'p."""
    _, nx, ny, nz = field.shape
    for n in range(positions.shape[1]):
        xs, wx, sx = _taps(positions[0, n], nx)
        ys, wy, sy = _taps(positions[1, n], ny)
        zs, wz, sz = _taps(positions[2, n], nz)
        fx = fy = fz = _ZERO
        for c in range(3):
            value = dx = dy = dz = _ZERO
            for a in range(3):
                plane = plane_y = plane_z = _ZERO
                for b in range(3):
                    line = line_z = _ZERO
                    for d in range(3):
                        knot = field[c, xs[a], ys[b], zs[d]]
                        line += wz[d] * knot
                        line_z += sz[d] * knot
                    plane += wy[b] * line
                    plane_y += sy[b] * line
                    plane_z += wy[b] * line_z
                value += wx[a] * plane
                dx += sx[a] * plane
                dy += wx[a] * plane_y
                dz += wx[a] * plane_z
            speeds[c, n] = value
            fx, fy, fz = fx - dx * momenta[c, n], fy - dy * momenta[c, n], fz - dz * momenta[c, n]
        forces[0, n], forces[1, n], forces[2, n] = fx, fy, fz
