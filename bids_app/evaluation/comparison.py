"""Whether one method beats another on the same folds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtr, stdtrit

from bids_app.evaluation.metrics import variance_inflation


class Comparison(NamedTuple):
    """The first method's mean score less the second's, its 95% interval and a two-sided test."""

    difference: float
    ci_low: float
    ci_high: float
    t: float
    dof: int
    p_value: float


def compare_methods(
    first: ArrayLike, second: ArrayLike, *, n_train: float, n_test: float
) -> Comparison:
    """Nadeau and Bengio's corrected resampled t test, from one score per fold and method.

    `n_train` and `n_test` are the mean numbers of people on each side of a fold. Folds in which
    either score is NaN are left out, and with fewer than two left the result is NaN.
    """
    if np.shape(first) != np.shape(second):
        raise ValueError("Both methods need one score for each of the same folds.")
    differences = np.subtract(first, second, dtype=float)
    differences = differences[~np.isnan(differences)]
    folds = len(differences)
    if folds < 2:
        return Comparison(np.nan, np.nan, np.nan, np.nan, 0, np.nan)
    # Folds that agree exactly are no proof of certainty: allow one person in one fold.
    variance = max(differences.var(ddof=1), 1 / (n_test**2 * folds))
    people = n_train + n_test
    # With many repeats the published correction is too small, and the intervals' own applies.
    least = variance_inflation(people, folds * n_test) * n_test / people
    error = float(np.sqrt(variance * max(1 / folds + n_test / n_train, least)))
    mean, dof = float(differences.mean()), folds - 1
    half = float(stdtrit(dof, 0.975)) * error
    p_value = float(2 * stdtr(dof, -abs(mean) / error))
    return Comparison(mean, mean - half, mean + half, mean / error, dof, p_value)
