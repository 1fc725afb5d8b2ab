"""The tasks and the rival classifiers of tests.benchmarks.multimodal."""

import os
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.covariance import ledoit_wolf
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, StratifiedKFold, train_test_split

from bids_app.learning.forest import TunedForest
from bids_app.learning.gaussian_process import MultinomialGP
from bids_app.learning.logistic import TunedLogistic
from bids_app.learning.multimodal import MultimodalClassifier
from bids_app.learning.multiple_kernel import MultipleKernelSVC
from bids_app.learning.svm import TunedSVC
from tests.feature_cohorts import World

NONE = {"volumes": 0, "diffusion": 0, "pet": 0, "spect": 0, "shape": 0}
REGIONAL = {"volumes": 2, "diffusion": 2, "pet": 2, "spect": 1.5}
WORLDS = {  # name: (World's arguments, World.cohort's)
    "volumes": ({"signal": NONE | {"volumes": 2.5}, "classes": 2}, {}),
    "PET": ({"signal": NONE | {"pet": 3}}, {}),
    "shape": ({"signal": NONE | {"shape": 4}}, {}),
    "complementary": ({"signal": REGIONAL | {"spect": 1, "shape": 2}}, {}),
    "diffuse": (
        {"signal": {"volumes": 1.8, "diffusion": 1.8, "pet": 1.5}, "classes": 2, "affected": None},
        {},
    ),
    "five classes": (
        {
            "signal": {"volumes": 2.5, "diffusion": 2, "pet": 1.5, "spect": 1},
            "classes": 5,
            "healthy": 5,
        },
        {},
    ),
    "gaps": ({"signal": REGIONAL}, {"absent": 0.35, "cells": 0.05, "shares": [3, 2, 1]}),
}
# DLMUSE labels: ventricles, brainstem, deep nuclei, hippocampus, amygdala and cerebellum.
IXI_REGIONS = [
    [4],
    [11],
    [35],
    [51, 52],
    [23, 30],
    [31, 32],
    [36, 37],
    [38, 39],
    [40, 41],
    [47, 48],
    [55, 56],
    [57, 58],
    [59, 60],
    [61, 62],
]


@dataclass
class Trial:
    """One training set and its test set. `best` is the true posterior, where that is known."""

    X: np.ndarray
    y: np.ndarray
    new: np.ndarray
    truth: np.ndarray
    layout: dict
    best: np.ndarray | None = None

    def standardised(self, keep="regional"):
        """(X, new, each column's modality), with gaps at the mean, as the paper recipes have it."""
        groups = np.array(self.layout["groups"])
        modality = np.array(self.layout["modalities"])[groups]
        voxel = np.array(self.layout["rotated"])[groups]
        kept = {"regional": ~voxel, "shape": voxel, "all": groups >= 0}.get(keep, modality == keep)
        spread = np.nanstd(self.X, axis=0)
        spread = np.where(voxel, np.sqrt(np.bincount(groups, spread**2))[groups], spread)
        centre, spread = np.nanmean(self.X, axis=0), np.where(spread > 0, spread, 1)
        X, new = (np.nan_to_num((part - centre) / spread)[:, kept] for part in (self.X, self.new))
        return X, new, modality[kept]


def simulated(name, n, seed, fresh):
    world = World(**WORLDS[name][0], voxels=60, seed=seed)
    old, new, layout = world.cohort(n, fresh, seed, **WORLDS[name][1])
    return Trial(old.X, old.y, new.X, new.y, layout, world.posterior(new.raw))


def volume_layout(table):
    """Left and right make one block."""
    blocks = pd.factorize(table.columns.str.replace(r"^(Left-|Right-|lh|rh)", "", regex=True))[0]
    count = blocks.max() + 1
    return {"groups": blocks, "modalities": [0] * count, "rotated": [False] * count}


def abide(data):
    table = pd.read_csv(data / "tables/abide_aseg.tsv", sep="\t", index_col=0)
    people = pd.read_csv(data / "tables/abide_phenotype.csv", index_col=0).loc[table.index]
    return table.loc[:, table.std() > 0], people


def real_tasks(seed, repeats):
    """{name: trials}; empty without PARKDX_TEST_DATA."""
    if not os.environ.get("PARKDX_TEST_DATA"):
        return {}
    data = Path(os.environ["PARKDX_TEST_DATA"])
    table, people = abide(data)
    sex, tasks = people.SEX.to_numpy() - 1, {}
    for n in (60, 150, 300):
        draws = [
            train_test_split(np.arange(len(sex)), train_size=n, stratify=sex, random_state=seed + r)
            for r in range(4 * repeats)
        ]
        tasks[f"ABIDE sex, {n}"] = table_trials(table, sex, draws)
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=repeats, random_state=seed)
    for name, table, y in _small_cohorts(data):
        tasks[name] = table_trials(table, np.asarray(y, dtype=int), folds.split(table, y))
    people = pd.read_csv(data / "tables/neurocon_taowu.tsv", sep="\t")
    sites = [people.site == site for site in people.site.unique()]
    patients = (people.diagnosis != "HC").to_numpy(int)
    tasks["PD across sites, 83"] = table_trials(people.iloc[:, 5:], patients, [sites, sites[::-1]])
    return tasks


