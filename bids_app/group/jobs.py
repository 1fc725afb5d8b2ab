"""The functions that workers run. Each reads the cohort from a file and writes one result."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from bids_app.core.errors import Refusal
from bids_app.dataset import archive
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.experiment import Experiment
from bids_app.evaluation.final_fit import class_priors, fit_final, predict_test_cohort
from bids_app.evaluation.permutation import permuted_scores
from bids_app.evaluation.validation import cross_validate
from bids_app.evaluation.weights import weights_of


@lru_cache(maxsize=1)
def _cohort(path: Path) -> Cohort:
    return archive.load(path)


@contextmanager
def _fitting(experiment: Experiment) -> Iterator[None]:
    """Estimators raise `ValueError` for data or options that they cannot take."""
    try:
        yield
    except ValueError as error:
        steps = " + ".join(step.name for step in experiment.procedure.steps)
        raise Refusal(
            f"{steps} cannot be fitted for {experiment.contrast.name}: {error}"
        ) from error


def validate(output: Path, cohort: Path, experiment: Experiment, folds: list[int]) -> None:
    with _fitting(experiment):
        archive.save(output, cross_validate(experiment, _cohort(cohort), folds))


def permute(output: Path, cohort: Path, experiment: Experiment, permutations: list[int]) -> None:
    with _fitting(experiment):
        archive.save(output, permuted_scores(experiment, _cohort(cohort), permutations))


def finish(
    output: Path,
    cohort_file: Path,
    experiment: Experiment,
    settings: dict[str, Any],
    tested: tuple[int, ...],
    keep: bool,
) -> None:
    """Fit to all the members and score the test cohort. `keep` saves the fit and its weights."""
    cohort, procedure = _cohort(cohort_file), experiment.procedure
    with _fitting(experiment):
        predictor, prepared = fit_final(experiment, cohort, settings)
    priors = class_priors(predictor.fitted.learner, experiment.classes_of(cohort))
    findings = {**procedure.findings(predictor.fitted), "priors": priors}
    result: dict[str, Any] = {"findings": findings, "test": None}
    if keep:
        result["predictor"] = predictor
        result["weights"] = weights_of(experiment, predictor.fitted, prepared)
    if tested:
        scorer = deepcopy(predictor)  # the saved model learns nothing from the test cohort
        result["test"] = predict_test_cohort(scorer, experiment, cohort, np.array(tested))
    archive.save(output, result)
