"""Empty cells under a Gaussian model of standardised columns."""

import numpy as np


def shrunk_correlation(Z: np.ndarray) -> np.ndarray:
    """The correlation of centred columns (0 in gaps), drawn towards none as far as its noise asks.

    The amount is the summed sampling variance of the correlations over their summed squares.
    """
    unit = Z / np.sqrt(np.maximum(np.einsum("np,np->p", Z, Z), 1e-300))
    correlation = unit.T @ unit
    np.fill_diagonal(correlation, 0)
    squares = unit * unit
    signal = np.vdot(correlation, correlation)
    noise = (squares.sum(axis=1) ** 2).sum() - np.vdot(squares, squares) - signal / len(Z)
    correlation *= np.clip(1 - noise / max(signal, 1e-300), 0, 1 - 1 / len(Z))
    np.fill_diagonal(correlation, 1)
    return correlation


def expected_cells(Z: np.ndarray, empty: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Z (0 in gaps) with each empty cell at its expectation given the row's other cells."""
    return Z - _solve_in_gaps(precision, empty, (Z @ precision)[:, :, None])[:, :, 0]


def without_cells(
    coef: np.ndarray, empty: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Restate the scores `z @ coef` for rows that lack cells.

    Returns the (n, p, q) coefficients on the remaining cells that give each score's
    expectation, and the (n, q) variance of each score that is lost.
    """
    solved = _solve_in_gaps(precision, empty, np.broadcast_to(coef, (len(empty), *coef.shape)))
    return (coef - precision @ solved) * ~empty[:, :, None], (solved * coef).sum(axis=1)


def _solve_in_gaps(precision: np.ndarray, empty: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each row, inv(precision[gaps, gaps]) @ right[row, gaps], and 0 outside its gaps."""
    solved = np.zeros(right.shape)
    counts = empty.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for rows in np.array_split(alike, 1 + len(alike) * count**2 // 2**22):
            gaps = np.nonzero(empty[rows])[1].reshape(len(rows), count)
            minors = precision[gaps[:, :, None], gaps[:, None, :]]
            solved[rows[:, None], gaps] = np.linalg.solve(minors, right[rows[:, None], gaps])
    return solved
