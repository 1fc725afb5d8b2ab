"""The one validation loop. The permutation test is the same loop on shuffled labels."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from bids_app.core.files import seed_from
from bids_app.core.images import Array
from bids_app.core.labels import Contrast
from bids_app.evaluation.blocks import Block, Data
from bids_app.evaluation.cohort import PARTICIPANTS, Cohort
from bids_app.evaluation.metrics import score
from bids_app.evaluation.preparer import Training
from bids_app.evaluation.procedure import Procedure
from bids_app.evaluation.splits import Fold, Validation
from bids_app.evaluation.voxels import Span, VoxelRegion

Stores = dict[str, str]


@dataclass(frozen=True)
class Experiment:
    """One procedure on one contrast's people.

    members: the cohort's rows that are classified. references: further controls to learn from.
    stores: the file of each block's voxels. fold_stores: the same for each fold, when each has a
    study template of its own.
    """

    contrast: Contrast
    blocks: tuple[Block, ...]
    procedure: Procedure
    validation: Validation
    members: tuple[int, ...]
    references: tuple[int, ...] = ()
    covariates: tuple[str, ...] = ()
    seed: int = 0
    stores: Stores = field(default_factory=dict)
    fold_stores: tuple[Stores, ...] = ()

    @property
    def rows(self) -> Array:
        return np.array([*self.members, *self.references], int)

    def classes_of(self, cohort: Cohort) -> Array:
        return np.array(self.contrast.codes(cohort.labels[list(self.members)].tolist()))

    def sites_of(self, cohort: Cohort) -> Array:
        """Each member's scanner, in the first channel that they have."""
        sites = np.full(len(self.members), "")
        for channel in dict.fromkeys(b.channel for b in self.blocks if b.channel != PARTICIPANTS):
            sites = np.where(sites == "", cohort.scanner(channel)[list(self.members)], sites)
        return sites

    def folds(self, cohort: Cohort, y: Array | None = None, permutation: int = 0) -> list[Fold]:
        y = self.classes_of(cohort) if y is None else y
        return self.validation.split(y, self.sites_of(cohort), self.seed_for("split", permutation))

    def seed_for(self, *purpose: object) -> int:
        return seed_from(self.seed, self.contrast.name, *purpose)

    def data(self, cohort: Cohort, stores: Stores | None = None) -> Data:
        stores, rows = self.stores if stores is None else stores, self.rows
        spans = {
            block: _span(
                stores[block.store],
                block.voxels,
                tuple(rows),
                tuple(block.present(cohort)[rows, 0]),
            )
            for block in self.blocks
            if block.voxels
        }
        coordinates = {block: span.coordinates for block, span in spans.items()}
        data = Data.of(cohort, rows, self.blocks, coordinates, self.covariates)
        return replace(data, spans=spans)


@lru_cache(maxsize=80)
def _span(path: str, voxels: VoxelRegion, rows: tuple[int, ...], present: tuple[bool, ...]) -> Span:
    return Span(path, voxels, np.array(rows), np.array(present))


@dataclass(frozen=True, eq=False)
class Predictions:
    """One row a prediction. `rows` are the cohort's; `findings` has an entry for each fit."""

    rows: Array
    repeat: Array
    fold: Array
    true: Array
    probabilities: Array
    sets: Array | None
    findings: list[dict[str, Any]]

    @classmethod
    def joined(cls, parts: list["Predictions"]) -> "Predictions":
        rows, repeat, fold, true, probabilities = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("rows", "repeat", "fold", "true", "probabilities")
        )
        sets = [part.sets for part in parts if part.sets is not None]
        findings = [entry for part in parts for entry in part.findings]
        return cls(
            rows, repeat, fold, true, probabilities, np.vstack(sets) if sets else None, findings
        )


def training_rows(data: Data, y: Array, train: Array, test: Array) -> Training:
    """A person who is being tested is nobody's reference, on any scanner."""
    is_tested = np.zeros(len(data.person), bool)
    is_tested[data.person[test]] = True
    return Training(train, y[train], np.flatnonzero(data.controls & ~is_tested[data.person]))


def cross_validate(
    experiment: Experiment, cohort: Cohort, numbers: Iterable[int] | None = None
) -> Predictions:
    """Held-out predictions from these folds, or from all."""
    y, folds = experiment.classes_of(cohort), experiment.folds(cohort)
    shared = None if experiment.fold_stores else experiment.data(cohort)
    parts = []
    for number in range(len(folds)) if numbers is None else numbers:
        data = shared or experiment.data(cohort, experiment.fold_stores[number])
        parts.append(_predict_fold(experiment, data, y, folds[number], 0))
    return Predictions.joined(parts)


def permuted_scores(
    experiment: Experiment, cohort: Cohort, permutations: Iterable[int]
) -> list[dict[str, float]]:
    """Metrics of the whole procedure, splitting included. Permutation 0 is the true labels."""
    procedure = experiment.procedure
    experiment = replace(
        experiment, procedure=procedure.with_learner(**procedure.learner.part.quick)
    )
    true, data = experiment.classes_of(cohort), experiment.data(cohort)
    controls = data.controls[: len(true)]
    labels_make_controls = not set(true[controls]) & set(true[~controls])
    scores = []
    for permutation in permutations:
        generator = np.random.default_rng(experiment.seed_for("labels", permutation))
        order = generator.permutation(len(true)) if permutation else np.arange(len(true))
        y, shuffled = true[order], data
        if labels_make_controls and controls.any():
            shuffled = replace(data, controls=np.append(controls[order], data.controls[len(y) :]))
        folds = experiment.folds(cohort, y, permutation)
        parts = [_predict_fold(experiment, shuffled, y, fold, permutation) for fold in folds]
        scores.append(mean_scores(Predictions.joined(parts), experiment.contrast.classes))
    return scores


def mean_scores(predictions: Predictions, classes: list[str]) -> dict[str, float]:
    """Each metric's mean over the repeats in which it is defined."""
    repeats = [predictions.repeat == repeat for repeat in np.unique(predictions.repeat)]
    each = [score(predictions.true[r], predictions.probabilities[r], classes) for r in repeats]
    means = np.ma.masked_invalid([list(scores.values()) for scores in each]).mean(axis=0)
    return dict(zip(each[0], means.filled(np.nan).tolist(), strict=True))


def p_values(scores: list[dict[str, float]]) -> dict[str, float]:
    """(b + 1) / (n + 1), from the true labels' scores followed by the permutations'."""
    return {
        name: np.nan
        if np.isnan(observed)
        else float(np.mean([each[name] >= observed - 1e-12 for each in scores]))
        for name, observed in scores[0].items()
    }


def _predict_fold(
    experiment: Experiment, data: Data, y: Array, fold: Fold, permutation: int
) -> Predictions:
    seed = experiment.seed_for("fit", fold.repeat, fold.number, permutation)
    procedure = experiment.procedure
    fitted, prepared = procedure.fit(data, training_rows(data, y, fold.train, fold.test), seed)
    probabilities, sets = fitted.predict(prepared.X[fold.test])
    return Predictions(
        experiment.rows[fold.test],
        np.full(len(fold.test), fold.repeat),
        np.full(len(fold.test), fold.number),
        y[fold.test],
        probabilities,
        sets,
        [] if permutation else [procedure.findings(fitted)],
    )
