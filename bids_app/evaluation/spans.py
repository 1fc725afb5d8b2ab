"""Wide blocks of voxels as a few exact coordinates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.fft import dct, idct
from scipy.linalg import lapack, solve_triangular

from bids_app.core.images import Array
from bids_app.evaluation.voxels import VoxelRegion, open_store

_CHUNK = 8192


@dataclass(frozen=True, eq=False)
class Projection:
    """Voxels to coordinates: `(x - mean) @ basis @ rotation`, and then what is left over.

    A linear model keeps only the directions that it weighs, and so no trace of any one person.
    It has a `rotation`; otherwise the basis is whole.
    """

    mean: Array
    basis: Array
    rotation: Array | None

    @property
    def width(self) -> int:
        return (self.basis if self.rotation is None else self.rotation).shape[1] + 1

    def __call__(self, voxels: Array) -> Array:
        """One person's coordinates."""
        if self.rotation is not None and not len(self.rotation):
            return np.zeros(self.width)
        centred = voxels.astype(float) - self.mean
        inside = np.einsum("v,vr->r", centred, self.basis, dtype=float)
        if self.rotation is not None:
            return np.append(inside @ self.rotation, 0.0)
        return np.append(inside, np.sqrt(max(centred @ centred - inside @ inside, 0.0)))


class Span:
    """Some people's voxels in an orthonormal basis of the space that they span.

    This is a rotation: it keeps every distance and inner product, so a linear or distance-based
    learner gives the answer that it would give on the voxels, whoever else is in the span. A last
    coordinate, zero here, takes the part of a new person's voxels that lies outside.

    The basis comes from a pivoted Cholesky factor of the people's inner products.
    """

    def __init__(self, path: str, voxels: VoxelRegion, rows: Array, present: Array) -> None:
        self.path, self.voxels, self.rows, self.present = path, voxels, rows, present
        gram: Any = sum(chunk @ chunk.T for chunk in map(_centred, self._chunks()))
        factor, order, rank, _ = lapack.dpstrf(gram.T, 1e-10 * gram.max(), lower=1, overwrite_a=1)
        factor = np.tril(factor[:, :rank])
        self._pivots, self._corner = order[:rank] - 1, factor[:rank]
        #: (rows, rank + 1), NaN for the people who lack this map.
        self.coordinates = np.full((len(rows), rank + 1), np.nan)
        self.coordinates[present, -1] = 0
        self.coordinates[np.flatnonzero(present)[order - 1], :-1] = _turned(dct, factor)

    def _chunks(self) -> Iterator[Array]:
        store, columns, rows = open_store(self.path), self.voxels.columns, self.rows[self.present]
        for start in range(0, len(columns), _CHUNK):
            wanted = columns[start : start + _CHUNK]
            chunk = np.empty((len(rows), len(wanted)))
            for place, row in enumerate(rows):
                chunk[place] = store[row].take(wanted)
            yield chunk

    def voxel_weights(self, weights: Array) -> Array:
        """(m, rank + 1) weights of coordinates as (m, voxels) weights."""
        plain = _turned(idct, weights[:, :-1])
        mixing = np.zeros((len(weights), self.present.sum()))
        mixing[:, self._pivots] = solve_triangular(self._corner, plain.T, "T", lower=True).T
        return np.hstack([mixing @ _centred(chunk) for chunk in self._chunks()])

    def projection(self, weights: Array | None = None) -> Projection:
        """The way from voxels to coordinates, or only to those that these `weights` see."""
        rank = len(self._pivots)
        directions = np.eye(rank)
        if weights is not None:
            if not weights[:, :-1].any():
                return Projection(np.zeros(0), np.zeros((0, 0)), np.zeros((0, rank)))
            _, sizes, directions = np.linalg.svd(weights[:, :-1], full_matrices=False)
            directions = directions[sizes > 1e-12 * sizes[0]]
        mean = np.concatenate([chunk.mean(axis=0) for chunk in self._chunks()])
        basis = self.voxel_weights(np.pad(directions, ((0, 0), (0, 1)))).T
        rotation = None if weights is None else directions
        return Projection(mean.astype(np.float32), basis.astype(np.float32, order="C"), rotation)


def _centred(chunk: Array) -> Array:
    chunk -= chunk.mean(axis=0)
    return chunk


def _turned(transform: Callable[..., Array], rows: Array) -> Array:
    """A fixed rotation, so that no coordinate is zero for some people by construction."""
    return transform(rows, norm="ortho") if rows.size else rows
