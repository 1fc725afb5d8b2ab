"""The inner search that every learner shares: its splits, its score and its tie rule."""

from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np

from bids_app.learning.base import ClassWeight, class_weights

Split = tuple[np.ndarray, np.ndarray]
Folds = int | Sequence[Any]

TIE = 1e-10  # scores closer than this differ only by the order of their sums


def inner_splits(cv: Folds, y: np.ndarray, random_state: int) -> list[Split]:
    """(train, test) rows for the coded labels `y`: those listed in `cv`, or `cv` stratified folds.

    The folds are those of `StratifiedKFold(cv, shuffle=True, random_state=random_state)`, but no
    more than the smallest class has members. A class of one is always trained on and never
    tested, so there is no split when every class has one member.
    """
    if not isinstance(cv, Integral):
        return _listed_splits(cv, len(y))
    if cv < 2 or not isinstance(random_state, Integral):
        raise ValueError(
            f"cv must be 2 or more and random_state a whole number, not {cv} and {random_state}."
        )
    tested = [np.flatnonzero(y == label) for label in np.flatnonzero(np.bincount(y) > 1)]
    if not tested:
        return []
    tested.sort(key=lambda rows: rows[0])
    sizes = tuple(len(rows) for rows in tested)
    n_folds = min(int(cv), *sizes)
    fold = np.full(len(y), -1)
    fold[np.concatenate(tested)] = _dealt_folds(sizes, n_folds, int(random_state))
    return [((fold != k).nonzero()[0], (fold == k).nonzero()[0]) for k in range(n_folds)]


def score_shares(scoring: str, y: np.ndarray, splits: Sequence[Split]) -> np.ndarray:
    """(splits, n): what each right answer adds to the mean score; 0 where a row is not tested.

    `(shares * (predicted == y)).sum()` is `GridSearchCV`'s `mean_test_score`. Summed over wrong
    answers it is a loss that only grows, so a search can drop a setting part-way.
    """
    if scoring not in ("accuracy", "balanced_accuracy"):
        raise ValueError(f'scoring must be "accuracy" or "balanced_accuracy", not {scoring!r}.')
    shares = np.zeros((len(splits), len(y)))
    for share, (_, test) in zip(shares, splits, strict=True):
        if scoring == "accuracy":
            share[test] = 1 / len(test)
        else:
            counts = np.bincount(y[test])
            share[test] = 1 / (np.count_nonzero(counts) * counts[y[test]])
    return shares / max(len(splits), 1)


def training_weights(
    class_weight: ClassWeight, y: np.ndarray, classes: np.ndarray, splits: Sequence[Split]
) -> np.ndarray:
    """(splits, n): each row's class weight within each split; 0 where it is not trained on."""
    weights = np.zeros((len(splits), len(y)))
    for weight, (train, _) in zip(weights, splits, strict=True):
        labels = y[train]
        weight[train] = class_weights(class_weight, labels, classes)[labels]
    return weights


def first_best(scores: np.ndarray) -> int:
    """The tie rule: of settings listed simplest first, the first that has the highest score."""
    return int(np.argmax(scores >= np.max(scores) - TIE))


@lru_cache(maxsize=256)
def _dealt_folds(sizes: tuple[int, ...], n_folds: int, seed: int) -> np.ndarray:
    """Deal the classes round the folds, one after another, and shuffle within each class."""
    generator = np.random.RandomState(seed)
    hands = np.split(np.arange(sum(sizes)) % n_folds, np.cumsum(sizes)[:-1])
    return np.concatenate([generator.permutation(np.sort(hand)) for hand in hands])


def _listed_splits(cv: Any, n: int) -> list[Split]:
    try:
        splits = [(np.asarray(train), np.asarray(test)) for train, test in cv]
    except (TypeError, ValueError):
        splits = []
    if not splits or not all(_are_rows(train, test, n) for train, test in splits):
        raise ValueError(
            "cv must be a number of folds, or a list of (train, test) pairs of row numbers from "
            f"0 to {n - 1}, with neither part empty and no row twice in a pair."
        )
    return splits


def _are_rows(train: np.ndarray, test: np.ndarray, n: int) -> bool:
    if not all(part.ndim == 1 and part.size and part.dtype.kind in "iu" for part in (train, test)):
        return False
    rows = np.concatenate([train, test], dtype=np.intp)
    return bool(rows.min() >= 0 and rows.max() < n and np.bincount(rows).max() == 1)
