"""The tables that set a recipe's contrasts side by side."""

import re
from collections import defaultdict

import pandas as pd

from bids_app.evaluation.results import RecipeResult
from bids_app.recipes.schema import Recipe
from bids_app.reports.evidence import OF_TWO
from bids_app.reports.pages import words
from bids_app.reports.verdicts import with_interval


def across_contrasts(recipe: Recipe, result: RecipeResult) -> dict[str, pd.DataFrame]:
    """Chougar et al.'s tables of performance by features, and of weights."""
    if "factors" not in recipe.options.analyses or not result.contrasts:
        return {}
    scores: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    weights: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in result.contrasts:
        procedure, classes = entry.primary.experiment.procedure, entry.contrast.classes
        shown = (
            OF_TWO
            if len(classes) == 2
            else {f"sensitivity_{c}": f"Sensitivity, {c}" for c in classes}
        )
        for trial in (t for t in entry.trials if t.factors and t.experiment.procedure == procedure):
            for split, metrics in trial.metrics.items():
                for metric, title in (
                    {"balanced_accuracy": "Balanced accuracy", "auc": "AUC"} | shown
                ).items():
                    column = f"{trial.factors['features']}, {split}"
                    scores[entry.contrast.name, title][column] = with_interval(
                        metrics[metric], metric
                    )
        widest = max((t.weights.rows for t in entry.trials if t.weights), key=len, default=[])
        for comparison, _, _, feature, weight in widest:
            weights[_feature_title(feature)][comparison] = f"{weight:.2f}"
    performance = pd.DataFrame(
        {"Contrast": c, "Metric": m, **cells} for (c, m), cells in scores.items()
    )
    table = pd.DataFrame({"Feature": feature, **cells} for feature, cells in weights.items())
    return {
        "Performance of the primary normalisation and model, by features": performance.fillna(""),
        "Weights, scaled to the largest; positive favours the first class": table.fillna(""),
    }


def _feature_title(label: str) -> str:
    short = label.replace(" / anat_intracranial_both_volume", "").replace("_both_", " ")
    return words(
        re.sub(r"^sex (\S+) (\S+)$", r"sex (\2 against \1)", re.sub("anat_|dwi_", "", short))
    )
