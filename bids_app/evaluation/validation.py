"""The one validation loop."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bids_app.core.images import Array
from bids_app.evaluation.blocks import Data
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.experiment import Experiment
from bids_app.evaluation.preparer import Training
from bids_app.evaluation.splits import Fold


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
        parts.append(predict_fold(experiment, data, y, folds[number], 0))
    return Predictions.joined(parts)


def predict_fold(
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
