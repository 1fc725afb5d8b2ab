"""Factors and inverses of covariances, at half the cost of the general routines."""

import numpy as np
from scipy.linalg import lapack


def cholesky(matrix: np.ndarray) -> np.ndarray:
    """The lower factor of a symmetric matrix, which is overwritten."""
    factor, failed = lapack.dpotrf(matrix.T, lower=1, overwrite_a=1)
    if failed:
        raise np.linalg.LinAlgError("A regularised covariance is not positive definite.")
    return factor


def invert(matrix: np.ndarray, ridge: np.ndarray | float) -> np.ndarray:
    """Invert `matrix + diag(ridge)`, overwriting the input."""
    np.einsum("ii->i", matrix)[:] += ridge
    half = lapack.dpotri(cholesky(matrix), lower=1, overwrite_c=1)[0]
    np.einsum("ii->i", half)[:] /= 2
    return half.T + half
