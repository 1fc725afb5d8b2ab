"""The final fit of an experiment, in a form that needs nothing of the training cohort."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from bids_app.core.images import Array, Image
from bids_app.core.labels import Contrast
from bids_app.evaluation.blocks import Block, Data
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.guard import Guard
from bids_app.evaluation.metrics import score
from bids_app.evaluation.procedure import Fitted
from bids_app.evaluation.validation import Experiment, Predictions, Stores, training_rows
from bids_app.evaluation.voxels import Projection, open_store

_FREQUENT = 0.1


@dataclass(frozen=True, eq=False)
class Predictor:
    """From one person's features to probabilities.

    projections: for each of `blocks`, None where it is columns. used: the blocks that reach the
    learner. average: the mean prepared training row.
    """

    blocks: tuple[Block, ...]
    covariates: tuple[str, ...]
    projections: list[Projection | None]
    fitted: Fitted
    used: tuple[Block, ...]
    average: Array

    def data(self, cohort: Cohort, rows: Array, stores: Stores) -> Data:
        coordinates, people = {}, cohort.only(rows)
        for block, projection in zip(self.blocks, self.projections, strict=True):
            if block.voxels and projection:
                values = np.full((len(rows), projection.width), np.nan)
                for place in np.flatnonzero(block.present(people)):
                    voxels = open_store(stores[block.store])[rows[place], block.voxels.columns]
                    values[place] = projection(voxels)
                coordinates[block] = values
        return Data.of(cohort, rows, self.blocks, coordinates, self.covariates)

    def adopt(self, cohort: Cohort, controls: Array, stores: Stores) -> None:
        """Take in new scanners from their controls. Nothing changes for the known ones."""
        data = self.data(cohort, controls, stores)
        for preparer in self.fitted.preparers:
            preparer.adopt(data)
            data = preparer.transform(data)

    def unprepared_scanners(self, cohort: Cohort, row: int) -> list[str]:
        """This person's scanners that a preparer needs controls from, and has none."""
        channels = dict.fromkeys(block.channel for block in self.blocks)
        scanners = {channel: str(cohort.scanner(channel)[row]) for channel in channels}
        return [
            scanner
            for channel, scanner in scanners.items()
            if scanner and not all(p.knows(channel, scanner) for p in self.fitted.preparers)
        ]

    def prepared(self, cohort: Cohort, row: int, stores: Stores) -> Data:
        return self.fitted.prepare(self.data(cohort, np.array([row]), stores))

    def contributions(self, prepared: Data) -> Array:
        """(used blocks, k): what each block adds to each class's log-odds against the others' mean.

        Where the learner cannot say, it is the change when the block takes its training average.
        """
        learner = self.fitted.learner
        if hasattr(learner, "explain"):
            return learner.explain(prepared.X)[0]
        hidden = prepared.groups == np.arange(len(self.used))[:, None]
        X = np.vstack([prepared.X, np.where(hidden, self.average, prepared.X)])
        scores = np.log(learner.predict_proba(X).clip(1e-12))
        scores -= scores.mean(axis=1, keepdims=True)
        return scores[0] - scores[1:]


@dataclass(frozen=True, eq=False)
class Model:
    """What `--model` reads.

    sources: of each feature and store. methods: by "channel source". fingerprints: digests of the
    training scans. templates: by channel. card: how it was trained and how it performed.
    """

    contrast: Contrast
    predictor: Predictor
    guard: Guard | None
    takes_gaps: bool
    fills_gaps: bool
    harmonises: bool
    scanners: dict[str, list[str]]
    sources: dict[str, str]
    methods: dict[str, dict[str, Any]]
    fingerprints: list[str]
    templates: dict[str, Image]
    card: dict[str, Any]


def fit_final(
    experiment: Experiment, cohort: Cohort, settings: dict[str, Any]
) -> tuple[Predictor, Data]:
    """Fit to every member, with any `settings` fixed. Also gives the members' prepared data."""
    data, y = experiment.data(cohort), experiment.classes_of(cohort)
    everyone = np.arange(len(y))
    procedure = experiment.procedure.with_learner(**{k: [v] for k, v in settings.items()})
    training = training_rows(data, y, everyone, everyone[:0])
    fitted, prepared = procedure.fit(data, training, experiment.seed_for("final"))
    weights = linear_weights(fitted.learner)

    def projection(block: Block) -> Projection:
        span = data.spans[block]
        if block not in prepared.blocks:
            return span.projection(np.zeros((1, span.coordinates.shape[1])))
        columns = prepared.groups == prepared.blocks.index(block)
        return span.projection(None if weights is None else weights[:, columns])

    predictor = Predictor(
        experiment.blocks,
        experiment.covariates,
        [projection(block) if block.voxels else None for block in experiment.blocks],
        fitted,
        prepared.blocks,
        np.ma.masked_invalid(prepared.X[everyone]).mean(axis=0).filled(0.0),
    )
    return predictor, prepared


def linear_weights(learner: Any) -> Array | None:
    """(m, columns), if the learner sees voxels only through these weighted sums."""
    if hasattr(learner, "projection_"):
        return (learner.projection_ / np.where(learner.scale_ > 0, learner.scale_, 1)[:, None]).T
    return getattr(learner, "coef_", None)


def class_priors(learner: Any, y: Array) -> Array:
    """What the learner's probabilities assume: its own priors, equal ones, or the shares of `y`."""
    counts = np.bincount(y)
    is_balanced = getattr(learner, "class_weight", None) == "balanced"
    priors = getattr(learner, "priors_", np.ones(len(counts)) if is_balanced else counts)
    return priors / priors.sum()


def frequent_settings(validated: Predictions, classes: list[str]) -> dict[str, Any]:
    """Of the settings chosen in over 10% of folds, the best; or else the most frequent."""
    folds = dict.fromkeys(zip(validated.repeat.tolist(), validated.fold.tolist(), strict=True))
    scores = defaultdict(list)
    for (repeat, fold), findings in zip(folds, validated.findings, strict=True):
        rows = (validated.repeat == repeat) & (validated.fold == fold)
        result = score(validated.true[rows], validated.probabilities[rows], classes)
        scores[json.dumps(findings["settings"])].append(np.nan_to_num(result["balanced_accuracy"]))
    common = [key for key, each in scores.items() if len(each) > _FREQUENT * len(folds)]
    if common:
        return json.loads(max(common, key=lambda key: (np.mean(scores[key]), len(scores[key]))))
    return json.loads(max(scores, key=lambda key: len(scores[key])))


def predict_test_cohort(
    predictor: Predictor, experiment: Experiment, cohort: Cohort, rows: Array
) -> Predictions | None:
    """Those of `rows` whose scanners are known, or become so through the test cohort's controls."""
    if (controls := np.flatnonzero(cohort.tested & cohort.controls)).size:
        predictor.adopt(cohort, controls, experiment.stores)
    rows = np.array([row for row in rows if not predictor.unprepared_scanners(cohort, row)], int)
    if not rows.size:
        return None
    data, fitted = predictor.data(cohort, rows, experiment.stores), predictor.fitted
    each = [fitted.predict(fitted.prepare(data.row(place)).X) for place in range(len(rows))]
    sets = [member for _, member in each if member is not None]
    true = np.array(experiment.contrast.codes(cohort.labels[rows].tolist()))
    probabilities = np.vstack([probability for probability, _ in each])
    zeros = np.zeros(len(rows), int)
    return Predictions(
        rows, zeros, zeros, true, probabilities, np.vstack(sets) if sets else None, []
    )
