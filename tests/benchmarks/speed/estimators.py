"""Each estimator of the Python API beside a peer on the same grid and splits (simulated)."""

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bids_app.learning.forest import TunedForest
from bids_app.learning.gaussian_process import MultinomialGP
from bids_app.learning.logistic import TunedLogistic
from bids_app.learning.multimodal import MultimodalClassifier
from bids_app.learning.multiple_kernel import CS, MultipleKernelSVC, simplex_grid
from bids_app.learning.svm import TunedSVC
from tests.benchmarks import peers
from tests.benchmarks.timing import called, cpu_seconds, main
from tests.feature_cohorts import World
from tests.learning.cohorts import regions, shapes, table
from tests.learning.peers import chosen, grid_search, multiple_kernel_loop

LEARNERS = {
    "`TunedLogistic`": TunedLogistic(),
    "`TunedSVC`, linear": TunedSVC("linear"),
    "`TunedSVC`, RBF": TunedSVC("rbf"),
    "`TunedForest`": TunedForest(),
}
# Features and class sizes, like Chougar et al.'s contrasts.
TABLES = [(57, (58, 26, 23)), (15, (80, 55)), (44, (66, 18)), (15, (12, 14, 9, 11))]


def fit_and_predict(model, X, y, new):
    return make_pipeline(StandardScaler(), model).fit(X, y).predict(new)


def tuned(name, tables, scale):
    """Both sides standardise, fit on 80% and predict the rest."""
    jobs = []
    for seed, (columns, sizes) in enumerate(tables, 460):
        X, y = table(sum(sizes) * scale, columns, sizes, seed)
        X, new, y, _ = train_test_split(X, y, test_size=0.2, stratify=y, random_state=seed)
        jobs.append((X, y, new))
    ours = [clone(LEARNERS[name]) for _ in jobs]
    theirs = [grid_search(LEARNERS[name], columns) for columns, _ in tables]

    def every(models):
        return np.hstack([fit_and_predict(m, *job) for m, job in zip(models, jobs, strict=True)])

    most = max(sum(sizes) for _, sizes in tables) * scale
    predicted, row = called(f"{name}, {len(jobs)} tables", f"up to {most:,}", every, ours)
    expected, seconds = cpu_seconds(every, theirs)
    if isinstance(ours[0], TunedLogistic):  # its default tolerance is too loose to compare with
        theirs = [grid_search(ours[0], columns, exact=True) for columns, _ in tables]
        expected = every(theirs)
    same = sum(a.best_params_ == chosen(b) for a, b in zip(ours, theirs, strict=True))
    note = f"same setting in {same}; {np.sum(predicted != expected)} predictions differ"
    return row.against("`GridSearchCV`", seconds, note)


def multiple_kernel(sizes, shuffled, scale):
    """One outer fold: 126 sets of weights x 9 Cs x 10 inner folds."""
    X, y, groups = regions(sum(sizes) * scale, sizes, seed=47)
    y = np.random.default_rng(47).permutation(y) if shuffled else y
    train, test = next(StratifiedKFold(10, shuffle=True, random_state=0).split(X, y))
    feature = f"`MultipleKernelSVC`, {len(sizes)} classes" + ", shuffled" * shuffled
    model, row = called(feature, str(len(y)), MultipleKernelSVC(groups).fit, X[train], y[train])
    grid = simplex_grid(5, 0.1)
    sample = grid if scale == 1 else [model.kernel_weights_]
    (best, _, predicted), seconds = cpu_seconds(
        multiple_kernel_loop, X[train], y[train], groups, X[test], sample, CS
    )
    differ = np.sum(predicted != model.predict(X[test]))
    note = (
        f"{'same' if best == model.best_params_ else 'other'} setting; {differ} predictions differ"
    )
    peer = f"`SVC` loop, from {len(sample) * len(CS) * 10:,} fits"
    return row.against(peer, seconds * len(grid) / len(sample), note)


def sampler(sizes, scale):
    """NumPyro's time is for as many effective samples of the worst latent value as we drew."""
    X, y, new, _ = shapes(np.multiply(sizes, scale), 0.3, seed=48, fresh=4)
    expected, _, effective, seconds = peers.nuts(X, y, new, 2000)
    models = [MultinomialGP(calibrate=False, random_state=seed) for seed in range(3)]
    feature = f"`MultinomialGP`, {len(sizes)} classes, 3 fits"
    _, row = called(feature, str(len(y)), lambda: [model.fit(X, y) for model in models])
    gap = np.abs(models[0].predict_proba(new) - expected).max()
    seconds *= sum(model.effective_samples_ for model in models) / effective
    return row.against("NumPyro's NUTS", seconds, f"probabilities within {gap:.3f}")


def multimodal(n, signal):
    old, _, layout = World(signal, 4, voxels=n + 30, seed=49).cohort(n, 1, 49, shares=[4, 3, 2, 1])
    feature = f"`MultimodalClassifier`, {old.X.shape[1]:,} columns"
    _, row = called(feature, f"{n:,}", MultimodalClassifier(**layout).fit, old.X, old.y)
    return row.against("A tuned logistic pipeline", peers.logistic_pipeline(old.X, old.y))


def run(scale=1):
    for model in (TunedLogistic(), TunedSVC(), MultinomialGP(), MultimodalClassifier()):
        model.fit(*table(30, 3, (1, 1, 1)))  # compile
    for name in LEARNERS:
        yield tuned(name, TABLES[:2] if scale > 1 or "Forest" in name else TABLES, scale)
    for sizes, shuffled in (((52, 35), False), ((52, 35), True), ((41, 19, 27), True)):
        yield multiple_kernel(sizes, shuffled, scale)
    for sizes in ((19, 12, 16), (15, 14, 19, 9, 7)):
        yield sampler(sizes, scale)
    regional = {"volumes": 2, "diffusion": 2, "pet": 2, "spect": 1.5}
    yield multimodal(69 * scale, regional | {"shape": 2})
    yield multimodal(320 * scale, regional)


if __name__ == "__main__":
    main(run)
