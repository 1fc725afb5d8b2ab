"""What every learner shares: input checks, label coding, class weights and column blocks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

ClassWeight = str | Mapping[Any, float] | None


class CheckedInput(BaseEstimator):
    """scikit-learn's input checks cost more than a small fit, so plain arrays bypass them.

    Anything else goes through them, and is converted or refused in their words.
    """

    takes_gaps = False
    n_features_in_: int

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.takes_gaps
        return tags

    def _training_table(self, X: Any) -> np.ndarray:
        """X as C-ordered float64. Sets `n_features_in_`."""
        X = X if self._is_plain(X) else self._validated(X)
        self.n_features_in_ = X.shape[1]
        return np.ascontiguousarray(X)

    def _test_data(self, X: Any) -> np.ndarray:
        """X as C-ordered float64, with the columns that training had."""
        if not self._is_plain(X) or X.shape[1] != getattr(self, "n_features_in_", None):
            check_is_fitted(self)
            X = self._validated(X, reset=False)
        return np.ascontiguousarray(X)

    def _validated(self, *arrays: Any, reset: bool = True) -> Any:
        finite = "allow-nan" if self.takes_gaps else True
        return validate_data(self, *arrays, reset=reset, dtype=np.float64, ensure_all_finite=finite)

    def _is_plain(self, X: Any) -> bool:
        is_matrix = type(X) is np.ndarray and X.ndim == 2 and X.dtype == np.float64 and X.size > 0
        if not is_matrix or hasattr(self, "feature_names_in_"):
            return False
        return not np.isinf(X).any() if self.takes_gaps else bool(np.isfinite(X).all())


class Learner(ClassifierMixin, CheckedInput):
    """A classifier that tunes itself."""

    classes_: np.ndarray

    def _training_data(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """X as C-ordered float64 and y coded 0..k-1. Sets `classes_` and `n_features_in_`."""
        if self._is_plain(X) and _are_labels(y, len(X)):
            self.n_features_in_ = X.shape[1]
        else:
            X, y = self._validated(X, y)
            check_classification_targets(y)
        classes = np.unique(y)
        if len(classes) < 2:
            raise ValueError(f"Training needs 2 classes or more, and y has 1 class: {classes[0]}.")
        self.classes_ = np.array(classes.tolist()) if classes.dtype == object else classes
        return np.ascontiguousarray(X), np.searchsorted(classes, y)


class ScoringLearner(Learner):
    """A learner whose prediction is its highest class score, and probabilities their softmax."""

    def _class_scores(self, X: np.ndarray) -> np.ndarray:
        """(n, k) log-probabilities, up to a constant in each row, for a checked X."""
        raise NotImplementedError

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """(n, k) probabilities, in the order of `classes_`."""
        return softmax(self._class_scores(self._test_data(X)))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable class."""
        chosen = self.predict_proba(X).argmax(axis=1)
        return self.classes_[chosen]


def softmax(scores: np.ndarray) -> np.ndarray:
    """Probabilities along the last axis; a third of the cost of SciPy's on a few rows."""
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def class_weights(class_weight: ClassWeight, y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """(k,) weights for the coded labels `y`, by scikit-learn's rules. A class may be absent."""
    if class_weight is None:
        return np.ones(len(classes))
    if class_weight == "balanced":
        counts = np.bincount(y, minlength=len(classes))
        return len(y) / (np.count_nonzero(counts) * np.maximum(counts, 1.0))
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            f'class_weight must be None, "balanced" or a weight by class, not {class_weight!r}.'
        )
    given = {str(label): weight for label, weight in class_weight.items()}  # JSON's keys are text
    weights = [class_weight.get(label, given.get(str(label))) for label in classes.tolist()]
    if None in weights and sum(weight is not None for weight in weights) < len(given):
        raise ValueError(f"class_weight names {list(given)}, but the classes are {classes}.")
    return positive_numbers("class_weight", [1 if w is None else w for w in weights])


def positive_numbers(name: str, values: Any) -> np.ndarray:
    """A parameter that lists positive numbers, as a 1D array."""
    try:
        numbers = np.array(values, dtype=np.float64)
    except (TypeError, ValueError):
        numbers = np.empty(0)
    if numbers.ndim != 1 or not numbers.size or not 0 < numbers.min() <= numbers.max() < np.inf:
        raise ValueError(f"{name} must list positive numbers, not {values!r}.")
    return numbers


def column_blocks(groups: Sequence[int] | None, n_columns: int) -> list[np.ndarray]:
    """The columns of each block, in order of block number. None is one block."""
    if groups is None:
        return [np.arange(n_columns)]
    numbers = np.asarray(groups)
    if numbers.shape != (n_columns,) or numbers.dtype.kind not in "iu":
        raise ValueError(
            f"groups must give a whole block number for each of X's {n_columns} columns, "
            f"and has {numbers.size} values of type {numbers.dtype}."
        )
    return [np.flatnonzero(numbers == number) for number in np.unique(numbers)]


def _are_labels(y: Any, n: int) -> bool:
    return type(y) is np.ndarray and y.shape == (n,) and y.dtype.kind in "iubU"
