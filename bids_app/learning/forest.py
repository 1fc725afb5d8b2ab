"""A random forest that chooses its own settings."""

from collections.abc import Sequence
from itertools import product
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from bids_app.learning.base import ClassWeight, Learner, class_weights
from bids_app.learning.search import Folds, Split, first_best, inner_splits, score_shares
from bids_app.learning.trees import (
    Bootstraps,
    Forest,
    draw_bootstraps,
    flatten,
    grow_trees,
    mean_fractions,
)

Features = str | int | float | None


class TunedForest(Learner):
    """`GridSearchCV` over `RandomForestClassifier`, with the very same trees.

    Each grid lists values of the scikit-learn parameter of that name. Ties go to the earliest
    `max_features`, then the earliest `min_samples_leaf`, then the earliest `n_estimators`.
    """

    def __init__(
        self,
        n_estimators: Sequence[int] = (200, 100),
        max_features: Sequence[Features] = ("sqrt", 0.33),
        min_samples_leaf: Sequence[int] = (5, 3, 1),
        cv: Folds = 5,
        scoring: str = "balanced_accuracy",
        class_weight: ClassWeight = "balanced",
        random_state: int = 0,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_features = max_features
        self.min_samples_leaf = min_samples_leaf
        self.cv = cv
        self.scoring = scoring
        self.class_weight = class_weight
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Search the grid, then refit the best setting on every row."""
        X, y = self._training_data(X, y)
        X, sizes = _single_precision(X), _counts("n_estimators", self.n_estimators)
        shapes = self._tree_shapes(X.shape[1])
        splits = inner_splits(self.cv, y, self.random_state)
        searched = len(shapes) * len(sizes) > 1
        losses = self._losses(X, y, splits if searched else [], list(shapes), sizes)

        row, column = divmod(first_best(-losses.ravel()), len(sizes))
        (n_features, leaf_size), max_features = list(shapes.items())[row]
        draws = self._draw(y, sizes[column])
        forest = flatten(grow_trees(X, y, len(self.classes_), draws, n_features, leaf_size))
        self.roots_, self.children_, self.features_, self.thresholds_, self.fractions_ = forest
        self.best_score_ = float(1 - losses[row, column]) if searched and splits else None
        self.best_params_ = {
            "max_features": max_features,
            "min_samples_leaf": leaf_size,
            "n_estimators": sizes[column],
        }
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """(n, k) probabilities, in the order of `classes_`."""
        rows = _single_precision(self._test_data(X))
        forest = Forest(
            self.roots_, self.children_, self.features_, self.thresholds_, self.fractions_
        )
        return mean_fractions(forest, rows, len(self.classes_))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable class."""
        chosen = self.predict_proba(X).argmax(axis=1)
        return self.classes_[chosen]

    def _tree_shapes(self, n_columns: int) -> dict[tuple[int, int], Features]:
        """Each distinct (features tried at a node, leaf size), with its `max_features`."""
        if not isinstance(self.max_features, list | tuple) or not self.max_features:
            raise ValueError(f"max_features must be a list of values, not {self.max_features!r}.")
        shapes: dict[tuple[int, int], Features] = {}
        leaf_sizes = _counts("min_samples_leaf", self.min_samples_leaf)
        for value, leaf_size in product(self.max_features, leaf_sizes):
            shapes.setdefault((_feature_count(value, n_columns), leaf_size), value)
        return shapes

    def _draw(self, y: np.ndarray, n_trees: int) -> Bootstraps:
        weights = class_weights(self.class_weight, y, self.classes_)[y]
        odds = None if self.class_weight is None else weights
        return draw_bootstraps(len(y), odds, n_trees, self.random_state)

    def _losses(
        self,
        X: np.ndarray,
        y: np.ndarray,
        splits: list[Split],
        shapes: list[tuple[int, int]],
        sizes: list[int],
    ) -> np.ndarray:
        """(shapes, sizes) losses: exact for the winner, and enough to rule out the others.

        A small forest is the start of a large one, so the sizes share their trees. The next fold
        always goes to the leading setting, and the search ends when the leader has none left.
        """
        shares, k = score_shares(self.scoring, y, splits), len(self.classes_)
        draws = [self._draw(y[train], max(sizes)) for train, _ in splits]
        losses, hardness = np.zeros((len(shapes), len(sizes))), np.full(len(splits), np.inf)
        waiting = [list(range(len(splits))) for _ in shapes]
        while waiting[row := first_best(-losses.min(axis=1))]:
            split = max(waiting[row], key=hardness.__getitem__)
            waiting[row].remove(split)
            train, test = splits[split]
            votes, tested, errors = np.zeros((len(test), k)), X[test], np.zeros(len(sizes))
            trees = grow_trees(X[train], y[train], k, draws[split], *shapes[row])
            for grown, tree in enumerate(trees, 1):
                votes += tree.predict(tested)
                if grown in sizes:
                    wrong = (votes / grown).argmax(axis=1) != y[test]
                    errors[sizes.index(grown)] = shares[split, test] @ wrong
            losses[row] += errors
            hardness[split] = errors.min()
        return losses


def _single_precision(X: np.ndarray) -> np.ndarray:
    if np.abs(X).max() > np.finfo(np.float32).max:
        raise ValueError("X has values too large for a tree, which holds float32: rescale it.")
    return X.astype(np.float32)


def _counts(name: str, values: Any) -> list[int]:
    listed = isinstance(values, list | tuple | np.ndarray) and len(values)
    if not listed or not all(isinstance(value, Integral) and int(value) > 0 for value in values):
        raise ValueError(f"{name} must list positive whole numbers, not {values!r}.")
    return list(dict.fromkeys(map(int, values)))


def _feature_count(value: Any, n_columns: int) -> int:
    if value is None:
        return n_columns
    if value in ("sqrt", "log2"):
        return max(1, int(np.sqrt(n_columns) if value == "sqrt" else np.log2(n_columns)))
    if isinstance(value, Integral) and int(value) > 0:
        return min(int(value), n_columns)
    if isinstance(value, Real) and 0 < float(value) <= 1:
        return max(1, int(float(value) * n_columns))
    raise ValueError(
        f'max_features may list "sqrt", "log2", counts and fractions up to 1, not {value!r}.'
    )
