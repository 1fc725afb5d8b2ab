"""How a table's columns form blocks and modalities, and how they are put on one scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

FEWEST_VALUES = 3  # a column with fewer has no usable spread
UNLIMITED = float(np.finfo(float).max)  # JSON has no infinity


@dataclass(frozen=True)
class Layout:
    """Each column's `block`; each block's `modality`, and whether it holds `rotated` voxels."""

    block: np.ndarray
    modality: np.ndarray
    rotated: np.ndarray

    @classmethod
    def of(
        cls,
        n_columns: int,
        groups: Sequence[int] | None,
        modalities: Sequence[int] | None,
        rotated: Sequence[bool] | None,
    ) -> "Layout":
        """Check an estimator's parameters. The defaults are one block of ordinary columns."""
        block = _numbers("groups", groups, n_columns, "column of X")
        listed = [len(values) for values in (modalities, rotated) if values is not None]
        n_blocks = max(block.max() + 1, *listed, 0)
        modality = _numbers("modalities", modalities, n_blocks, "block")
        return cls(block, modality, _numbers("rotated", rotated, n_blocks, "block") > 0)

    @property
    def n_modalities(self) -> int:
        return int(self.modality.max()) + 1

    def columns(self, modality: int, usable: np.ndarray) -> np.ndarray:
        """A modality's usable columns, block after block."""
        own = np.flatnonzero((self.modality[self.block] == modality) & usable)
        return own[np.argsort(self.block[own], kind="stable")]

    def has_voxels(self, columns: np.ndarray) -> bool:
        return bool(self.rotated[self.block[columns]].any())

    def empty_cells(self, X: np.ndarray) -> np.ndarray:
        """Where X has gaps. Part of a rotated block means nothing, so it goes as a whole."""
        empty = np.isnan(X)
        if empty.any():
            for block in np.flatnonzero(self.rotated):
                own = self.block == block
                empty[np.ix_(empty[:, own].any(axis=1), own)] = True
        return empty


def column_means(X: np.ndarray, fewest: int = 1) -> np.ndarray:
    """Means over the cells present; NaN where there are under `fewest`."""
    gaps = np.isnan(X)
    if len(X) >= fewest and not gaps.any():
        return X.sum(axis=0) / len(X)
    counts = len(X) - gaps.sum(axis=0)
    return np.nansum(X, axis=0) / np.where(counts >= fewest, counts, np.nan)


def fences(X: np.ndarray) -> np.ndarray:
    """(2, p) limits well outside each column's middle 90%: about 4 SD for a Gaussian.

    A column whose middle 90% is one value, such as a rare sign, is not limited.
    """
    ordered = np.sort(X, axis=0)
    counts = len(X) - np.isnan(X).sum(axis=0)
    skipped = (counts + 10) // 20
    low, high = np.take_along_axis(ordered, np.array([skipped, counts - 1 - skipped]), axis=0)
    margin = 0.75 * (high - low)
    return np.where(margin > 0, [low - margin, high + margin], [[-UNLIMITED], [UNLIMITED]])


def centre_and_scale(
    X: np.ndarray, empty: np.ndarray, layout: Layout
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and SD; a rotated block has one scale, its root total variance.

    The scale is 0 for a column that is constant or almost always empty. X is overwritten.
    """
    counts = len(X) - empty.sum(axis=0)
    deviations = X
    deviations[empty] = 0
    centre = deviations.sum(axis=0) / np.maximum(counts, 1)
    deviations -= centre
    deviations[empty] = 0
    variance = np.einsum("np,np->p", deviations, deviations) / np.maximum(counts, 1)
    varies = (variance > 1e-24 * centre**2) & (counts >= FEWEST_VALUES)
    whole = np.bincount(layout.block, variance * varies)[layout.block]
    return centre, np.sqrt(np.where(layout.rotated[layout.block], whole, variance * varies))


def _numbers(name: str, values: Sequence[int] | None, length: int, unit: str) -> np.ndarray:
    if values is None:
        return np.zeros(length, dtype=np.intp)
    numbers = np.asarray(values)
    if numbers.shape != (length,) or numbers.dtype.kind not in "iub" or numbers.min() < 0:
        raise ValueError(
            f"{name} must give a whole number from 0 for each {unit} ({length} in all), "
            f"and has {numbers.size} values of type {numbers.dtype}."
        )
    return numbers.astype(np.intp)
