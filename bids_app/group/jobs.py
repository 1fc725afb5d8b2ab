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
from bids_app.evaluation.model import Predictor
from bids_app.evaluation.permutation import permuted_scores
from bids_app.evaluation.validation import cross_validate
from bids_app.evaluation.weights import weights_of

_CHECKED = 5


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
        with _fitting(experiment):
            _check_saved_form(predictor, experiment, cohort)
        result["predictor"] = predictor
        result["weights"] = weights_of(experiment, predictor.fitted, prepared)
    if tested:
        scorer = deepcopy(predictor)  # the saved model learns nothing from the test cohort
        result["test"] = predict_test_cohort(scorer, experiment, cohort, np.array(tested))
    archive.save(output, result)


def _check_saved_form(predictor: Predictor, experiment: Experiment, cohort: Cohort) -> None:
    """Once saved, a model must give some of its members what the validated fit gives them."""
    arrays: list[np.ndarray] = []
    saved = archive.decode(archive.encode(predictor, arrays), arrays)
    data, agree = experiment.data(cohort), []
    for place in np.linspace(0, len(experiment.members) - 1, _CHECKED, dtype=int):
        expected, _ = predictor.fitted.predict(predictor.fitted.prepare(data.row(place)).X)
        row = saved.prepared(cohort, experiment.members[place], experiment.stores)
        logs = np.log(np.vstack([expected, saved.fitted.predict(row.X)[0]]) + 1e-12)
        agree.append(np.allclose(logs[0], logs[1], rtol=0.01, atol=0.05))
    if sum(agree) < _CHECKED - 1:  # rounding can turn one person's vote between two classes
        raise ValueError("it predicts differently once saved. See the manual on contributing.")
