"""Wide blocks of voxels as a few exact coordinates."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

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
    """

    def __init__(self, path: str, voxels: VoxelRegion, rows: Array, present: Array) -> None:
        self.path, self.voxels, self.rows, self.present = path, voxels, rows, present
        centred = (chunk - chunk.mean(axis=0) for chunk in self._chunks())
        if len(voxels.columns) < present.sum():  # the same axes, from the smaller product
            X = np.hstack(list(centred))
            self._lengths, axes = _principal(X.T @ X)
            self._vectors = X @ (axes / self._lengths)
        else:
            self._lengths, self._vectors = _principal(sum(chunk @ chunk.T for chunk in centred))

    def _chunks(self) -> Iterator[Array]:
        store, columns, rows = open_store(self.path), self.voxels.columns, self.rows[self.present]
        for start in range(0, len(columns), _CHUNK):
            wanted = columns[start : start + _CHUNK]
            chunk = np.empty((len(rows), len(wanted)))
            for place, row in enumerate(rows):
                chunk[place] = store[row].take(wanted)
            yield chunk

    @cached_property
    def coordinates(self) -> Array:
        """(rows, rank + 1), NaN for the people who lack this map."""
        values = np.full((len(self.rows), len(self._lengths) + 1), np.nan)
        values[self.present] = np.pad(self._vectors * self._lengths, ((0, 0), (0, 1)))
        return values

    def voxel_weights(self, weights: Array) -> Array:
        """(m, rank + 1) weights of coordinates as (m, voxels) weights."""
        mixing = weights[:, :-1] @ (self._vectors / self._lengths).T
        return np.hstack([mixing @ (chunk - chunk.mean(axis=0)) for chunk in self._chunks()])

    def projection(self, weights: Array | None = None) -> Projection:
        """The way from voxels to coordinates, or only to those that these `weights` see."""
        rank = len(self._lengths)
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


def _principal(gram: Any) -> tuple[Array, Array]:
    """The lengths and directions of the axes along which anything varies."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > 1e-10 * values[-1]
    return np.sqrt(values[kept]), vectors[:, kept]
