"""The Newton step that finishes an SVM when pairwise steps crawl, as on a kernel of low rank."""

import numpy as np

from bids_app.learning.lanes import dot, inner

RIDGE = 1e-11  # of the mean diagonal. Flat directions then run to a bound, not to infinity


@inner()
def _factorise(kernel: np.ndarray, free: np.ndarray, factor: np.ndarray) -> None:
    """The lower Cholesky factor of the free rows' kernel, with its diagonal inverted."""
    ridge = 1e-100
    for row in free:
        ridge += RIDGE * kernel[row, row] / len(free)
    for j in range(len(free)):
        pivot = kernel[free[j], free[j]] + ridge - dot(factor, j, factor, j, j)
        factor[j, j] = 1 / np.sqrt(pivot if pivot > ridge else ridge)
        for i in range(j + 1, len(free)):
            factor[i, j] = (kernel[free[j], free[i]] - dot(factor, i, factor, j, j)) * factor[j, j]


@inner()
def _whiten(factor: np.ndarray, vectors: np.ndarray, row: int) -> None:
    """Solve `factor @ x = vectors[row]` in place."""
    for i in range(len(factor)):
        vectors[row, i] = (vectors[row, i] - dot(factor, i, vectors, row, i)) * factor[i, i]


@inner()
def _remove(vectors: np.ndarray, row: int, other: int) -> None:
    """Take out of one vector its component along another."""
    size = vectors.shape[1]
    along = dot(vectors, row, vectors, other, size) / dot(vectors, other, vectors, other, size)
    for i in range(size):
        vectors[row, i] -= along * vectors[other, i]


@inner()
def _direction(factor: np.ndarray, vectors: np.ndarray, held: np.ndarray, move: np.ndarray) -> None:
    """Solve `factor.T @ move = vectors[0]`, and clear the constraints of rounding error."""
    for i in range(len(move)):
        move[i] = vectors[0, i]
    total, moving = 0.0, 0
    for i in range(len(move) - 1, -1, -1):
        move[i] = value = move[i] * factor[i, i]
        for k in range(i):
            move[k] -= value * factor[i, k]
        total += 0.0 if held[i] else value
        moving += not held[i]
    for i in range(len(move)):
        move[i] = 0.0 if held[i] else move[i] - total / moving


@inner(_nrt=True)
def newton_step(
    kernel: np.ndarray,
    limits: np.ndarray,
    duals: np.ndarray,
    residual: np.ndarray,
    free: np.ndarray,
) -> None:
    """Move the `free` duals to their joint optimum, holding each that meets a bound on the way.

    One factorisation serves the whole path. In whitened coordinates the Newton direction is the
    residual, less its component along each constraint: first the sum, then each held dual.
    """
    size = len(free)
    factor, vectors = np.empty((size, size)), np.empty((size + 1, size))
    move, held = np.empty(size), np.empty(size)
    _factorise(kernel, free, factor)
    for i in range(size):
        vectors[0, i], vectors[1, i], held[i] = residual[free[i]], 1.0, 0.0
    gradient = np.intp(0)
    _whiten(factor, vectors, gradient)
    for constraint in range(1, size):
        _whiten(factor, vectors, constraint)
        for earlier in range(1, constraint):
            _remove(vectors, constraint, earlier)
        _remove(vectors, gradient, constraint)
        _direction(factor, vectors, held, move)
        length, blocked, bound = 1.0, -1, 0.0
        for i in range(size):
            end = limits[free[i]] if move[i] * limits[free[i]] > 0 else 0.0
            if move[i] != 0 and (end - duals[free[i]]) / move[i] < length:
                length, blocked, bound = (end - duals[free[i]]) / move[i], i, end
        for i in range(size):
            duals[free[i]] += length * move[i]
            vectors[0, i] *= 1 - length
            vectors[constraint + 1, i] = i == blocked
        if blocked < 0:
            return
        duals[free[blocked]], held[blocked] = bound, 1.0
