"""Move images and labels between grids. NaN is missing throughout, never zero."""

import numpy as np
from scipy import sparse

from bids_app.core.compiled import jit
from bids_app.core.images import Array, Atlas, Grid, Image


def resample(
    image: Image, grid: Grid, matrix: Array | None = None, *, order: int = 1, fill: float = np.nan
) -> Image:
    """A 3D or 4D image on `grid`; `matrix` takes the grid's world to the image's world.

    Order 1 is trilinear and gives float32. Order 0 takes the nearest voxel and keeps the type, so
    labels get 0 where `fill` is NaN. An image reaches to the outer faces of its voxels. Nothing
    is smoothed first: call `smooth` before moving to a much coarser grid.
    """
    to_voxels = np.linalg.inv(image.affine) @ (np.eye(4) if matrix is None else matrix)
    to_voxels = np.ascontiguousarray((to_voxels @ grid.affine)[:3])
    shape = tuple(map(int, grid.shape[:3]))
    if order == 0:
        index = _nearest(to_voxels, shape, image.data.shape[:3])
        values = image.data.reshape(-1, *image.data.shape[3:])[index]
        values[index < 0] = 0 if np.isnan(fill) and values.dtype.kind != "f" else fill
    elif order == 1:
        values = _on_grid(_channels(image.data), to_voxels, shape, float(fill))
    else:
        raise ValueError(f"order must be 0 or 1, not {order}")
    return Image(values.reshape(shape + image.data.shape[3:]), grid.affine)


def sample(data: Array, points: Array, fill: float = np.nan) -> Array:
    """Trilinear values, (n,) or (n, channels), at (n, 3) voxel coordinates."""
    values = _at_points(_channels(data), np.ascontiguousarray(points, dtype=float), float(fill))
    return values if data.ndim > 3 else values[:, 0]


def label_fractions(atlas: Atlas, grid: Grid, matrix: Array | None = None) -> sparse.csr_array:
    """The share of each voxel of `grid` that each label fills: (labels, voxels in C order).

    Rows follow `atlas.regions`, and `matrix` takes the grid's world to the atlas's. Each voxel is
    probed at points no further apart than the atlas's voxels, and at two or more along each axis
    unless the two grids are one.
    """
    to_voxels = np.linalg.inv(atlas.labels.affine) @ (np.eye(4) if matrix is None else matrix)
    to_voxels = to_voxels @ grid.affine
    probes = np.maximum(np.ceil(np.linalg.norm(to_voxels[:3, :3], axis=0) - 1e-6), 2).astype(int)
    if np.allclose(to_voxels, np.eye(4)):
        probes[:] = 1
    offsets = (np.indices(probes).reshape(3, -1).T + 0.5) / probes - 0.5
    labels = atlas.labels.data
    row_of = np.full(max(int(labels.max()), *atlas.regions, 0) + 1, -1, dtype=np.int32)
    row_of[list(atlas.regions)] = np.arange(len(atlas.regions))
    shape = tuple(map(int, grid.shape[:3]))
    rows = np.empty(labels.shape, dtype=np.int32)
    for plane, out in zip(labels, rows, strict=True):  # whole, the indices would take 75 MB
        row_of.take(plane.astype(np.intp), out=out, mode="clip")
    size = (len(atlas.regions), int(np.prod(shape)))
    probing = rows, np.ascontiguousarray(to_voxels[:3]), shape, offsets @ to_voxels[:3, :3].T
    room = 2 * size[1] + len(offsets)
    counts, found, starts = _count_labels(*probing, room)
    while starts[-1] != len(counts):
        room *= 4
        counts, found, starts = _count_labels(*probing, room)
    return sparse.csc_array((counts / len(offsets), found, starts), shape=size).tocsr()


def _channels(data: Array) -> Array:
    """A read-only float32 view shaped (x, y, z, channel), so that loops compile once."""
    view = np.ascontiguousarray(data, dtype=np.float32).reshape(*data.shape[:3], -1)
    view.flags.writeable = False
    return view


