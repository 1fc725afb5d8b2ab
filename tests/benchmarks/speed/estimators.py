"""Each self-tuning learner against a `GridSearchCV` pipeline on the same grid and splits.

The tables are simulated, with the sizes of Chougar et al.'s contrasts. Both sides standardise, fit
on 80% and predict the rest. The forests, and everything at larger scales, run fewer of the tables.
"""

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bids_app.learning.forest import TunedForest
from bids_app.learning.logistic import TunedLogistic
from bids_app.learning.svm import TunedSVC
from tests.benchmarks.timing import Row, cpu_seconds, main
from tests.learning.cohorts import table
from tests.learning.peers import chosen, grid_search

LEARNERS = {
    "logistic regression": TunedLogistic(),
    "linear SVM": TunedSVC("linear"),
    "RBF SVM": TunedSVC("rbf"),
    "random forest": TunedForest(),
}
# (people, features, class sizes)
TABLES = [
    (107, 57, (63, 21, 23)),
    (135, 15, (63, 72)),
    (84, 44, (63, 21)),
    (44, 15, (21, 23)),
    (107, 15, (63, 44)),
    (135, 57, (63, 72)),
]


def compare(name, tables, scale, shuffled):
    seconds = peer_seconds = same_setting = same = tested = 0
    for seed, (n, columns, shares) in enumerate(tables, 100):
        X, y = table(n * scale, columns, shares, seed)
        if shuffled:
            y = np.random.default_rng(seed).permutation(y)
        X, new, y, _ = train_test_split(X, y, test_size=0.2, stratify=y, random_state=seed)
        ours, peer = clone(LEARNERS[name]), grid_search(LEARNERS[name], columns)
        predicted, spent = cpu_seconds(fit_and_predict, ours, X, y, new)
        expected, peer_spent = cpu_seconds(fit_and_predict, peer, X, y, new)
        seconds, peer_seconds = seconds + spent, peer_seconds + peer_spent
        if isinstance(ours, TunedLogistic):  # its default tolerance is too loose to compare with
            peer = grid_search(ours, columns, exact=True)
            expected = fit_and_predict(peer, X, y, new)
        same_setting += ours.best_params_ == chosen(peer)
        same, tested = same + np.sum(predicted == expected), tested + len(new)
    return Row(
        f"{name}, {'shuffled' if shuffled else 'true'} labels",
        f"{len(tables)} x up to {scale * max(n for n, *_ in tables)} people",
        seconds,
        "GridSearchCV",
        peer_seconds,
        f"same setting {same_setting}/{len(tables)}; same prediction {same}/{tested}",
    )


def fit_and_predict(model, X, y, new):
    return make_pipeline(StandardScaler(), model).fit(X, y).predict(new)


def run(scale=1):
    for learner in (TunedLogistic(), TunedSVC()):
        learner.fit(*table(30, 3, (1, 1, 1)))  # compile
    tables = TABLES if scale == 1 else TABLES[:1]
    rows = [
        compare(name, tables, scale, shuffled)
        for name in list(LEARNERS)[:3]
        for shuffled in ((False, True) if scale == 1 else (False,))
    ]
    return [*rows, compare("random forest", TABLES[:1], scale, False)]


if __name__ == "__main__":
    main(run)