def table_trials(table, y, splits):
    X = table.to_numpy(float)
    return [Trial(X[a], y[a], X[b], y[b], volume_layout(table)) for a, b in splits]


def _small_cohorts(data):
    people = pd.read_csv(data / "ds004604/participants.tsv", sep="\t", index_col=0)
    files = [
        data / f"ds004604/derivatives/freesurfer/{who}/stats/aseg.stats" for who in people.index
    ]
    table = pd.DataFrame(
        [pd.read_csv(f, sep=r"\s+", comment="#", header=None, index_col=4)[3] for f in files]
    )
    yield "ds004604 sex, 50", table.loc[:, table.min() > 0], people.sex == "M"
    people = pd.read_csv(data / "ixi/participants.tsv", sep="\t", index_col=0)
    images = [nib.load(data / f"ixi-labels/{who}_dseg.nii.gz") for who in people.index]
    counts = np.array(
        [np.bincount(np.asarray(i.dataobj, int).ravel(), minlength=256) for i in images]
    )
    table = pd.DataFrame({str(labels): counts[:, labels].sum(axis=1) for labels in IXI_REGIONS})
    yield "IXI sex, 30", table, people.sex == "M"
    yield "IXI age group, 30", table, people.age > people.age.median()


def ours(trial, **changes):
    return (
        MultimodalClassifier(**trial.layout | changes)
        .fit(trial.X, trial.y)
        .predict_proba(trial.new)
    )


def paper_learner(learner, trial, keep="regional"):
    X, new, modality = trial.standardised(keep)
    if not X.size:
        return None
    if isinstance(learner, MultipleKernelSVC):
        learner.set_params(groups=modality)
    return learner.fit(X, trial.y).predict_proba(new)


PAPERS = {
    "logistic": lambda t: paper_learner(TunedLogistic(), t),
    "linear SVM": lambda t: paper_learner(TunedSVC(), t),
    "RBF SVM": lambda t: paper_learner(TunedSVC("rbf"), t),
    "forest": lambda t: paper_learner(TunedForest((100,), ("sqrt",), (5, 1), cv=3), t),
    "MKL": lambda t: paper_learner(
        MultipleKernelSVC(cv=5, scoring="balanced_accuracy", class_weight="balanced"), t, "all"
    ),
    "GP": lambda t: paper_learner(
        MultinomialGP("laplace"), t, "shape" if any(t.layout["rotated"]) else "all"
    ),
}


def one_block_each(trial):
    """Our model without block weights."""
    modalities, rotated = np.array(trial.layout["modalities"]), np.array(trial.layout["rotated"])
    first = np.unique(modalities, return_index=True)[1]
    return ours(
        trial,
        groups=modalities[trial.layout["groups"]],
        modalities=modalities[first],
        rotated=rotated[first],
    )


def shrinkage_discriminant(trial):
    """Ledoit-Wolf discriminant analysis of each modality, summed over those that a person has."""
    scores = 0
    for m, has, present in _modalities(trial):
        X, new, _ = trial.standardised(m)
        means = np.array([X[has & (trial.y == c)].mean(axis=0) for c in np.unique(trial.y)])
        covariance = ledoit_wolf((X - means[trial.y])[has], assume_centered=True)[0]
        weights = np.linalg.solve(covariance, means.T)
        scores += present[:, None] * (new @ weights - (means.T * weights).sum(axis=0) / 2)
    return softmax(scores, axis=1)


def logistic_stack(trial):
    """A tuned logistic regression for each modality, and another on their held-out log odds."""
    held_out, fresh = [], []
    for m, has, present in _modalities(trial):
        X, new, _ = trial.standardised(m)
        model = TunedLogistic().fit(X[has], trial.y[has])
        fresh.append(_log_odds(model, new) * present[:, None])
        held_out.append(np.zeros((len(X), len(model.classes_))))
        fixed = LogisticRegression(C=model.best_params_["Cs"], class_weight="balanced")
        rows = np.flatnonzero(has)
        for a, b in StratifiedKFold(3).split(rows, trial.y[rows]):
            held_out[-1][rows[b]] = _log_odds(fixed.fit(X[rows[a]], trial.y[rows[a]]), X[rows[b]])
    return TunedLogistic().fit(np.hstack(held_out), trial.y).predict_proba(np.hstack(fresh))


def _log_odds(model, X):
    logs = np.log(model.predict_proba(X) + 1e-12)
    return logs - logs.mean(axis=1, keepdims=True)


def _modalities(trial):
    """(modality, who has it in training, who in test), for those that each class has 3 times."""
    modality = np.array(trial.layout["modalities"])[trial.layout["groups"]]
    for m in np.unique(modality):
        has, present = (~np.isnan(X[:, modality == m]).all(axis=1) for X in (trial.X, trial.new))
        if np.bincount(trial.y, has).min() >= 3:
            yield m, has, present


CANDIDATES = {
    "one model per modality, joined (kept)": ours,
    "the same without block weights": one_block_each,
    "one block-weighted model of all columns": lambda t: ours(t, modalities=None),
    "shrinkage discriminants, summed": shrinkage_discriminant,
    "stacked logistic regressions": logistic_stack,
}
