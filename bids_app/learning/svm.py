"""Support vector machines that choose their own C, and the width of an RBF kernel."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq

from bids_app.learning.base import (
    ClassWeight,
    ScoringLearner,
    class_weights,
    positive_numbers,
    softmax,
)
from bids_app.learning.kernel_search import Choice, plan_trials, search_kernels
from bids_app.learning.search import Folds, inner_splits, score_shares, training_weights
from bids_app.learning.smo import Kernel, prepare, solve_pairs
from bids_app.learning.voting import class_scores

# Below these grids every dual is at its limit: the direction stops changing, and the intercept
# is no longer unique. LINEAR_CS and GAMMAS are divided by the number of features.
LINEAR_CS = tuple(2.0**power for power in range(-1, 10))
RBF_CS = tuple(2.0**power for power in range(1, 9))
GAMMAS = tuple(2.0**power for power in range(-3, 3))
SLOPES = (1e-3, 1e3)  # log-odds for one unit of the margin: from no information to certainty


class PairwiseSVC(ScoringLearner):
    """What the SVMs share: the search, one-against-one voting, and probabilities.

    Decisions have a column for each of `voting.class_pairs`, positive for the pair's second class.
    """

    cv: Folds
    scoring: str
    class_weight: ClassWeight
    random_state: int
    coef_: np.ndarray

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """(n,) margins for two classes; otherwise (n, k) votes, with confidence to break ties."""
        scores = self._scores(self._decisions(self._test_data(X)))
        return scores[:, 1] if len(self.classes_) == 2 else scores

    def _class_scores(self, X: np.ndarray) -> np.ndarray:
        return self.slope_ * self._scores(self._decisions(X))

    def _decisions(self, X: np.ndarray) -> np.ndarray:
        return X @ self.coef_.T + self.intercept_

    def _scores(self, decisions: np.ndarray) -> np.ndarray:
        return class_scores(decisions, len(self.classes_))

    def _search(
        self,
        kernels: Callable[[np.ndarray], Iterator[tuple[int, Kernel]]],
        Cs: np.ndarray,
        y: np.ndarray,
    ) -> Choice:
        """Choose among `kernels(rows)` and `Cs`, and fit the slope of the probabilities."""
        splits = inner_splits(self.cv, y, self.random_state)
        weights = training_weights(self.class_weight, y, self.classes_, splits)
        shares = score_shares(self.scoring, y, splits)
        rows = np.argsort(y, kind="stable")  # the solver is fastest when a class lies together
        trials = plan_trials(y[rows], weights[:, rows], shares[:, rows])
        choice = search_kernels(kernels(rows), Cs, trials)
        tested = trials.labels
        weight = class_weights(self.class_weight, y, self.classes_)[tested]
        self.slope_ = fit_slope(self._scores(choice.decisions), tested, weight)
        self.best_score_ = 1 - choice.loss if splits else None
        return choice

    def _refit(self, gram: np.ndarray, y: np.ndarray, C: float) -> np.ndarray:
        """The (pairs, n) duals on all the training rows. Sets `intercept_`."""
        bounds = C * class_weights(self.class_weight, y, self.classes_)[y]
        duals, self.intercept_ = solve_pairs(gram, y, bounds)
        return duals


class TunedSVC(PairwiseSVC):
    """`GridSearchCV` over `SVC(break_ties=True)`, for standardised features.

    With p features, `Cs` defaults to 2^-1..2^9 / p for the linear kernel. For "rbf" it defaults to
    2^1..2^8, and `gammas` to 2^-3..2^2 / p. Ties go to the smallest C, then the smallest gamma.
    The linear model is `coef_` and `intercept_`. The RBF model holds its support vectors, which
    are rows of the training data.
    """

    def __init__(
        self,
        kernel: str = "linear",
        Cs: Sequence[float] | None = None,
        gammas: Sequence[float] | None = None,
        cv: Folds = 5,
        scoring: str = "balanced_accuracy",
        class_weight: ClassWeight = "balanced",
        random_state: int = 0,
    ) -> None:
        self.kernel = kernel
        self.Cs = Cs
        self.gammas = gammas
        self.cv = cv
        self.scoring = scoring
        self.class_weight = class_weight
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Search the grid, then refit the best setting on every row."""
        if self.kernel not in ("linear", "rbf"):
            raise ValueError(f'kernel must be "linear" or "rbf", not {self.kernel!r}.')
        X, y = self._training_data(X, y)
        grid = self.grid(X.shape[1])
        if self.kernel == "linear":
            self._fit_linear(X, y, grid["Cs"])
        else:
            self._fit_rbf(X, y, grid["Cs"], grid["gammas"])
        return self

    def grid(self, n_features: int) -> dict[str, np.ndarray]:
        """The ascending values that `fit` tries, by parameter, with the defaults filled in."""
        defaults: dict[str, Any] = {"Cs": np.divide(LINEAR_CS, n_features)}
        if self.kernel == "rbf":
            defaults = {"Cs": RBF_CS, "gammas": np.divide(GAMMAS, n_features)}
        given = {name: getattr(self, name) for name in defaults if getattr(self, name) is not None}
        return {
            name: np.unique(positive_numbers(name, values))
            for name, values in (defaults | given).items()
        }

    def _fit_linear(self, X: np.ndarray, y: np.ndarray, Cs: np.ndarray) -> None:
        mean = X.mean(axis=0)
        X = X - mean
        gram = X @ X.T
        C = Cs[self._search(lambda rows: iter([(0, prepare(gram[rows][:, rows]))]), Cs, y).C]
        self.coef_ = self._refit(gram, y, C) @ X
        self.intercept_ -= self.coef_ @ mean
        self.best_params_ = {"Cs": float(C)}

    def _fit_rbf(self, X: np.ndarray, y: np.ndarray, Cs: np.ndarray, gammas: np.ndarray) -> None:
        def kernels(rows: np.ndarray) -> Iterator[tuple[int, Kernel]]:
            distances = _squared_distances(X[rows], X[rows])
            for rank, gamma in enumerate(gammas):
                yield rank, prepare(np.exp(-gamma * distances))

        choice = self._search(kernels, Cs, y)
        self.gamma_, C = float(gammas[choice.kernel]), float(Cs[choice.C])
        duals = self._refit(np.exp(-self.gamma_ * _squared_distances(X, X)), y, C)
        support = duals.any(axis=0)
        self.support_vectors_, self.dual_coef_ = X[support], duals[:, support]
        self.best_params_ = {"Cs": C, "gammas": self.gamma_}

    def _decisions(self, X: np.ndarray) -> np.ndarray:
        if self.kernel == "linear":
            return super()._decisions(X)
        similarity = np.exp(-self.gamma_ * _squared_distances(X, self.support_vectors_))
        return similarity @ self.dual_coef_.T + self.intercept_


def fit_slope(scores: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """The slope for which `softmax(slope * scores)` best predicts `y`, within `SLOPES`.

    As in Platt's method, each target is softened by one imagined case of every class, so that
    a few right answers do not make a certainty.
    """
    n, k = scores.shape
    counts = np.bincount(y, minlength=k)[y]
    expected = (counts * scores[np.arange(n), y] + scores.sum(axis=1)) / (counts + k)

    def excess(log_slope: float) -> float:
        return weights @ ((softmax(np.exp(log_slope) * scores) * scores).sum(axis=1) - expected)

    low, high = np.log(SLOPES)
    if excess(low) >= 0:
        return SLOPES[0]
    return SLOPES[1] if excess(high) <= 0 else float(np.exp(brentq(excess, low, high, xtol=1e-3)))


def _squared_distances(X: np.ndarray, others: np.ndarray) -> np.ndarray:
    centre = others.mean(axis=0)
    X, others = X - centre, others - centre
    distances = -2 * X @ others.T
    distances += np.square(X).sum(axis=1)[:, None]
    distances += np.square(others).sum(axis=1)
    return np.maximum(distances, 0, out=distances)
