"""The tables that describe a recipe's cohort and results, beyond its metrics."""

from collections import Counter

import numpy as np
import pandas as pd

from bids_app.evaluation import confusion
from bids_app.evaluation.cohort import AGE, PARTICIPANTS, Cohort
from bids_app.evaluation.demographics import describe_cohort
from bids_app.evaluation.factors import compare_variants
from bids_app.evaluation.metrics import confusion_matrix
from bids_app.evaluation.results import ContrastResult, RecipeResult
from bids_app.group.assembly import Assembly
from bids_app.group.running import Bench
from bids_app.group.t_maps import add_cluster_maps, add_control_maps
from bids_app.learning.nuisance import MIN_CONTROLS
from bids_app.recipes.schema import Recipe

_MOST_DESCRIBED_LABELS = 12
_DESCRIBED = ("updrs", "duration")


def add_analyses(recipe: Recipe, assembly: Assembly, result: RecipeResult, bench: Bench) -> None:
    asked = recipe.options.analyses
    result.tables["Sources"] = _sources(assembly)
    result.tables |= _demographics(result.cohort)
    for contrast in result.contrasts:
        _note_unscored(contrast, result.cohort, result.left_out)
        if "random_matrices" in asked:
            contrast.tables["The paper's statistics"] = _random_matrices(contrast)
    if "factors" in asked:
        _compare_variants(result)
    if "cluster_map" in asked:
        add_cluster_maps(result, bench)
    if "control_maps" in asked:
        add_control_maps(result, bench)


def _sources(assembly: Assembly) -> pd.DataFrame:
    scans = Counter(
        (m.channel, m.source, m.scanner) for row in assembly.rows for m in row.measurements
    )
    rows = [(*key, count) for key, count in sorted(scans.items())]
    return pd.DataFrame(rows, columns=["modality", "source", "scanner", "scans"])


def _demographics(cohort: Cohort) -> dict[str, pd.DataFrame]:
    names = [f.name for f in cohort.features if f.channel == PARTICIPANTS]
    described = [AGE, *(name for name in names if any(word in name.lower() for word in _DESCRIBED))]
    people = pd.DataFrame(
        {
            **{name: cohort.column(name) for name in described},
            "label": cohort.labels,
            "cohort": np.where(cohort.tested, "test", "training"),
            "sex": cohort.sexes,
        }
    )[(cohort.labels != "") & ~cohort.spare]
    if people["label"].nunique() > _MOST_DESCRIBED_LABELS:
        return {}
    table, tests = describe_cohort(people.dropna(axis=1, how="all"))
    return {"Cohort": table, "Cohort tests": tests}


def _note_unscored(result: ContrastResult, cohort: Cohort, left_out: dict[str, str]) -> None:
    for trial in result.trials:
        made = trial.predictions.get("test")
        if unscored := sorted(set(trial.tested) - set(made.rows.tolist() if made else ())):
            channels = {block.channel for block in trial.experiment.blocks} - {PARTICIPANTS}
            scanners = sorted({str(name) for c in channels for name in cohort.scanner(c)[unscored]})
            note = (
                "Variants that normalise to controls do not score test participants whose scanner "
                f"has under {MIN_CONTROLS} controls: {', '.join(filter(None, scanners))}."
            )
            if trial is result.primary:
                reason = f"in the test cohort, on a scanner with under {MIN_CONTROLS} controls"
                left_out.update(dict.fromkeys(cohort.ids[unscored].tolist(), reason))
            result.notes += [note] * (note not in result.notes)


def _random_matrices(result: ContrastResult) -> pd.DataFrame:
    """Marquand et al.'s interval and p-values, for the primary variant's first repeat."""
    made, classes = result.primary.predictions["cv"], result.contrast.classes
    first = made.repeat == 0
    table = confusion_matrix(
        made.true[first], made.probabilities[first].argmax(axis=1), len(classes)
    )
    seed = result.primary.experiment.seed_for("matrices")
    interval = {"balanced_accuracy": confusion.beta_interval(table)}
    rows = [
        (name, result.primary.metrics["cv"][name][0], *interval.get(name, (np.nan, np.nan)), p)
        for name, p in confusion.random_matrix_p_values(table, classes, seed=seed).items()
    ]
    return pd.DataFrame(
        rows, columns=["metric", "value", "beta_low", "beta_high", "random_matrix_p"]
    )


def _compare_variants(result: RecipeResult) -> None:
    trials = [(c.contrast.name, t) for c in result.contrasts for t in c.trials if t.factors]
    split = "test" if all("test" in trial.metrics for _, trial in trials) else "cv"
    scores = pd.DataFrame(
        {"contrast": name, **trial.factors, "value": trial.metrics[split]["balanced_accuracy"][0]}
        for name, trial in trials
    )
    try:
        tables = compare_variants(scores) if trials else {}
    except ValueError as reason:
        result.notes.append(
            f"The comparison of the recipe's first table of variants was skipped. {reason}"
        )
        return
    result.tables |= {f"Variants ({split}): {title}": table for title, table in tables.items()}
