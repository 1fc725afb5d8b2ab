"""The Laplace approximation to softmax regression with a standard normal prior.

    -log posterior(W) = |W|^2 / 2 - sum_i log softmax(features_i W)[y_i]

Adding a constant to every class's score changes nothing, so only k - 1 orthonormal contrasts
of the k scores are kept. Shapes: n people, r features, k classes, c = k - 1 contrasts.
"""

from functools import cache

import numpy as np
from scipy.linalg import helmert, lapack

from bids_app.core.compiled import jit
from bids_app.core.images import Array


@cache
def contrasts(n_classes: int) -> Array:
    """(c, k) orthonormal rows that each sum to zero."""
    rows = helmert(n_classes)
    rows.setflags(write=False)
    return rows


def posterior_mode(features: Array, y: Array, n_classes: int) -> Array:
    """The most probable (c, r) weights, by Newton's method with conjugate gradients."""
    weights = np.zeros((n_classes, features.shape[1]))
    probabilities, gradient = np.empty((len(y), n_classes)), np.empty_like(weights)
    loss = _objective(features, y, weights, probabilities, gradient)
    for _ in range(100):
        # The prior's curvature is 1, so the gradient's length bounds the distance to the mode.
        if np.vdot(gradient, gradient) < 1e-10:
            break
        step = _newton_step(features, probabilities, gradient)
        limit = loss * (1 + 1e-12)
        while (loss := _objective(features, y, weights - step, probabilities, gradient)) > limit:
            step /= 2
        weights -= step
    return contrasts(n_classes) @ weights


def curvature(probabilities: Array) -> Array:
    """(n, c, c) Hessians of each person's negative log likelihood, from (n, k) probabilities."""
    rows = contrasts(probabilities.shape[1])
    mean = probabilities @ rows.T
    return (rows * probabilities[:, None]) @ rows.T - mean[:, :, None] * mean[:, None]


def covariance_root(features: Array, curvatures: Array) -> Array:
    """(c, r, c r) array R for which the weights' covariance is R R', once it is made square."""
    c, r = curvatures.shape[1], features.shape[1]
    precision = np.zeros((c, r, c, r))
    for a in range(c):
        for b in range(a, c):
            precision[a, :, b] = (features.T * curvatures[:, a, b]) @ features
    square = precision.reshape(c * r, c * r)
    square.flat[:: c * r + 1] += 1
    lower, _ = lapack.dpotrf(square.T, lower=True, overwrite_a=True)
    inverse, _ = lapack.dtrtri(lower, lower=True, overwrite_c=True)
    return inverse.T.reshape(c, r, c * r)


def leave_one_out(
    features: Array, root: Array, curvatures: Array, scores: Array, residuals: Array
) -> Array:
    """The (n, c) mean scores that each person would get from a model fitted without them.

    A person's label moves their score by their residual (label less probability, in contrasts)
    times the covariance that the score has without that label. This takes the move back.
    """
    spread = (features @ root).transpose(1, 0, 2)
    covariance = spread @ spread.transpose(0, 2, 1)
    others = np.eye(len(root)) - covariance @ curvatures
    return scores - np.linalg.solve(others, covariance @ residuals[:, :, None])[:, :, 0]


@jit(fastmath=True)
def _dot(a: Array, b: Array) -> float:
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@jit(fastmath=True)
def _add(target: Array, factor: float, values: Array) -> None:
    for j in range(len(target)):
        target[j] += factor * values[j]


@jit()
def _objective(
    features: Array, y: Array, weights: Array, probabilities: Array, gradient: Array
) -> float:
    """The negative log posterior of (k, r) weights. Fills `probabilities` and `gradient`."""
    k, r = weights.shape
    loss = 0.0
    for c in range(k):
        loss += _dot(weights[c], weights[c]) / 2
        for j in range(r):
            gradient[c, j] = weights[c, j]
    for i in range(len(y)):
        p, top, total = probabilities[i], -np.inf, 0.0
        for c in range(k):
            p[c] = _dot(features[i], weights[c])
            top = max(top, p[c])
        loss += top - p[y[i]]
        for c in range(k):
            p[c] = np.exp(p[c] - top)
            total += p[c]
        loss += np.log(total)
        for c in range(k):
            p[c] /= total
            _add(gradient[c], p[c] - (c == y[i]), features[i])
    return loss


@jit()
def _newton_step(features: Array, probabilities: Array, gradient: Array) -> Array:
    """Solve Hessian @ step = gradient, to a tenth of the gradient's length."""
    k, r = gradient.shape
    step, residual, direction = np.zeros(k * r), gradient.copy().reshape(k * r), gradient.copy()
    product, change = np.zeros(k * r), np.zeros(k)
    flat, by_class = direction.reshape(k * r), product.reshape(k, r)
    size = start = _dot(residual, residual)
    for _ in range(k * r):
        for j in range(k * r):
            product[j] = flat[j]
        for i in range(len(features)):
            for c in range(k):
                change[c] = _dot(features[i], direction[c])
            mean = _dot(probabilities[i], change)
            for c in range(k):
                _add(by_class[c], probabilities[i, c] * (change[c] - mean), features[i])
        length = size / _dot(flat, product)
        _add(step, length, flat)
        _add(residual, -length, product)
        before, size = size, _dot(residual, residual)
        if size < 0.01 * start:
            break
        for j in range(k * r):
            flat[j] = residual[j] + size / before * flat[j]
    return step.reshape(k, r)