@jit(inline="always")
def _interpolate(data: Array, x: float, y: float, z: float, out: Array, row: int) -> None:
    """Fill `out[row]` if the point is inside. A neighbour with no weight cannot make it NaN."""
    nx, ny, nz, channels = data.shape
    if not (-0.5 <= x <= nx - 0.5 and -0.5 <= y <= ny - 0.5 and -0.5 <= z <= nz - 0.5):
        return
    x, y, z = min(max(x, 0.0), nx - 1.0), min(max(y, 0.0), ny - 1.0), min(max(z, 0.0), nz - 1.0)
    i, j, k = np.uint32(x + 1e-5), np.uint32(y + 1e-5), np.uint32(z + 1e-5)
    u, v, w = np.float32(x - i), np.float32(y - j), np.float32(z - k)
    p, q, r = np.uint32(i + (u > 1e-5)), np.uint32(j + (v > 1e-5)), np.uint32(k + (w > 1e-5))
    for c in range(channels):
        a = data[i, j, k, c] + w * (data[i, j, r, c] - data[i, j, k, c])
        b = data[i, q, k, c] + w * (data[i, q, r, c] - data[i, q, k, c])
        d = data[p, j, k, c] + w * (data[p, j, r, c] - data[p, j, k, c])
        e = data[p, q, k, c] + w * (data[p, q, r, c] - data[p, q, k, c])
        a, d = a + v * (b - a), d + v * (e - d)
        out[row, c] = a + u * (d - a)


@jit(inline="always")
def _apply(m: Array, i: int, j: int, k: int) -> tuple[float, float, float]:
    return (
        m[0, 0] * i + m[0, 1] * j + m[0, 2] * k + m[0, 3],
        m[1, 0] * i + m[1, 1] * j + m[1, 2] * k + m[1, 3],
        m[2, 0] * i + m[2, 1] * j + m[2, 2] * k + m[2, 3],
    )


@jit()
def _on_grid(data: Array, to_voxels: Array, shape: tuple[int, ...], fill: float) -> Array:
    out = np.full((shape[0] * shape[1] * shape[2], data.shape[3]), fill, dtype=np.float32)
    for i in range(shape[0]):
        for j in range(shape[1]):
            for k in range(shape[2]):
                x, y, z = _apply(to_voxels, i, j, k)
                _interpolate(data, x, y, z, out, (i * shape[1] + j) * shape[2] + k)
    return out


@jit()
def _at_points(data: Array, points: Array, fill: float) -> Array:
    out = np.full((len(points), data.shape[3]), fill, dtype=np.float32)
    for row in range(len(points)):
        _interpolate(data, points[row, 0], points[row, 1], points[row, 2], out, row)
    return out


@jit(inline="always")
def _flat_index(x: float, y: float, z: float, size: tuple[int, ...]) -> int:
    """The nearest voxel's position in C order, or -1 outside."""
    x, y, z = x + 0.5, y + 0.5, z + 0.5
    if 0 <= x < size[0] and 0 <= y < size[1] and 0 <= z < size[2]:
        return (int(x) * size[1] + int(y)) * size[2] + int(z)
    return -1


@jit()
def _nearest(to_voxels: Array, shape: tuple[int, ...], size: tuple[int, ...]) -> Array:
    out = np.empty(shape[0] * shape[1] * shape[2], dtype=np.int32)
    for i in range(shape[0]):
        for j in range(shape[1]):
            for k in range(shape[2]):
                x, y, z = _apply(to_voxels, i, j, k)
                out[(i * shape[1] + j) * shape[2] + k] = _flat_index(x, y, z, size)
    return out


@jit()
def _count_labels(
    rows: Array, to_voxels: Array, shape: tuple[int, ...], offsets: Array, room: int
) -> tuple[Array, Array, Array]:
    """How many of each voxel's probes hit each row, as compressed sparse columns.

    Ends early, with the last start still zero, if they may not fit in `room` entries.
    """
    flat, voxels, used = rows.ravel(), shape[0] * shape[1] * shape[2], 0
    starts = np.zeros(voxels + 1, dtype=np.int32)
    counts, found = np.empty(room, dtype=np.float32), np.empty(room, dtype=np.int32)
    for voxel in range(voxels):
        if used + len(offsets) > room:
            break
        line, k = divmod(voxel, shape[2])
        x, y, z = _apply(to_voxels, line // shape[1], line % shape[1], k)
        for n in range(len(offsets)):
            index = _flat_index(x + offsets[n, 0], y + offsets[n, 1], z + offsets[n, 2], rows.shape)
            if index < 0 or flat[index] < 0:
                continue
            slot = starts[voxel]
            while slot < used and found[slot] != flat[index]:
                slot += 1
            if slot == used:
                found[slot], counts[slot] = flat[index], 0
                used += 1
            counts[slot] += 1
        starts[voxel + 1] = used
    return counts[:used], found[:used], starts
