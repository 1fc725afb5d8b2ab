"""Correct measures for age, sex, head size and scanner.

Each column is modelled as `mean + covariates @ slopes + scanner offset + class effect + noise`,
and the slopes and offsets are taken off. Leaving the class out of that model removes any disease
effect that goes with a scanner. Leaving it in puts the error of the offsets into training and test
rows alike, where a classifier reads it as disease. So a class effect stays in only as far as the
data prove it at equal covariates and on the same scanner.
"""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import fdtrc
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import validate_data

from bids_app.core.errors import Refusal, listing
from bids_app.learning.columns import WITH_GAPS, AllowsGaps, checked

FEWEST_ROWS = 10  # to correct a column, or to use a covariate
FEWEST_ON_SCANNER = 5  # with fewer, a scanner's offset is shrunk; a new scanner needs as many
UNPROVEN, PROVEN = 0.02, 0.001  # p-values between which a class effect is phased in
FREE = 1e-7  # the ridge on a term that is not to be shrunk


class CovariateAdjustment(AllowsGaps, TransformerMixin, BaseEstimator):
    """Bring one modality's columns to the average covariates and scanner, in their own units.

    Parameters
    ----------
    rotated : the columns are voxel coordinates; the result then rotates with them.
    unknown_scanner : "refuse", or "ignore" to leave an unseen scanner's offset uncorrected.

    Attributes
    ----------
    slopes_ : (covariates, columns) for each unit of a covariate away from `covariate_means_`.
    scanners_, offsets_ : the names, and their (scanners, columns) offsets.
    control_mean_ : (columns,) of the corrected controls; NaN without any.
    """

    def __init__(self, rotated: bool = False, unknown_scanner: str = "refuse") -> None:
        self.rotated = rotated
        self.unknown_scanner = unknown_scanner

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        covariates: ArrayLike | None = None,
        scanner: ArrayLike | None = None,
        is_control: ArrayLike | None = None,
    ) -> Self:
        """`covariates` is (n, c) with NaN; `y` is -1 for rows that are only reference controls."""
        table = validate_data(self, X, **WITH_GAPS)
        if self.unknown_scanner not in ("refuse", "ignore"):
            raise ValueError('unknown_scanner must be "refuse" or "ignore".')
        n, has = len(table), ~np.isnan(table).all(axis=1)
        labels = _each_row("y", y, n, 0)[has]
        controls = _each_row("is_control", is_control, n, False)[has].astype(bool) | (labels == -1)
        table, values = table[has], _covariates(covariates, n)[has]
        names, site = np.unique(_each_row("scanner", scanner, n, "")[has], return_inverse=True)
        self.scanners_ = [str(name) for name in names]
        self.covariate_means_, per_unit = _covariate_scales(values)
        on_scanner = np.eye(len(names))[site]
        centred = np.nan_to_num(values - self.covariate_means_)
        nuisance = _Nuisance(centred * per_unit, on_scanner)
        slopes, offsets = nuisance.effects(table, _group_design(labels, controls), self.rotated)
        self.slopes_ = slopes * per_unit[:, None]
        self.offsets_ = offsets - on_scanner.sum(axis=0) @ offsets / max(len(table), 1)
        corrected = table[controls] - centred[controls] @ self.slopes_
        self.control_mean_ = _mean_of(corrected - self.offsets_[site[controls]], fewest=1)
        return self

    def transform(
        self, X: ArrayLike, *, covariates: ArrayLike | None = None, scanner: ArrayLike | None = None
    ) -> np.ndarray:
        """Correct each row on its own. A covariate that is NaN is taken to be average."""
        table = self._less_covariates(X, covariates)
        names = [str(name) for name in _each_row("scanner", scanner, len(table), "")]
        known = {name: row for row, name in enumerate(self.scanners_)}
        rows = np.array([known.get(name, -1) for name in names])
        unknown = np.flatnonzero((rows < 0) & ~np.isnan(table).all(axis=1))
        if len(unknown) and self.unknown_scanner == "refuse":
            raise Refusal(
                f"The model has not seen scanner {listing(sorted({names[i] for i in unknown}))}; "
                f"it knows {listing(self.scanners_)}. "
                f"Include {FEWEST_ON_SCANNER} or more controls from each new scanner."
            )
        table -= np.vstack([self.offsets_, np.zeros(table.shape[1])])[rows]
        return table

    def fit_transform(self, X: ArrayLike, y: ArrayLike | None = None, **rows: Any) -> np.ndarray:
        """`fit`, then `transform` of the same rows."""
        self.fit(X, y, **rows)
        return self.transform(X, covariates=rows.get("covariates"), scanner=rows.get("scanner"))

    def add_scanner(self, name: str, X: ArrayLike, covariates: ArrayLike | None = None) -> Self:
        """Take in a new scanner from its controls `X`, by matching them to the training controls.

        A column that too few controls have cannot be corrected, and becomes a gap on this scanner.
        """
        table = self._less_covariates(X, covariates)
        count = int((~np.isnan(table)).any(axis=1).sum())
        if name in self.scanners_:
            raise Refusal(f'The model already knows scanner "{name}". Give it no new controls.')
        if np.isnan(self.control_mean_).all():
            raise Refusal(
                f'Scanner "{name}" is new, and the model was trained with no controls to match '
                "its controls to. Train again with controls, or with people from that scanner."
            )
        if count < FEWEST_ON_SCANNER:
            raise Refusal(
                f'Scanner "{name}" has {count} controls, and a new scanner needs '
                f"{FEWEST_ON_SCANNER}. Add controls from that scanner."
            )
        offset = _mean_of(table, FEWEST_ON_SCANNER) - self.control_mean_
        if self.rotated:
            offset[self.control_mean_ == 0] = 0  # the norm outside the span is no coordinate
        self.scanners_ = [*self.scanners_, str(name)]
        self.offsets_ = np.vstack([self.offsets_, offset])
        return self

    def _less_covariates(self, X: ArrayLike, covariates: ArrayLike | None) -> np.ndarray:
        table = checked(self, X).copy()
        values = _covariates(covariates, len(table))
        if values.shape[1] != len(self.slopes_):
            raise ValueError(f"Training had {len(self.slopes_)} covariates, not {values.shape[1]}.")
        centred = np.nan_to_num(values - self.covariate_means_)
        for column, slopes in zip(centred.T, self.slopes_, strict=True):
            table -= column[:, None] * slopes  # BLAS would round a row differently in a batch
        return table


