"""Ridge logistic regression that chooses its own penalty."""

from collections.abc import Sequence
from math import log
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from bids_app.learning.base import ClassWeight, ScoringLearner, class_weights, positive_numbers
from bids_app.learning.lanes import aligned_zeros
from bids_app.learning.logistic_solver import THETA, Regression, minimise, pose
from bids_app.learning.search import TIE, Folds, inner_splits, score_shares, training_weights

CS = tuple(2.0**power for power in range(-6, 7))
SEARCH_TOLERANCE, TOLERANCE = 1e-4, 1e-8  # in log-odds


class TunedLogistic(ScoringLearner):
    """`GridSearchCV` over `LogisticRegression`, multinomial for three classes or more.

    For standardised features. Ties go to the smallest C. `coef_` and `intercept_` are
    scikit-learn's: one row, for the second class, or a row for each of three or more.
    """

    def __init__(
        self,
        Cs: Sequence[float] = CS,
        cv: Folds = 5,
        scoring: str = "balanced_accuracy",
        class_weight: ClassWeight = "balanced",
        random_state: int = 0,
    ) -> None:
        self.Cs = Cs
        self.cv = cv
        self.scoring = scoring
        self.class_weight = class_weight
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Search the grid, then refit the best setting on every row."""
        X, y = self._training_data(X, y)
        Cs = np.unique(positive_numbers("Cs", self.Cs))
        splits = inner_splits(self.cv, y, self.random_state)
        weights = training_weights(self.class_weight, y, self.classes_, splits)
        mean = X.mean(axis=0)
        axes = _principal_axes(X - mean)
        problem = pose(np.column_stack([np.ones(len(X)), (X - mean) @ axes]), y)
        C, loss = _search(problem, y, Cs, weights, score_shares(self.scoring, y, splits))

        weight = class_weights(self.class_weight, y, self.classes_)[y]
        theta = _Path(problem, y, weight).solve(C, TOLERANCE)[:, : axes.shape[1] + 1]
        theta = theta[1:] - theta[0] if len(theta) == 2 else theta - theta.mean(axis=0)
        self.coef_ = theta[:, 1:] @ axes.T
        self.intercept_ = theta[:, 0] - self.coef_ @ mean
        self.best_params_, self.best_score_ = {"Cs": C}, 1 - loss if splits else None
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """(n,) log-odds of the second class, or (n, k) scores of three or more."""
        scores = self._class_scores(self._test_data(X))
        return scores[:, 1] if len(self.classes_) == 2 else scores

    def _class_scores(self, X: np.ndarray) -> np.ndarray:
        scores = X @ self.coef_.T + self.intercept_
        return scores * [0.0, 1.0] if len(self.classes_) == 2 else scores


class _Path:
    """The solutions for one set of row weights, each started from those before."""

    def __init__(self, problem: Regression, y: np.ndarray, weights: np.ndarray) -> None:
        self.problem, self.weights = problem, aligned_zeros((1, len(y)))
        self.weights[0, : len(y)] = weights
        self.solved: list[tuple[float, np.ndarray]] = []
        self.start = np.zeros_like(problem.matrices[THETA])
        # The solution as C vanishes. A class with no weight starts, and stays, out of reach.
        self.start[:, 0] = np.log(np.bincount(y, weights) + 1e-100)

    def solve(self, C: float, tolerance: float) -> np.ndarray:
        """Theta at `C`, which is no smaller than the last. Leaves its scores in the problem."""
        theta = self.problem.matrices[THETA]
        theta[:] = self.solved[-1][1] if self.solved else self.start
        if len(self.solved) == 2:
            (older, old), (newer, new) = self.solved
            theta += min(log(C / newer) / log(newer / older), 1) * (new - old)
        # Two classes have opposite rows, and the penalty is on their difference.
        minimise(self.problem, self.weights, C / 2 if len(theta) == 2 else C, tolerance)
        self.solved = [*self.solved[-1:], (C, theta.copy())]
        return self.solved[-1][1]


def _principal_axes(X: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span the rows of a centred X. The penalty ignores rotation."""
    if np.abs(X).max() > 1e100:
        raise ValueError("X has enormous values: standardise the features.")
    if X.shape[1] <= len(X):
        return np.linalg.eigh(X.T @ X)[1]
    return np.linalg.svd(X.T, full_matrices=False)[0]


def _search(
    problem: Regression, y: np.ndarray, Cs: np.ndarray, weights: np.ndarray, shares: np.ndarray
) -> tuple[float, float]:
    """The best C and its loss. Hard folds go first, and a C is left as soon as it has lost."""
    paths, errors = [_Path(problem, y, weight) for weight in weights], np.zeros(len(weights))
    best, least = float(Cs[0]), np.inf
    for C in Cs.tolist():
        loss = 0.0
        for split in (-errors).argsort(kind="stable").tolist():
            if loss >= least - TIE:
                break
            paths[split].solve(C, SEARCH_TOLERANCE)
            errors[split] = shares[split] @ (problem.scores.argmax(axis=0)[: len(y)] != y)
            loss += float(errors[split])
        if loss < least - TIE:
            best, least = C, loss
    return best, least
