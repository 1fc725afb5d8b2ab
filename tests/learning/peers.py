"""The same searches as the learners', written plainly with scikit-learn."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.svm import SVC

from bids_app.learning.forest import TunedForest
from bids_app.learning.logistic import TunedLogistic

OUR_NAMES = {"C": "Cs", "gamma": "gammas"}


class MidpointSVC(SVC):
    """`SVC` for two classes, with the intercept that LIBSVM intends when no dual is free.

    Every intercept in a range is then optimal. LIBSVM takes the middle, unless rounding has left
    a dual a hair inside its bound, when it takes that dual's end of the range.
    """

    def fit(self, X, y):
        super().fit(X, y)
        limits = self.C * self.class_weight_[np.searchsorted(self.classes_, y[self.support_])]
        if len(self.classes_) == 2 and np.allclose(np.abs(self.dual_coef_[0]), limits, 1e-9, 0):
            signs = np.where(y == self.classes_[1], 1, -1)
            wanted = signs - self.decision_function(X)
            floors = (signs > 0) != np.isin(np.arange(len(y)), self.support_)
            self._intercept_ -= (wanted[floors].max() + wanted[~floors].min()) / 2
        return self


def first_best(results):
    """`GridSearchCV`'s own rule, except that rounding in a mean does not break a tie."""
    return int(np.argmax(results["mean_test_score"].round(10)))


def grid_search(learner, n_columns, exact=False, svc=SVC):
    """The `GridSearchCV` that a learner stands for. `exact` tightens the solvers' tolerances."""
    shared = {"class_weight": learner.class_weight}
    if isinstance(learner, TunedForest):
        model = RandomForestClassifier(random_state=learner.random_state, **shared)
        names = ("max_features", "min_samples_leaf", "n_estimators")
        grid = {name: getattr(learner, name) for name in names}
    elif isinstance(learner, TunedLogistic):
        solver = {"solver": "newton-cholesky", "tol": 1e-9} if exact else {}
        model, grid = LogisticRegression(max_iter=1000, **solver, **shared), {"C": learner.Cs}
    else:
        model = svc(kernel=learner.kernel, break_ties=True, tol=1e-6 if exact else 1e-3, **shared)
        grid = {name[:-1]: values for name, values in learner.grid(n_columns).items()}
    cv = learner.cv
    if isinstance(cv, int):
        cv = StratifiedKFold(cv, shuffle=True, random_state=learner.random_state)
    return GridSearchCV(model, grid, scoring=learner.scoring, cv=cv, refit=first_best)


def chosen(search):
    """A search's choice, under the learners' parameter names."""
    return {OUR_NAMES.get(name, name): value for name, value in search.best_params_.items()}


def unit_kernels(X, groups, others):
    """Each group's centred and scaled kernel: among the rows of X, and from `others` to them."""
    own, crossed = [], []
    for group in np.unique(groups):
        part, other = X[:, np.equal(groups, group)], others[:, np.equal(groups, group)]
        centred, variance = part - part.mean(axis=0), part.var(axis=0).sum()
        own.append(centred @ centred.T / variance)
        crossed.append((other - part.mean(axis=0)) @ centred.T / variance)
    return np.array(own), np.array(crossed)


def multiple_kernel_loop(X, y, groups, others, weight_sets, Cs, cv=10, tol=1e-3):
    """The exhaustive search. Returns (best parameters, best accuracy, predictions for `others`)."""
    kernels, crossed = unit_kernels(X, groups, others)
    splits = list(StratifiedKFold(cv, shuffle=True, random_state=0).split(X, y))
    results = []
    for position, weights in enumerate(weight_sets):
        kernel = np.tensordot(weights, kernels, 1)
        folds = [(kernel[a][:, a], y[a], kernel[b][:, a], y[b]) for a, b in splits]
        for C in Cs:
            model = SVC(kernel="precomputed", C=C, break_ties=True, tol=tol)
            score = np.mean([(model.fit(K, a).predict(T) == b).mean() for K, a, T, b in folds])
            results.append((-round(score, 10), C, round(np.var(weights), 10), position))
    score, C, _, position = min(results)
    weights = np.asarray(weight_sets[position])
    model.set_params(C=C).fit(np.tensordot(weights, kernels, 1), y)
    predicted = model.predict(np.tensordot(weights, crossed, 1))
    return {"Cs": C, "weights": weights.tolist()}, -score, predicted