class _Nuisance:
    """Least squares on an intercept, standardised covariates and scanner indicators."""

    def __init__(self, covariates: np.ndarray, on_scanner: np.ndarray) -> None:
        self.design = np.column_stack([np.ones(len(covariates)), covariates, on_scanner])
        self.first_scanner = 1 + covariates.shape[1]

    def effects(self, X: np.ndarray, groups: np.ndarray, rotated: bool) -> list[np.ndarray]:
        """[slopes, offsets]; 0 for a column with too few values or that is itself a covariate."""
        coef = np.zeros((self.design.shape[1], X.shape[1]))
        seen = ~np.isnan(X)
        usable = seen.sum(axis=0) >= FEWEST_ROWS
        if usable.any():
            seen, X = seen[:, usable], X[:, usable]
            X = np.where(seen, X - _mean_of(X, 1), 0.0)
            proven = self._proven_effects(X, seen, groups, rotated)
            fitted = self._solve(self.design, (X - groups @ proven) * seen, seen)
            if not rotated:
                fitted *= _squares((X - self.design @ fitted) * seen) > 1e-9 * _squares(X)
            coef[:, usable] = fitted
        return np.split(coef[1:], [self.first_scanner - 1])

    def _solve(self, design: np.ndarray, X: np.ndarray, seen: np.ndarray) -> np.ndarray:
        """Regress each column of X (0 in gaps) on its own rows. Further terms get a ridge of 1."""
        if seen.all():
            return self._inverse(design.T @ design) @ (design.T @ X)
        inverses = self._inverse((seen.T[:, None, :] * design.T) @ design)
        return np.einsum("pij,jp->ip", inverses, design.T @ X)

    def _inverse(self, grams: np.ndarray) -> np.ndarray:
        diagonal = np.einsum("...ii->...i", grams)
        term = np.arange(grams.shape[-1])
        small = (term >= self.first_scanner) & (diagonal < FEWEST_ON_SCANNER)
        diagonal += np.where(small | (term >= self.design.shape[1]), 1.0, FREE) * (term > 0)
        return np.linalg.inv(grams)

    def _proven_effects(
        self, X: np.ndarray, seen: np.ndarray, groups: np.ndarray, rotated: bool
    ) -> np.ndarray:
        """(groups, columns): the group effects that the nuisance terms cannot account for."""
        if not seen.all():
            full = np.hstack([self.design, groups])
            X = np.where(seen, X, full @ self._solve(full, X, seen))
        solver = self._inverse(self.design.T @ self.design) @ self.design.T
        apart = groups - self.design @ (solver @ groups)
        information, axes = np.linalg.eigh(groups.T @ apart)
        contrasts = axes[:, information > 0.25] / np.sqrt(information[information > 0.25])
        spent = np.vdot(solver.T, self.design) + contrasts.shape[1]
        if not contrasts.size or len(X) - spent < 3:
            return np.zeros((groups.shape[1], X.shape[1]))
        effects = (apart @ contrasts).T @ X
        residuals = X - np.hstack([self.design, apart @ contrasts]) @ np.vstack(
            [solver @ X, effects]
        )
        return contrasts @ _gated(effects, residuals, seen.mean(axis=0), len(X) - spent, rotated)


