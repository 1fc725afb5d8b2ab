"""Whether Markov chains agree, and how many independent draws they are worth."""

import numpy as np

from bids_app.core.images import Array


def diagnose(draws: Array) -> tuple[Array, Array]:
    """Split R-hat and effective sample size of each quantity in (draws, quantities, chains).

    Autocorrelations are summed in pairs while those stay positive and falling (Geyer's rule).
    """
    n = len(draws) // 2
    halves = draws[: 2 * n].reshape(2, n, *draws.shape[1:])
    means = halves.mean(axis=1, keepdims=True)
    centred = halves - means
    total = 2 * n * draws.shape[2]

    def autocovariance(lag: int) -> Array:
        return np.einsum("htqm,htqm->qm", centred[:, lag:], centred[:, : n - lag]).sum(1) / total

    variance = autocovariance(0)
    within = variance * n / (n - 1)
    pooled = variance + means.var(axis=(0, 1, 3), ddof=1)
    time, pair = np.full(len(pooled), -1.0), np.full(len(pooled), np.inf)
    for lag in range(0, n - 1, 2):
        even = autocovariance(lag) if lag else within
        pair = np.clip(2 - (2 * within - even - autocovariance(lag + 1)) / pooled, 0, pair)
        if not pair.any():
            break
        time += 2 * pair
    return np.sqrt(pooled / within), total / np.maximum(time, 1 / np.log10(total))
