"""Turn trials into tasks, run those that are not finished, and read their results."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bids_app.core.caches import source_digest
from bids_app.core.files import digest
from bids_app.core.images import Array
from bids_app.core.tasks import Runner, Task
from bids_app.dataset import archive
from bids_app.evaluation.cohort import PARTICIPANTS, Cohort
from bids_app.evaluation.experiment import Experiment
from bids_app.evaluation.final_fit import frequent_settings
from bids_app.evaluation.metrics import summarise
from bids_app.evaluation.model import Predictor
from bids_app.evaluation.permutation import p_values
from bids_app.evaluation.procedure import Step
from bids_app.evaluation.results import ContrastResult, Role, Trial
from bids_app.evaluation.validation import Predictions
from bids_app.group import jobs
from bids_app.group.stores import Warehouse
from bids_app.recipes.schema import Options

_FOLDS_A_TASK = 25
_LARGE = 500  # people, from which a fold takes long enough for smaller tasks
_PERMUTATIONS_A_TASK = 10


@dataclass(eq=False)
class Bench:
    """Runs one recipe's trials on one cohort. `templates` has each trial's final ones."""

    title: str
    cohort: Cohort
    options: Options
    work_dir: Path
    runner: Runner
    templates: dict[Trial, dict[str, Path]] = field(default_factory=dict)

    @cached_property
    def warehouse(self) -> Warehouse:
        return Warehouse(self.cohort, self.work_dir / "voxels")

    @cached_property
    def _file(self) -> Path:
        path = self.work_dir / f"cohort-{digest(source_digest(), self.cohort)}.npz"
        if not path.exists():
            archive.save(path, self.cohort)
        return path

    def _task(self, function: Any, *arguments: Any) -> Task:
        name = f"{function.__name__}-{digest(self._file.name, arguments)}.npz"
        return Task(self.work_dir / "results" / name, function, (self._file, *arguments))

    def validate(self, trials: list[Trial], what: str) -> None:
        for trial in trials:
            self._give_stores(trial)
        self.warehouse.fill(self.runner)
        tasks = {}
        for trial in trials:
            plan = self._simplest(trial.experiment)
            folds = list(range(len(plan.folds(self.cohort))))
            size = _FOLDS_A_TASK if len(plan.members) < _LARGE else _FOLDS_A_TASK // 5
            chunks = _chunks(folds, 1 if plan.fold_stores else size)
            tasks[trial] = [self._task(jobs.validate, plan, chunk) for chunk in chunks]
        self.runner([task for own in tasks.values() for task in own], f"{self.title}, {what}")
        for trial, own in tasks.items():
            self._record(trial, "cv", Predictions.joined([archive.load(t.output) for t in own]))

    def finish(self, trials: list[Trial]) -> dict[Trial, Predictor]:
        """Fit to all members the trials that show weights or have a test cohort to score."""
        tasks = {
            trial: self._task(
                jobs.finish,
                replace(trial.experiment, fold_stores=()),
                self._settings(trial),
                trial.tested,
                trial.shows_weights,
            )
            for trial in trials
            if trial.tested or trial.shows_weights
        }
        self.runner(tasks.values(), f"{self.title}, final models")
        predictors = {}
        for trial, task in tasks.items():
            result = archive.load(task.output)
            trial.final, trial.weights = result["findings"], result.get("weights")
            if result["test"]:
                self._record(trial, "test", result["test"])
            if trial.role == Role.PRIMARY:
                predictors[trial] = result["predictor"]
        return predictors

    def permute(self, results: list[ContrastResult], count: int) -> None:
        chunks = _chunks(list(range(count + 1)), _PERMUTATIONS_A_TASK) if count else []
        plans = {result: self._label_free(result.primary.experiment) for result in results if count}
        self.warehouse.fill(self.runner)
        tasks = {
            r: [self._task(jobs.permute, plan, c) for c in chunks] for r, plan in plans.items()
        }
        self.runner([t for own in tasks.values() for t in own], f"{self.title}, permutations")
        for result, own in tasks.items():
            result.permuted = [scores for task in own for scores in archive.load(task.output)]
            result.p_values = p_values(result.permuted)

    def _record(self, trial: Trial, split: str, made: Predictions) -> None:
        classes = trial.experiment.contrast.classes
        trial.predictions[split] = made
        trial.metrics[split] = summarise(
            made.true,
            made.probabilities,
            classes,
            made.rows,
            made.repeat,
            cross_validated=split == "cv",
        )

    def _settings(self, trial: Trial) -> dict[str, Any]:
        if self.options.final_settings != "frequent":
            return {}
        return frequent_settings(trial.predictions["cv"], trial.experiment.contrast.classes)

    def _simplest(self, plan: Experiment) -> Experiment:
        """On one scanner, normalising to controls only rescales columns, which changes no tree."""
        procedure = plan.procedure
        if not procedure.learner.part.by_column or procedure.preparers != (Step("controls"),):
            return plan
        channels = {block.channel for block in plan.blocks} - {PARTICIPANTS}
        if any(len(set(self.cohort.scanner(c)[list(plan.members)]) - {""}) > 1 for c in channels):
            return plan
        return replace(
            plan, procedure=replace(procedure, preparers=(Step("patients"),)), references=()
        )

    def _give_stores(self, trial: Trial) -> None:
        plan = trial.experiment
        if not (self.options.study_template and any(block.voxels for block in plan.blocks)):
            trial.experiment = replace(plan, stores=self.warehouse.packaged(plan.blocks))
            return
        members = np.array(plan.members)
        by_fold = tuple(
            self.warehouse.registered(
                plan.blocks, self._templates(plan, members[fold.train]), plan.rows
            )
            for fold in plan.folds(self.cohort)
        )
        final = self.templates[trial] = self._templates(plan, members)
        rows = np.concatenate([plan.rows, np.flatnonzero(self.cohort.tested)])
        stores = self.warehouse.registered(plan.blocks, final, rows)
        trial.experiment = replace(plan, stores=stores, fold_stores=by_fold)

    def _templates(self, plan: Experiment, rows: Array) -> dict[str, Path]:
        """Of those among `rows` who have the recipe's label, or of all if none has."""
        chosen = rows[self.cohort.labels[rows] == self.options.template_label]
        return self.warehouse.templates(plan.blocks, chosen if chosen.size else rows)

    def _label_free(self, plan: Experiment) -> Experiment:
        """Under permutation, one study template is built from all members, whatever their label."""
        if not plan.fold_stores:
            return plan
        templates = self.warehouse.templates(plan.blocks, np.array(plan.members))
        stores = self.warehouse.registered(plan.blocks, templates, plan.rows)
        return replace(plan, stores=stores, fold_stores=())


def _chunks(items: list[int], size: int) -> list[list[int]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