def _gated(
    effects: np.ndarray, residuals: np.ndarray, present: np.ndarray, dof: float, rotated: bool
) -> np.ndarray:
    """Keep the significant part of `effects` (contrasts, p), whose errors are like a residual's.

    Each principal contrast is tested over all columns together (Bartlett's sequence, with Box's
    degrees of freedom for correlated columns) and, unless rotated, column by column.
    """
    own_dof = np.maximum(dof - len(residuals) * (1 - present), 1)
    spread = 1.0 if rotated else np.sqrt(_squares(residuals) / own_dof) + 1e-150
    residuals = residuals * (np.sqrt(dof / own_dof) / spread)
    axes, sizes, rows = np.linalg.svd(effects * np.sqrt(present) / spread, full_matrices=False)
    gram = residuals @ residuals.T if len(residuals) < len(present) else residuals.T @ residuals
    total = np.trace(gram) + 1e-150
    share = (np.vdot(gram, gram) / total**2 - 1 / dof) * dof**2 / ((dof - 1) * (dof + 2))
    columns = 1 / max(share, 1 / residuals.shape[1] if not rotated else 1e-4)
    left = len(effects) - np.arange(len(sizes))
    ratio = np.cumsum(sizes[::-1] ** 2)[::-1] / left / (total / dof)
    p = fdtrc(left * columns, dof * columns, ratio)[:, None]
    if not rotated:
        p = np.minimum(p, effects.size * fdtrc(1, own_dof, (sizes[:, None] * rows) ** 2))
    gate = np.log(np.clip(p, PROVEN, UNPROVEN) / UNPROVEN) / np.log(PROVEN / UNPROVEN)
    return axes @ (gate * (axes.T @ effects))


def _group_design(y: np.ndarray, controls: np.ndarray) -> np.ndarray:
    """Indicators of class and of being a control. Reference controls are like labelled ones."""
    labelled = y != -1
    classes = (y[:, None] == np.unique(y[labelled])).astype(float)
    if (labelled & controls).any():
        classes[~labelled] = classes[labelled & controls].mean(axis=0)
    return np.column_stack([classes, controls])


def _covariate_scales(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each covariate's mean and 1 / SD, which is 0 when it is constant or seldom given."""
    means = np.nan_to_num(_mean_of(values, 1))
    spread = np.sqrt(_mean_of((values - means) ** 2, FEWEST_ROWS))
    usable = spread > 1e-12 * np.abs(means)
    return means, usable / np.where(usable, spread, 1)


def _mean_of(X: np.ndarray, fewest: int) -> np.ndarray:
    """Column means over the cells present; NaN where there are under `fewest`."""
    counts = len(X) - np.isnan(X).sum(axis=0)
    return np.nansum(X, axis=0) / np.where(counts >= fewest, counts, np.nan)


def _squares(X: np.ndarray) -> np.ndarray:
    return np.einsum("np,np->p", X, X)


def _covariates(covariates: ArrayLike | None, n: int) -> np.ndarray:
    values = np.empty((n, 0)) if covariates is None else np.asarray(covariates, dtype=float)
    if values.ndim != 2 or len(values) != n or np.isinf(values).any():
        raise ValueError(f"covariates must be ({n}, c) finite numbers or NaN, not {values.shape}.")
    return values


def _each_row(name: str, values: ArrayLike | None, n: int, default: Any) -> np.ndarray:
    array = np.full(n, default) if values is None else np.asarray(values)
    if array.shape != (n,):
        raise ValueError(f"{name} must give one value for each of {n} rows, not {array.shape}.")
    return array
