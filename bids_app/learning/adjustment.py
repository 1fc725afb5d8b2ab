"""Correct measures for age, sex, head size and scanner."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import TransformerMixin

from bids_app.core.errors import Refusal, listing
from bids_app.learning.base import CheckedInput
from bids_app.learning.columns import column_means
from bids_app.learning.nuisance import FEWEST_ROWS, MIN_CONTROLS, Nuisance


class CovariateAdjustment(TransformerMixin, CheckedInput):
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

    scanners_: list[str]
    offsets_: np.ndarray
    control_mean_: np.ndarray

    takes_gaps = True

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
        self._fit(X, y, covariates, scanner, is_control)
        return self

    def transform(
        self, X: ArrayLike, *, covariates: ArrayLike | None = None, scanner: ArrayLike | None = None
    ) -> np.ndarray:
        """Correct each row on its own. A covariate that is NaN is taken to be average."""
        return self._corrected(X, covariates, scanner)

    def fit_transform(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        covariates: ArrayLike | None = None,
        scanner: ArrayLike | None = None,
        is_control: ArrayLike | None = None,
    ) -> np.ndarray:
        """Fit, and correct the training rows so that they scatter as new rows will.

        A row pulls the fit towards itself, so `transform` leaves it too close to its class's mean,
        and a classifier trained on that is too confident. Leverage gives the distance back.
        """
        labels, stretch = self._fit(X, y, covariates, scanner, is_control)
        table = self._corrected(X, covariates, scanner)
        for label in np.unique(labels):
            own = labels == label
            table[own] += stretch[own, None] * (table[own] - column_means(table[own]))
        return table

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
        if count < MIN_CONTROLS:
            raise Refusal(
                f'Scanner "{name}" has {count} controls, and a new scanner needs '
                f"{MIN_CONTROLS}. Add controls from that scanner."
            )
        offset = column_means(table, MIN_CONTROLS) - self.control_mean_
        if self.rotated:
            offset[self.control_mean_ == 0] = 0  # the norm outside the span is no coordinate
        self.scanners_ = [*self.scanners_, str(name)]
        self.offsets_ = np.vstack([self.offsets_, offset])
        return self

    def _fit(
        self, X: Any, y: Any, covariates: Any, scanner: Any, is_control: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Set the state. Returns each row's label and `Nuisance.stretch`."""
        table = self._training_table(X)
        if self.unknown_scanner not in ("refuse", "ignore"):
            raise ValueError('unknown_scanner must be "refuse" or "ignore".')
        n, has = len(table), ~np.isnan(table).all(axis=1)
        everyone = _each_row("y", y, n, 0)
        labels = everyone[has]
        controls = _each_row("is_control", is_control, n, False)[has].astype(bool) | (labels == -1)
        table, values = table[has], _covariates(covariates, n)[has]
        names, site = np.unique(_each_row("scanner", scanner, n, "")[has], return_inverse=True)
        self.scanners_ = [str(name) for name in names]
        self.covariate_means_, per_unit = _covariate_scales(values)
        on_scanner = np.eye(len(names))[site]
        centred = np.nan_to_num(values - self.covariate_means_)
        nuisance = Nuisance(centred * per_unit, on_scanner)
        slopes, offsets = nuisance.effects(table, _group_design(labels, controls), self.rotated)
        self.slopes_ = slopes * per_unit[:, None]
        self.offsets_ = offsets - on_scanner.sum(axis=0) @ offsets / max(len(table), 1)
        corrected = table[controls] - centred[controls] @ self.slopes_
        self.control_mean_ = column_means(corrected - self.offsets_[site[controls]], fewest=1)
        stretch = np.zeros(n)
        stretch[has] = nuisance.stretch()
        return everyone, stretch

    def _corrected(self, X: Any, covariates: Any, scanner: Any) -> np.ndarray:
        table = self._less_covariates(X, covariates)
        names = _each_row("scanner", scanner, len(table), "").astype(str).tolist()
        known = {name: row for row, name in enumerate(self.scanners_)}
        rows = np.array([known.get(name, -1) for name in names])
        unknown = np.flatnonzero((rows < 0) & ~np.isnan(table).all(axis=1))
        if len(unknown) and self.unknown_scanner == "refuse":
            raise Refusal(
                f"The model has not seen scanner {listing(sorted({names[i] for i in unknown}))}; "
                f"it knows {listing(self.scanners_)}. "
                f"Include {MIN_CONTROLS} or more controls from each new scanner."
            )
        table -= np.vstack([self.offsets_, np.zeros(table.shape[1])])[rows]
        return table

    def _less_covariates(self, X: ArrayLike, covariates: ArrayLike | None) -> np.ndarray:
        table = self._test_data(X).copy()
        values = _covariates(covariates, len(table))
        if values.shape[1] != len(self.slopes_):
            raise ValueError(f"Training had {len(self.slopes_)} covariates, not {values.shape[1]}.")
        centred = np.nan_to_num(values - self.covariate_means_)
        for column, slopes in zip(centred.T, self.slopes_, strict=True):
            table -= column[:, None] * slopes  # BLAS would round a row differently in a batch
        return table


def _group_design(y: np.ndarray, controls: np.ndarray) -> np.ndarray:
    """Indicators of class and of being a control. Reference controls are like labelled ones."""
    labelled = y != -1
    classes = (y[:, None] == np.unique(y[labelled])).astype(float)
    if (labelled & controls).any():
        classes[~labelled] = classes[labelled & controls].mean(axis=0)
    return np.column_stack([classes, controls])


def _covariate_scales(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each covariate's mean and 1 / SD, which is 0 when it is constant or seldom given."""
    means = np.nan_to_num(column_means(values, 1))
    spread = np.sqrt(column_means((values - means) ** 2, FEWEST_ROWS))
    usable = spread > 1e-12 * np.abs(means)
    return means, usable / np.where(usable, spread, 1)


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
