"""Ridge logistic regression by preconditioned L-BFGS.

    minimise   sum(weights * cross-entropy(theta @ design.T, y)) + |theta[:, 1:]|^2 / (2 C)

`theta` has a row for each class, or a single row for the second of two. The design's first column
is the intercept's, and its others are principal components, in which the Hessian is nearly
diagonal. The search then takes about as few steps as Newton's method, each far cheaper.
"""

from typing import NamedTuple

import numpy as np

from bids_app.core.compiled import jit
from bids_app.learning.lanes import dot, inner

MEMORY = 10
MOST_STEPS = 50_000


class Design(NamedTuple):
    columns: np.ndarray  # (n, q): ones, then the principal components
    transposed: np.ndarray  # (q, n)
    variances: np.ndarray  # (q,) the mean square of each column


@inner(fastmath={"contract"})
def _misfit(
    scores: np.ndarray, y: np.ndarray, weights: np.ndarray, errors: np.ndarray
) -> tuple[float, float]:
    """The loss and its total curvature. Fills `errors`, its gradient in `scores` (rows, n)."""
    rows, n = scores.shape
    implied = int(rows == 1)  # of two classes, the first has the score 0
    loss = curvature = 0.0
    for i in range(n):
        if weights[i] == 0:
            for row in range(rows):
                errors[row, i] = 0.0
            continue
        top = 0.0 if implied else scores[0, i]
        for row in range(rows):
            top = scores[row, i] if scores[row, i] > top else top
        if implied:
            odds = np.exp(-abs(scores[0, i]))
            errors[0, i], total = 1.0 if top > 0 else odds, 1 + odds
        else:
            total = 0.0
            for row in range(rows):
                errors[row, i] = np.exp(scores[row, i] - top)
                total += errors[row, i]
        own = y[i] - implied
        loss += weights[i] * (np.log(total) + top - (scores[own, i] if own >= 0 else 0.0))
        for row in range(rows):
            probability = errors[row, i] / total
            errors[row, i] = weights[i] * (probability - (row == own))
            curvature += weights[i] * probability * (1 - probability)
    return loss, curvature / (rows - 1 + implied)


@inner(fastmath={"contract"})
def _add(target: np.ndarray, row: int, factor: float, source: np.ndarray, other: int) -> None:
    for k in range(target.shape[1]):
        target[row, k] += factor * source[other, k]


@inner()
def _precondition(
    direction: np.ndarray,
    moves: np.ndarray,
    changes: np.ndarray,
    step: int,
    scale: np.ndarray,
    shares: np.ndarray,
) -> None:
    """Multiply `direction` (1, size) by the L-BFGS inverse Hessian, built on the diagonal `scale`."""
    size, only, oldest = direction.shape[1], np.intp(0), step - MEMORY if step > MEMORY else 0
    for past in range(step - 1, oldest - 1, -1):
        slot = past % MEMORY
        shares[1, slot] = shares[0, slot] * dot(moves, slot, direction, only, size)
        _add(direction, only, -shares[1, slot], changes, slot)
    for k in range(size):
        direction[0, k] *= scale[0, k]
    for past in range(oldest, step):
        slot = past % MEMORY
        excess = shares[0, slot] * dot(changes, slot, direction, only, size)
        _add(direction, only, shares[1, slot] - excess, moves, slot)


@jit()
def minimise(
    design: Design,
    y: np.ndarray,
    weights: np.ndarray,
    C: float,
    theta: np.ndarray,
    tolerance: float,
) -> np.ndarray:
    """Improve `theta` (rows, q) in place, until a full step moves no score by `tolerance`.

    Returns the scores (rows, n), of the rows with no weight too.
    """
    rows, q = theta.shape
    n, size, only = len(y), rows * q, np.intp(0)
    scores, errors, shift = np.empty((rows, n)), np.empty((rows, n)), np.empty((rows, n))
    moves, changes, shares = (
        np.empty((MEMORY, size)),
        np.empty((MEMORY, size)),
        np.empty((2, MEMORY)),
    )
    gradient, direction, scale = np.empty((1, size)), np.empty((1, size)), np.empty((1, size))
    pull, flat = np.empty((rows, q)), theta.reshape(1, size)
    np.dot(theta, design.transposed, scores)
    loss, curvature = _misfit(scores, y, weights, errors)
    for step in range(MOST_STEPS):
        np.dot(errors, design.columns, pull)
        slot = (step - 1) % MEMORY
        for row in range(rows):
            for column in range(q):
                k, ridge = row * q + column, (column > 0) / C
                slope = pull[row, column] + ridge * theta[row, column]
                changes[slot, k], gradient[0, k], direction[0, k] = (
                    slope - gradient[0, k],
                    slope,
                    -slope,
                )
                scale[0, k] = 1 / (curvature * design.variances[column] + ridge + 1e-12)
        if step:
            bend = dot(moves, slot, changes, slot, size)
            shares[0, slot] = 1 / bend if bend > 1e-200 else 0.0
        _precondition(direction, moves, changes, step, scale, shares)
        np.dot(direction.reshape(rows, q), design.transposed, shift)
        reach = 0.0
        for row in range(rows):
            for i in range(n):
                reach = abs(shift[row, i]) if abs(shift[row, i]) > reach else reach
        # The penalty along the line is linear * length + square * length^2 / 2.
        linear, square = (
            dot(flat, only, direction, only, size),
            dot(direction, only, direction, only, size),
        )
        for k in range(0, size, q):
            linear -= flat[0, k] * direction[0, k]
            square -= direction[0, k] * direction[0, k]
        descent, before, length, taken = dot(gradient, only, direction, only, size), loss, 1.0, 0.0
        while True:
            for row in range(rows):
                _add(scores, row, length - taken, shift, row)
            taken = length
            if length * reach < tolerance:
                break
            loss, curvature = _misfit(scores, y, weights, errors)
            gain = before - loss - length * (linear + length * square / 2) / C
            if gain >= -1e-4 * length * descent - 1e-13 * before:
                break
            length /= 3
        for k in range(size):
            moves[step % MEMORY, k] = length * direction[0, k]
            flat[0, k] += length * direction[0, k]
        if length * reach < tolerance:
            return scores
    raise ValueError("Logistic regression did not converge: standardise the features.")
