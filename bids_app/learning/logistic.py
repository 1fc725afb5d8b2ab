"""Ridge logistic regression that chooses its own penalty."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from bids_app.learning.base import ClassWeight, ScoringLearner, class_weights, positive_numbers
from bids_app.learning.logistic_solver import Design, minimise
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
        design, axes = _principal_design(X - mean)
        C, loss = _search(design, y, Cs, weights, score_shares(self.scoring, y, splits))

        weight = class_weights(self.class_weight, y, self.classes_)[y]
        theta = _prior_model(design, y, weight)
        minimise(design, y, weight, C, theta, TOLERANCE)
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


def _principal_design(X: np.ndarray) -> tuple[Design, np.ndarray]:
    """The design for a centred X, and its axes (columns, q - 1). The penalty ignores rotation."""
    if np.abs(X).max() > 1e100:
        raise ValueError("X has enormous values: standardise the features.")
    n, p = X.shape
    axes = np.linalg.eigh(X.T @ X)[1] if p <= n else np.linalg.svd(X.T, full_matrices=False)[0]
    columns = np.ones((n, axes.shape[1] + 1))
    columns[:, 1:] = X @ axes
    return Design(columns, columns.T.copy(), np.square(columns).mean(axis=0)), axes


def _prior_model(design: Design, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The solution as C vanishes. A class with no weight starts, and stays, out of reach."""
    logs = np.log(np.bincount(y, weights) + 1e-300)
    theta = np.zeros((1 if len(logs) == 2 else len(logs), len(design.variances)))
    theta[:, 0] = logs[1] - logs[0] if len(logs) == 2 else logs - logs.max()
    return theta


def _search(
    design: Design, y: np.ndarray, Cs: np.ndarray, weights: np.ndarray, shares: np.ndarray
) -> tuple[float, float]:
    """The best C and its loss. Each fold follows its own path; a C is left once it has lost."""
    thetas = [_prior_model(design, y, weight) for weight in weights]
    errors = np.zeros(len(weights))
    best, least = float(Cs[0]), np.inf
    for C in Cs.tolist():
        loss = 0.0
        for split in np.argsort(-errors, kind="stable").tolist():
            scores = minimise(design, y, weights[split], C, thetas[split], SEARCH_TOLERANCE)
            predicted = scores[0] > 0 if len(scores) == 1 else scores.argmax(axis=0)
            errors[split] = error = float(shares[split] @ (predicted != y))
            loss += error
            if loss >= least - TIE:
                break
        if loss < least - TIE:
            best, least = C, loss
        if least == 0:
            break
    return best, least
