"""The multiple-kernel search against a loop over `SVC(kernel="precomputed")`, on simulated images.

One experiment is 10 outer folds, each with 126 weight sets x 9 Cs x 10 inner folds. At scale 1 the
loop runs the first outer fold in full, which checks the answers, and its time is multiplied by 10.
At larger scales it runs only the weight set that we chose, and we run one outer fold.
"""

from unittest.mock import patch

import numpy as np
from sklearn.model_selection import StratifiedKFold

from bids_app.learning import kernel_search
from bids_app.learning.multiple_kernel import CS, MultipleKernelSVC, simplex_grid
from tests.benchmarks.timing import Row, cpu_seconds, main
from tests.learning.cohorts import regions, table
from tests.learning.peers import multiple_kernel_loop


def compare(scale, shares, shuffled):
    X, y, groups = regions(87 * scale, shares, seed=11)
    if shuffled:
        y = np.random.default_rng(11).permutation(y)
    splits = list(StratifiedKFold(10, shuffle=True, random_state=0).split(X, y))
    splits, grid = splits if scale == 1 else splits[:1], simplex_grid(5, 0.1)

    def experiment():
        models = [MultipleKernelSVC(groups).fit(X[train], y[train]) for train, _ in splits]
        return models, [m.predict(X[test]) for m, (_, test) in zip(models, splits, strict=True)]

    (models, predictions), seconds = cpu_seconds(experiment)
    train, test = splits[0]
    sample = grid if scale == 1 else [models[0].kernel_weights_]
    (best, score, predicted), peer_seconds = cpu_seconds(
        multiple_kernel_loop, X[train], y[train], groups, X[test], sample, CS
    )
    same = np.array_equal(predicted, predictions[0])
    return Row(
        f"multiple-kernel SVM, {len(shares)} classes, {'shuffled' if shuffled else 'true'} labels",
        f"{len(y)} people",
        seconds * 10 / len(splits),
        f"SVC loop, from {len(sample) * len(CS) * 10:,} of 113,400 fits",
        peer_seconds * 10 * len(grid) / len(sample),
        f"same setting: {best == models[0].best_params_}; same predictions: {same}; "
        f"inner accuracy {models[0].best_score_:.4f} against {score:.4f}",
    )


def without_rough_pass(n_cohorts=120):
    """How often the rough pass changes the choice, on images and on tables of low rank."""
    same = seconds = peer_seconds = 0
    for seed in range(n_cohorts):
        shares = (39, 24, 24) if seed % 3 == 0 else (39, 48)
        if seed % 2:
            X, y, groups = regions(78, shares, seed, effect=0.7 * (seed % 4 == 1))
        else:
            X, y = table(78, (15, 30, 55, 10)[seed // 2 % 4], shares, seed, effect=0.2)
            groups = np.arange(X.shape[1]) % 5
        quick, spent = cpu_seconds(MultipleKernelSVC(groups).fit, X, y)
        with patch.object(kernel_search, "ROUGH", kernel_search.FINE):
            full, peer_spent = cpu_seconds(MultipleKernelSVC(groups).fit, X, y)
        same += quick.best_params_ == full.best_params_
        seconds, peer_seconds = seconds + spent, peer_seconds + peer_spent
    size, note = f"{n_cohorts} fits of 78 people", f"same setting {same}/{n_cohorts}"
    return Row("multiple-kernel SVM", size, seconds, "itself, no rough pass", peer_seconds, note)


def run(scale=1):
    X, y, groups = regions(30, (1, 1, 1), sides=(3, 3))
    MultipleKernelSVC(groups).fit(X, y)  # compile
    cases = [
        (shares, shuffled) for shares in ((39, 48), (39, 24, 24)) for shuffled in (False, True)
    ]
    rows = [compare(scale, *case) for case in cases]
    return [*rows, without_rough_pass()] if scale == 1 else rows


if __name__ == "__main__":
    main(run)
