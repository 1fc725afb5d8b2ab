"""Repeated-measures analysis of variance. `values` is (units, levels of each factor...)."""

from collections.abc import Iterator
from functools import reduce
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats
from scipy.linalg import helmert

from bids_app.core.images import Array

ROUNDING = 1e-12


def repeated_measures(values: Array, factors: list[str]) -> pd.DataFrame:
    """Every main effect and interaction, with its sphericity and the corrected p."""
    rows = [
        {"Effect": " x ".join(factors[i] for i in effect), **_effect(_scores(values, effect))}
        for order in range(1, len(factors) + 1)
        for effect in combinations(range(len(factors)), order)
    ]
    return pd.DataFrame(rows)


def pairs(values: Array, levels: dict[str, list[str]]) -> pd.DataFrame:
    """Paired t tests between each factor's levels, averaged over the other factors."""
    rows: list[list[object]] = []
    for axis, (factor, names) in enumerate(levels.items(), start=1):
        means = np.moveaxis(values, axis, 0).reshape(len(names), len(values), -1).mean(axis=2)
        rows += ([factor, *row] for row in _paired_tests(dict(zip(names, means, strict=True))))
    headers = ["Factor", "First", "Second", "First mean", "Second mean", "t", "df", "p"]
    return pd.DataFrame(rows, columns=[*headers, "p (Bonferroni)"])


def normality(wide: pd.DataFrame) -> pd.DataFrame:
    """The Shapiro-Wilk test of each column."""
    tests = [
        tuple(stats.shapiro(column)) if np.ptp(column) > ROUNDING else (np.nan, np.nan)
        for column in wide.to_numpy().T
    ]
    return pd.DataFrame(tests, wide.columns, ["W", "p"]).reset_index()


def _paired_tests(means: dict[str, Array]) -> Iterator[list[object]]:
    couples = list(combinations(means, 2))
    for a, b in couples:
        varies = np.ptp(means[a] - means[b]) > ROUNDING
        t, p = stats.ttest_rel(means[a], means[b]) if varies else (np.nan, np.nan)
        adjusted = np.minimum(p * len(couples), 1)
        yield [a, b, means[a].mean(), means[b].mean(), t, len(means[a]) - 1, p, adjusted]


def _scores(values: Array, effect: tuple[int, ...]) -> Array:
    """Each unit's values on the effect's orthonormal contrasts."""
    parts = [
        helmert(size) if axis in effect else np.full((1, size), size**-0.5)
        for axis, size in enumerate(values.shape[1:])
    ]
    return values.reshape(len(values), -1) @ reduce(np.kron, parts).T


def _effect(scores: Array) -> dict[str, float]:
    n, dof = scores.shape
    variances = np.linalg.eigvalsh(np.atleast_2d(np.cov(scores.T)))
    if variances.max() < ROUNDING**2:
        variances[:] = np.nan
    f = n * (scores.mean(axis=0) ** 2).sum() / variances.sum()
    epsilon = variances.sum() ** 2 / (dof * (variances**2).sum())
    w, sphericity = _mauchly(variances, n - 1)
    return {
        "F": f,
        "df": dof,
        "Error df": dof * (n - 1),
        "p": stats.f.sf(f, dof, dof * (n - 1)),
        "Mauchly's W": w,
        "p (Mauchly)": sphericity,
        "Epsilon": epsilon,
        "p (Greenhouse-Geisser)": stats.f.sf(f, epsilon * dof, epsilon * dof * (n - 1)),
    }


def _mauchly(variances: Array, error_dof: int) -> tuple[float, float]:
    """W and its p, to second order. NaN for one contrast, or too few units to estimate them."""
    d = len(variances)
    if d == 1 or not variances.min() > ROUNDING * variances.max():
        return np.nan, np.nan
    w = np.prod(variances / variances.mean())
    size = error_dof - (2 * d**2 + d + 2) / (6 * d)
    second = (
        (d + 2) * (d - 1) * (d - 2) * (2 * d**3 + 6 * d**2 + 3 * d + 2) / (288 * (d * size) ** 2)
    )
    dof = d * (d + 1) / 2 - 1
    near, far = stats.chi2.sf(-size * np.log(w), [dof, dof + 4])
    return w, min(near + second * (far - near), 1)
