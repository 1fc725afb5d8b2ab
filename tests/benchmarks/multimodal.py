"""The multimodal classifier against the papers' learners, other designs and the known optimum.

The design was chosen on seeds under 2,000, where these start.
"""

import os
from pathlib import Path

import numpy as np

from bids_app.learning.logistic import TunedLogistic
from bids_app.learning.multimodal import MultimodalClassifier
from bids_app.learning.novelty import NoveltyDetector
from tests.benchmarks import multimodal_tasks as tasks
from tests.benchmarks.timing import Row, cpu_seconds, main
from tests.feature_cohorts import balanced, calibration_error, optimal_set_size

SEED = 2000
DRAWS = {30: 6, 100: 4, 300: 3}  # cohorts of each size from each kind of world


def run(scale=1):
    simulated = {
        f"simulated {name}, {n}": [tasks.simulated(name, n, SEED + r, 400) for r in range(draws)]
        for name in tasks.WORLDS
        for n, draws in DRAWS.items()
    }
    real = tasks.real_tasks(SEED, repeats=3)
    return [
        *(against_papers(name, trials) for name, trials in (simulated | real).items()),
        *candidates(simulated, real),
        *(
            complementary(simulated[f"simulated {name}, 300"], name)
            for name in ("complementary", "diffuse", "five classes")
        ),
        *(confidence(n, 4 * draws) for n, draws in DRAWS.items()),
        shuffled(),
        *(false_alarms(n) for n in (25, 100, 300)),
    ]


def accuracies(classifier, trials):
    return np.array([balanced(classifier(t).argmax(axis=1) == t.truth, t.truth) for t in trials])


def against_papers(name, trials):
    """The SE is over draws; in a small cohort, whose folds share people, it is binomial."""
    ours, seconds = cpu_seconds(accuracies, tasks.ours, trials)
    rivals = {key: cpu_seconds(accuracies, rival, trials) for key, rival in tasks.PAPERS.items()}
    winner = max(rivals, key=lambda key: rivals[key][0].mean())
    best, people = rivals[winner][0], len(trials[0].y) + len(trials[0].truth)
    error = best.std(ddof=1) / np.sqrt(len(best))
    if people < 100:
        error = np.sqrt(best.mean() * (1 - best.mean()) / people)
    verdict = "met" if ours.mean() >= best.mean() - error else "MISSED"
    note = f"{ours.mean():.1%} against {best.mean():.1%}, SE {error:.1%}: {verdict}"
    return Row("balanced accuracy", name, seconds, winner, rivals[winner][1], note)


def candidates(simulated, real):
    sets = {
        n: [t for key in simulated if key.endswith(f", {n}") for t in simulated[key][:2]]
        for n in DRAWS
    }
    sets["ABIDE"] = [t for key in real if "ABIDE" in key for t in real[key][:6]]
    for name, candidate in (tasks.CANDIDATES | {"optimum": lambda t: t.best}).items():
        notes, seconds = [], 0
        for label, trials in sets.items():
            if trials and (label != "ABIDE" or name != "optimum"):
                found, spent = cpu_seconds(list, map(candidate, trials))
                scores = np.mean(
                    [_scores(p, t.truth) for p, t in zip(found, trials, strict=True)], axis=0
                )
                notes.append("{}: {:.1%}, {:.2f}".format(label, *scores))
                seconds += spent
        yield Row(name, "accuracy, log loss", seconds, note="; ".join(notes))


def _scores(probabilities, y):
    loss = -np.log(np.maximum(probabilities[np.arange(len(y)), y], 1e-6))
    return balanced(probabilities.argmax(axis=1) == y, y), balanced(loss, y)


def complementary(trials, name):
    ours, seconds = cpu_seconds(accuracies, tasks.ours, trials)
    single = max(
        accuracies(
            lambda t, m=m, learner=learner: tasks.paper_learner(learner, t, m), trials
        ).mean()
        for m in set(trials[0].layout["modalities"])
        for learner in (TunedLogistic(), tasks.TunedSVC(), tasks.MultinomialGP("laplace"))
    )
    optimum = accuracies(lambda t: t.best, trials).mean()
    note = f"errors {1 - ours.mean():.1%}; best single modality {1 - single:.1%}; "
    note += f"optimum {1 - optimum:.1%}"
    return Row("complementary signal", f"simulated {name}, 300", seconds, note=note)


def confidence(n, draws):
    """Each kind of world's mean over cohorts, every one judged on 2,000 fresh cases."""
    found, seconds = cpu_seconds(
        lambda: np.array(
            [[_confidence(name, n, SEED + r) for r in range(draws)] for name in tasks.WORLDS]
        )
    )
    first, last, size, error = found.mean(axis=1).T
    note = (
        f"class coverage {min(*first, *last):.1%} to {max(*first, *last):.1%}; "
        f"set size over the optimum's {size.min():.2f} to {size.max():.2f}; "
        f"calibration error {error.min():.3f} to {error.max():.3f} "
        f"(worst cohort {found[..., 3].max():.3f})"
    )
    return Row("sets and calibration", f"simulated, {n}", seconds, note=note)


def _confidence(name, n, seed):
    """Coverage of the first and last class (commonest and rarest), excess size, and error."""
    trial = tasks.simulated(name, n, seed, 2000)
    model = MultimodalClassifier(**trial.layout).fit(trial.X, trial.y)
    sets, y = model.predict_set(trial.new), trial.truth
    excess = sets.sum(axis=1).mean() - optimal_set_size(trial.best, y)
    error = calibration_error(model.predict_proba(trial.new), y)
    return sets[y == 0, 0].mean(), sets[y == y.max(), -1].mean(), excess, error


def shuffled(draws=200):
    """Held-out labels are shuffled along with the training ones, as a permutation test does."""
    trial, rng = tasks.simulated("complementary", 90, SEED, 1), np.random.default_rng(SEED)
    trials = []
    for _ in range(draws):
        y = rng.permutation(trial.y)
        trials.append(tasks.Trial(trial.X[:60], y[:60], trial.X[60:], y[60:], trial.layout))
    found, seconds = cpu_seconds(accuracies, tasks.ours, trials)
    note = f"{found.mean():.1%}, SE {found.std() / draws**0.5:.1%}; chance is 33.3%"
    return Row("shuffled labels", "simulated, 60", seconds, note=note)


def false_alarms(n, draws=20):
    def rate(trial):
        detector = NoveltyDetector(trial.layout["groups"], trial.layout["rotated"])
        return detector.fit(trial.X, trial.y).flags(trial.new[:300]).mean()

    sets = {
        name: [tasks.simulated(name, n, SEED + r, 300) for r in range(draws)]
        for name in ("complementary", "gaps")
    }
    if data := os.environ.get("PARKDX_TEST_DATA"):
        table, people = tasks.abide(Path(data))
        orders = [np.random.default_rng(SEED + r).permutation(len(table)) for r in range(draws)]
        splits, y = [(o[:n], o[n:]) for o in orders], people.DX_GROUP.to_numpy()
        regions = table.loc[:, ~table.columns.str.contains("vessel|choroid|5th|hypo|Optic|CC_|CSF")]
        sets["ABIDE, all columns"] = tasks.table_trials(table, y, splits)
        sets["ABIDE, regions only"] = tasks.table_trials(regions, y, splits)
    rates, seconds = cpu_seconds(lambda: {name: np.mean([*map(rate, sets[name])]) for name in sets})
    return Row(
        "novelty false alarms",
        str(n),
        seconds,
        note="; ".join(f"{k} {v:.1%}" for k, v in rates.items()),
    )


if __name__ == "__main__":
    main(run)
