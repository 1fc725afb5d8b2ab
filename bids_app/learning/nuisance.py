"""Estimate the effects of covariates and scanners, apart from those of disease.

Each column is modelled as `mean + covariates @ slopes + scanner offset + class effect + noise`,
and the slopes and offsets are taken off. Leaving the class out of that model removes any disease
effect that goes with a scanner. Leaving it in puts the error of the offsets into training and test
rows alike, where a classifier reads it as disease. So a class effect stays in only as far as the
data prove it at equal covariates and on the same scanner.
"""

import numpy as np
from scipy.special import chdtrc, fdtrc

from bids_app.learning.columns import column_means
from bids_app.learning.positive_definite import invert

FEWEST_ROWS = 10  # to correct a column, or to use a covariate
MIN_CONTROLS = 5  # with fewer, a scanner's offset is shrunk; a new scanner needs as many
UNPROVEN, PROVEN = 0.02, 0.001  # p-values between which a class effect is phased in
MILD, GRAVE = 0.3, 0.55  # shares of a class that the nuisance terms explain
LENIENCY = 20  # by which those p-values grow where the confounding is mild
MOST_TESTED = 500  # residuals in the joint test, which costs their cube
FREE = 1e-7  # the ridge on a term that is not to be shrunk


class Nuisance:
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
            X = np.where(seen, X - column_means(X, 1), 0.0)
            proven = self._proven_effects(X, seen, groups, rotated)
            fitted = self._solve(self.design, (X - groups @ proven) * seen, seen)
            if not rotated:
                fitted *= _squares((X - self.design @ fitted) * seen) > 1e-9 * _squares(X)
            coef[:, usable] = fitted
        return np.split(coef[1:], [self.first_scanner - 1])

    def stretch(self) -> np.ndarray:
        """By what share each row's residual would grow, had the row been left out of the fit."""
        if (n := len(self.design)) < FEWEST_ROWS:
            return np.zeros(n)
        inverse = self._inverse(self.design.T @ self.design)
        leverage = (self.design @ inverse * self.design).sum(axis=1)
        return (1 - 1 / n) / (1 - np.minimum(leverage, 0.5)) - 1

    def _solve(self, design: np.ndarray, X: np.ndarray, seen: np.ndarray) -> np.ndarray:
        """Regress each column of X (0 in gaps) on its own rows. Further terms get a ridge of 1."""
        if seen.all():
            return self._inverse(design.T @ design) @ (design.T @ X)
        inverses = self._inverse((seen.T[:, None, :] * design.T) @ design)
        return np.einsum("pij,jp->ip", inverses, design.T @ X)

    def _inverse(self, grams: np.ndarray) -> np.ndarray:
        diagonal = np.einsum("...ii->...i", grams)
        term = np.arange(grams.shape[-1])
        small = (term >= self.first_scanner) & (diagonal < MIN_CONTROLS)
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
        axes, effects, p = _tested(effects, residuals, seen.mean(axis=0), len(X) - spent, rotated)
        p = np.clip(p / _leniency(groups, apart), PROVEN, UNPROVEN)
        return contrasts @ axes @ (np.log(p / UNPROVEN) / np.log(PROVEN / UNPROVEN) * effects)


def _leniency(groups: np.ndarray, apart: np.ndarray) -> float:
    """Where the nuisance terms say little of the classes, little can leak: ask for less proof."""
    total = _squares(groups - groups.mean(axis=0))
    explained = 1 - _squares(apart)[total > 1e-9] / total[total > 1e-9]
    return float(LENIENCY ** np.clip((GRAVE - explained.max()) / (GRAVE - MILD), 0, 1))


def _tested(
    effects: np.ndarray, residuals: np.ndarray, present: np.ndarray, dof: float, rotated: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The principal axes of `effects` (contrasts, p), the effects along them, and their p-values.

    Each principal contrast is tested over all columns together and, unless they are rotated,
    column by column. `present` is the share of each column that was measured.
    """
    own_dof = np.maximum(dof - len(residuals) * (1 - present), 1)
    rows = np.vstack([effects * np.sqrt(present), residuals * np.sqrt(dof / own_dof)])
    spread = np.sqrt(_squares(rows).sum() if rotated else _squares(rows)) + 1e-150
    rows, c = rows / spread, len(effects)
    if min(residuals.shape) > MOST_TESTED:  # that many residuals show the noise well enough
        some = c + np.linspace(0, len(residuals) - 1, MOST_TESTED, dtype=int)
        rows, dof = np.vstack([rows[:c], rows[some] * np.sqrt(len(residuals) / dof)]), MOST_TESTED
    axes, joint = _principal_contrasts(rows, c, dof + c)
    p, effects = joint[:, None], axes.T @ effects
    if not rotated:
        ratio = effects**2 * present / (_squares(residuals) / own_dof + 1e-30 * spread**2 + 1e-300)
        p = np.minimum(p, effects.size * fdtrc(1, own_dof, ratio))
    return axes, effects, p


def _principal_contrasts(rows: np.ndarray, c: int, dof: float) -> tuple[np.ndarray, np.ndarray]:
    """The axes of the first c rows, largest first, and p-values for each with all those after it.

    The statistic is a ridge form of Pillai's trace, which a strong common factor cannot swamp.
    With no effect, those rows are random directions among `dof`; three moments give the tail.
    """
    wide = rows.shape[1] > len(rows)
    gram = rows @ rows.T if wide else rows.T @ rows
    ridge = np.trace(gram) / min(dof, len(gram)) + 1e-150
    inverse = invert(gram, ridge)
    hat = -ridge * inverse
    np.einsum("ii->i", hat)[:] += 1
    sizes, axes = np.linalg.eigh(hat[:c, :c] if wide else rows[:c] @ inverse @ rows[:c].T)
    mean, square = np.trace(hat) / dof, np.vdot(hat, hat)
    second = max(square - dof * mean**2, 1e-12)
    third = np.vdot(hat @ hat.T, hat) - 3 * mean * square + 2 * dof * mean**3
    count = np.arange(1, c + 1)
    z = (sizes.cumsum() - count * mean) / np.sqrt(2 * count * second / (dof * (dof + 2)))
    shape = count / max(third / second**1.5, 0.02) ** 2
    return axes[:, ::-1], chdtrc(shape, np.maximum(shape + z * np.sqrt(2 * shape), 0))[::-1]


def _squares(X: np.ndarray) -> np.ndarray:
    return np.einsum("np,np->p", X, X)
