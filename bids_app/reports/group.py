"""group.html: the answer, then who was included, then the evidence, then the methods."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bids_app.evaluation.results import ContrastResult, RecipeResult, Role
from bids_app.recipes.schema import Recipe
from bids_app.reports import evidence
from bids_app.reports.methods import methods_paragraph, references
from bids_app.reports.overview import across_contrasts
from bids_app.reports.pages import render
from bids_app.reports.verdicts import cautions, with_interval

_WHO = ("Cohort", "Cohort tests", "Sources")


@dataclass(frozen=True, eq=False)
class Study:
    """All that one command found. `tables` lists failed scans and implausible values."""

    recipes: list[tuple[Recipe, RecipeResult]]
    tables: dict[str, pd.DataFrame]
    notes: list[str]
    comparison: pd.DataFrame
    simulated: bool
    seed: int


def group_page(study: Study) -> str:
    pairs = [(recipe, entry) for recipe, result in study.recipes for entry in result.contrasts]
    answers = [_answer(recipe, entry) for recipe, entry in pairs]
    doubts = defaultdict(list)
    for recipe, entry in pairs:
        for text in cautions(entry):
            title, _, detail = text.replace(": ", ". ", 1).partition(". ")
            doubts[title].append((f"{recipe.name}, {entry.contrast.name}", detail))
    return render(
        "group",
        study=study,
        answers=answers,
        has_test=any(answer["test"] for answer in answers),
        doubts=doubts,
        flagged=_flagged(study.tables["Implausible values"]),
        recipes=[_recipe(recipe, result, study) for recipe, result in study.recipes],
        references=references(study.recipes),
    )


def _answer(recipe: Recipe, result: ContrastResult) -> dict[str, Any]:
    primary = result.primary
    metrics, test = primary.metrics["cv"], primary.metrics.get("test")
    tested = len(primary.predictions["test"].rows) if test else 0
    baselines = [t.metrics["cv"]["balanced_accuracy"][0] for t in result.with_role(Role.BASELINE)]
    return {
        "recipe": recipe.name,
        "contrast": result.contrast.name,
        "n": len(primary.experiment.members),
        "balanced": with_interval(metrics["balanced_accuracy"]),
        "chance": 1 / len(result.contrast.pools),
        "auc": metrics["auc"][0],
        "p": result.p_values.get("balanced_accuracy", np.nan),
        "baseline": baselines[0] if baselines else np.nan,
        "test": test and f"{with_interval(test['balanced_accuracy'])}, n = {tested}",
    }


def _flagged(flags: pd.DataFrame) -> list[tuple[str, list[Any]]]:
    """Each flagged participant's rows, those with the most first."""
    people = [
        (str(name), list(rows.itertuples())) for name, rows in flags.groupby("participant_id")
    ]
    return sorted(people, key=lambda person: -len(person[1]))


def _recipe(recipe: Recipe, result: RecipeResult, study: Study) -> dict[str, Any]:
    left_out = defaultdict(list)
    for name, reason in result.left_out.items() if result.contrasts else ():
        left_out[reason].append(f"sub-{name}")
    notes = [*result.notes, *(note for entry in result.contrasts for note in entry.notes)]
    tables = {title: table for title, table in result.tables.items() if title not in _WHO}
    return {
        "name": recipe.name,
        "description": recipe.options.description,
        "who": {title: result.tables[title] for title in _WHO if title in result.tables},
        "left_out": left_out,
        "skipped": result.skipped,
        "notes": list(dict.fromkeys(notes)),
        "overview": across_contrasts(recipe, result),
        "contrasts": [
            evidence.of_contrast(recipe, entry, result.cohort) for entry in result.contrasts
        ],
        "t_maps": evidence.t_maps(result),
        "tables": tables,
        "methods": methods_paragraph(recipe, result, study.seed) if result.contrasts else "",
    }
