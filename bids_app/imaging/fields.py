"""Compiled loops over displacement fields.

Fields are float32, shaped (channel, x, y, z), and continue unchanged past their edges.
Displacements and points are in voxels; points are shaped (3, ...).
"""

from typing import Any

import numpy as np

from bids_app.core.compiled import jit
from bids_app.core.images import Array

_ONE = np.float32(1)
_FAST = {"contract", "reassoc", "arcp", "nsz"}


def nodes(shape: tuple[int, ...]) -> Array:
    """Every voxel's own coordinates."""
    return np.indices(shape, dtype=np.float32)


def transform(matrix: Array, points: Array) -> Array:
    """Apply a 4 x 4 matrix."""
    single = matrix.astype(np.float32)
    moved = single[:3, :3] @ points.reshape(3, -1)
    moved += single[:3, 3:]
    return moved.reshape(points.shape)


def pull(field: Array, points: Array) -> Array:
    """Trilinear values at the points, shaped (channel, ...)."""
    values = np.empty((len(field), points[0].size), np.float32)
    _pull(_plain(field), _plain(points).reshape(3, -1), values)
    return values.reshape(len(field), *points.shape[1:])


def jacobian(displacement: Array) -> Array:
    """The determinant of Dphi, for phi(x) = x + displacement(x), by central differences."""
    determinants = np.empty(displacement.shape[1:], np.float32)
    _jacobian(_plain(displacement), determinants)
    return determinants


def invert(displacement: Array, points: Array) -> Array:
    """The x with x + displacement(x) = point, by Newton's method from the last point's answer."""
    origins = np.empty((3, points[0].size), np.float32)
    _invert(_plain(displacement), _plain(points).reshape(3, -1), origins)
    return origins.reshape(points.shape)


def _plain(array: Array) -> Array:
    """One array type, so that each loop is compiled once."""
    return np.require(array, np.float32, ["C", "W"])


@jit(fastmath=_FAST)
def _cell(position: Any, length: int) -> tuple[Any, Any, Any]:
    """The voxels on either side, and how far along the position lies. NaN goes to the edge."""
    inside = min(position, np.float32(length - 1)) if position > 0 else np.float32(0)
    low: Any = min(np.int64(inside), length - 2)
    return np.uint64(low), np.uint64(low + 1), inside - np.float32(low)


@jit(fastmath=_FAST)
def _blend(values: tuple[float, ...], u: float, v: float, w: float) -> tuple[float, ...]:
    """The trilinear value among eight corners, and its three slopes."""
    a, b, c, d, e, f, g, h = values
    p, q, r, s = a + w * (b - a), c + w * (d - c), e + w * (f - e), g + w * (h - g)
    near, far = p + v * (q - p), r + v * (s - r)
    near_z, far_z = (b - a) + v * (d - c - b + a), (f - e) + v * (h - g - f + e)
    along_y = (q - p) + u * (s - r - q + p)
    return near + u * (far - near), far - near, along_y, near_z + u * (far_z - near_z)


@jit(fastmath=_FAST, forceinline=True)
def _read(field: Array, c: int, x: Any, y: Any, z: Any) -> tuple[float, ...]:
    (i, ii, u), (j, jj, v), (k, kk, w) = x, y, z
    near = field[c, i, j, k], field[c, i, j, kk], field[c, i, jj, k], field[c, i, jj, kk]
    far = field[c, ii, j, k], field[c, ii, j, kk], field[c, ii, jj, k], field[c, ii, jj, kk]
    return _blend(near + far, u, v, w)


@jit(fastmath=_FAST)
def _pull(field: Array, points: Array, values: Array) -> None:
    channels, nx, ny, nz = field.shape
    for n in range(points.shape[1]):
        x, y, z = _cell(points[0, n], nx), _cell(points[1, n], ny), _cell(points[2, n], nz)
        for c in range(channels):
            values[c, n] = _read(field, c, x, y, z)[0]


@jit(fastmath=_FAST)
def _cofactors(p: Any, q: Any, r: Any) -> tuple[Any, ...]:
    """The determinant of I + (rows p, q, r), and the rows of its cofactor matrix."""
    a, b, c, d, e, f = p[0] + _ONE, p[1], p[2], q[0], q[1] + _ONE, q[2]
    g, h, i = r[0], r[1], r[2] + _ONE
    first = e * i - f * h, f * g - d * i, d * h - e * g
    second = c * h - b * i, a * i - c * g, b * g - a * h
    third = b * f - c * e, c * d - a * f, a * e - b * d
    return a * first[0] + b * first[1] + c * first[2], first, second, third


@jit(fastmath=_FAST, forceinline=True)
def _slopes(field: Array, c: int, i: int, j: int, k: int) -> tuple[Any, ...]:
    _, nx, ny, nz = field.shape
    half = np.float32(0.5)
    return (
        half * (field[c, min(i + 1, nx - 1), j, k] - field[c, max(i - 1, 0), j, k]),
        half * (field[c, i, min(j + 1, ny - 1), k] - field[c, i, max(j - 1, 0), k]),
        half * (field[c, i, j, min(k + 1, nz - 1)] - field[c, i, j, max(k - 1, 0)]),
    )


@jit(fastmath=_FAST)
def _jacobian(field: Array, determinants: Array) -> None:
    _, nx, ny, nz = field.shape
    x, y, z = np.int64(0), np.int64(1), np.int64(2)  # literals would each compile anew
    for i in range(nx):
        for j in range(ny):
            for k in range(nz):
                p, q = _slopes(field, x, i, j, k), _slopes(field, y, i, j, k)
                determinants[i, j, k] = _cofactors(p, q, _slopes(field, z, i, j, k))[0]


@jit(fastmath=_FAST)
def _invert(displacement: Array, points: Array, origins: Array) -> None:
    _, nx, ny, nz = displacement.shape
    dx = dy = dz = np.float32(0)
    for n in range(points.shape[1]):
        for attempt in range(60):
            x = _cell(points[0, n] - dx, nx)
            y = _cell(points[1, n] - dy, ny)
            z = _cell(points[2, n] - dz, nz)
            p = _read(displacement, np.int64(0), x, y, z)
            q = _read(displacement, np.int64(1), x, y, z)
            r = _read(displacement, np.int64(2), x, y, z)
            a, b, c = p[0] - dx, q[0] - dy, r[0] - dz
            determinant, first, second, third = _cofactors(p[1:], q[1:], r[1:])
            # Full steps can cycle between two cells, and are wrong past the edge.
            step = np.float32(1 if attempt < 5 else 0.4) / max(determinant, np.float32(0.2))
            dx += step * (first[0] * a + second[0] * b + third[0] * c)
            dy += step * (first[1] * a + second[1] * b + third[1] * c)
            dz += step * (first[2] * a + second[2] * b + third[2] * c)
            if a * a + b * b + c * c < 4e-4:
                break
        origins[0, n] = points[0, n] - dx
        origins[1, n] = points[1, n] - dy
        origins[2, n] = points[2, n] - dz
