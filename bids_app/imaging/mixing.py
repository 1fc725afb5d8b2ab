"""Least-squares mixes from a Gram matrix, free or non-negative."""

import numpy as np

from bids_app.core.compiled import jit
from bids_app.core.images import Array


def solve_mix(gram: Array, moments: Array, non_negative: bool) -> Array:
    """argmin_c |f - B c|^2 from B'B and B'f."""
    bordered = np.block([[gram, moments[:, None]], [moments, 0.0]])
    return regress(bordered, len(gram), non_negative)[0]


def regress(gram: Array, k: int, non_negative: bool) -> tuple[Array, Array]:
    """Regress the last column on the first `k`, given all the columns' Gram matrix.

    Returns the (k,) mix, and the Gram matrix of the other columns' residuals on the channels in
    use. A channel that is empty, or that others already span, gets 0.
    """
    swept, used = np.array(gram, dtype=float, order="C"), np.zeros(k, dtype=bool)
    floors = 1e-9 * np.abs(gram.diagonal()[:k]) + 1e-11 * abs(gram.diagonal()[:k].sum())
    _pivot(swept, used, floors, non_negative)
    return np.where(used, swept[:k, -1], 0.0), swept[k:, k:]


@jit()
def _pivot(a: Array, used: Array, floors: Array, non_negative: bool) -> None:
    """Sweep channels in and out by Murty's least-index rule, which cannot cycle.

    The last column then holds a used channel's coefficient, and an unused one's product with the
    residual.
    """
    size = len(a)
    for _ in range(100 * len(used)):
        p = -1
        for j in range(len(used)):
            if used[j]:
                wrong = non_negative and a[j, size - 1] < 0
            else:
                wrong = a[j, j] > floors[j] and (a[j, size - 1] > 0 or not non_negative)
            if wrong:
                p = j
                break
        if p < 0:
            return
        inverse = 1 / a[p, p]
        for i in range(size):
            if i != p:
                factor = a[i, p] * inverse
                for j in range(size):
                    if j != p:
                        a[i, j] -= factor * a[p, j]
        for j in range(size):
            a[j, p] = a[p, j] = a[p, j] * (-inverse if used[p] else inverse)
        a[p, p], used[p] = -inverse, not used[p]
