"""Bayesian linear regression that learns how much each block of columns matters.

The model is `targets = Z @ coef + noise`, with `coef` in block b drawn from N(0, v_b) in units of
the noise. The variances v_b climb the evidence by MacKay's fixed point, under a prior that draws
them together. Arrays carry a leading axis of training sets, so the folds cost little more than
one fit.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

STEPS = 3  # stopping early is a further pull towards the first guess
POOLING = 1.0  # the prior's weight, in well-determined coefficients for each block
START = 0.5  # the first guess at signal variance over noise variance


@dataclass(frozen=True)
class Regression:
    """`coef` is (p, q). `held_out` (n, q) predicts each row without using its target."""

    coef: np.ndarray
    held_out: np.ndarray


def relevance_regression(
    Z: np.ndarray, targets: np.ndarray, edges: np.ndarray, trained: np.ndarray
) -> Regression:
    """Regress centred `targets` (n, q) on centred `Z` (n, p), whose blocks start at `edges`.

    `trained` (folds, n) marks the rows of each fold's training set. A held-out prediction is
    the exact leave-one-out one, under variances that were learned in a fold without that row:
    those learned from all rows would flatter it.
    """
    n, p = Z.shape
    sets = np.vstack([np.ones(n), trained[trained.sum(axis=1) > 2]])
    solver = _ByColumns(Z, edges, sets) if p <= n else _ByRows(Z, edges, sets)
    counts = sets.sum(axis=1)[:, None, None]
    centred = sets[:, :, None] * (targets - (sets @ targets)[:, None] / counts)
    variances = np.full((len(sets), len(edges) - 1), START * n / np.vdot(Z, Z))
    for _ in range(STEPS):
        energy, determined = solver.evidence(variances, centred)
        variances = _next_variances(energy * (counts[:, 0] - 1), determined, variances)
    coef, residual, slack = solver.leave_one_out(variances, targets)
    source = np.argmin(sets, axis=0), np.arange(n)
    predicted = targets - residual[source] / slack[source][:, None]
    return Regression(coef, predicted + targets / (n - 1))  # less the intercept's own shift


def _next_variances(energy: np.ndarray, determined: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Squared coefficients over the number that the data determine, pooled between blocks."""
    common = energy.sum(axis=1, keepdims=True) / determined.sum(axis=1, keepdims=True)
    return np.clip((energy + POOLING * common) / (determined + POOLING), last / 30, last * 30)


def _in_noise_units(values: np.ndarray, centred: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """Whiten the last axis of `values` by the noise's scatter, so each target counts alike."""
    q = centred.shape[2]
    scatter = centred.mT @ residual + 1e-9 * np.eye(q)
    return values @ np.linalg.inv(np.linalg.cholesky(scatter)).mT / np.sqrt(q)


class _ByColumns:
    """Solves p x p systems."""

    def __init__(self, Z: np.ndarray, edges: np.ndarray, sets: np.ndarray) -> None:
        self.Z, self.starts, self.widths = Z, edges[:-1], np.diff(edges)
        self.grams = (sets[:, None, :] * Z.T) @ Z

    def evidence(self, variances: np.ndarray, centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each set and block: the squared coefficients, and how many are well determined."""
        prior = np.repeat(variances, self.widths, axis=1)
        inverse = _inverses(self.grams.copy(), 1 / prior)
        coef = inverse @ (self.Z.T @ centred)
        energy = (_in_noise_units(coef, centred, centred - self.Z @ coef) ** 2).sum(axis=2)
        determined = np.maximum(1 - inverse.diagonal(axis1=1, axis2=2) / prior, 1e-12)
        return np.add.reduceat(energy, self.starts, 1), np.add.reduceat(determined, self.starts, 1)

    def leave_one_out(self, variances: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
        """Fitted on all rows: the first set's coef, and each set's residuals and 1 - leverage."""
        grams = np.repeat(self.grams[:1], len(variances), axis=0)
        spread = self.Z @ _inverses(grams, 1 / np.repeat(variances, self.widths, axis=1))
        coef = spread.mT @ targets
        slack = 1 - 1 / len(targets) - np.einsum("snp,np->sn", spread, self.Z)
        return coef[0], targets - self.Z @ coef, slack


class _ByRows:
    """Solves n x n systems, for more columns than rows."""

    def __init__(self, Z: np.ndarray, edges: np.ndarray, sets: np.ndarray) -> None:
        self.Z, self.widths, self.sets = Z, np.diff(edges), sets
        self.kernels = np.stack([b @ b.T for b in np.split(Z, edges[1:-1], axis=1)])

    def evidence(self, variances: np.ndarray, centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        flat = self.kernels.reshape(len(self.kernels), -1)
        masks = self.sets[:, :, None] * self.sets[:, None, :]
        inverse = _inverses((variances @ flat).reshape(masks.shape) * masks, 1.0) * masks
        dual = inverse @ centred
        dual = _in_noise_units(dual, centred, dual)
        energy = np.einsum("bsnq,snq->sb", self.kernels[:, None] @ dual, dual)
        determined = variances * (inverse.reshape(len(inverse), -1) @ flat.T)
        return variances**2 * energy, np.maximum(determined, 1e-12)

    def leave_one_out(self, variances: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
        inverse = _inverses(np.tensordot(variances, self.kernels, 1), 1.0)
        dual = inverse @ targets
        coef = np.repeat(variances[0], self.widths)[:, None] * (self.Z.T @ dual[0])
        return coef, dual, inverse.diagonal(axis1=1, axis2=2) - 1 / len(targets)


def _inverses(matrices: np.ndarray, ridge: np.ndarray | float) -> np.ndarray:
    """Invert each positive-definite `matrix + diag(ridge)`, overwriting the input."""
    np.einsum("sii->si", matrices)[:] += ridge
    for matrix in matrices:
        factor, _ = lapack.dpotrf(matrix.T, lower=1, overwrite_a=1)
        root, _ = lapack.dtrtri(factor, lower=1, overwrite_c=1)
        matrix[:] = root.T @ root
    return matrices
