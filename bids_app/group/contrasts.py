"""Which contrasts to try, given the labels that a cohort has."""

from collections import Counter

from bids_app.core.labels import CONTROL, MAX_CLASSES, Contrast
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.splits import MIN_CLASS
from bids_app.recipes.schema import Recipe


def contrasts_for(recipe: Recipe, cohort: Cohort, asked: tuple[str, ...]) -> list[Contrast]:
    """Those asked for, or the recipe's, or all the labels if the recipe's do not apply."""
    labels = cohort.labels[~cohort.spare & ~cohort.tested].tolist()
    known = sorted(set(labels) - {""})
    contrasts = [Contrast.parse(text, known) for text in asked or recipe.options.contrasts]
    if not asked:
        contrasts = [_without_absent(contrast, known) for contrast in contrasts]
    sizes = [Counter(contrast.codes(labels)) for contrast in contrasts]
    supported = any(
        min(counts[code] for code in range(len(contrast.pools))) >= MIN_CLASS
        for contrast, counts in zip(contrasts, sizes, strict=True)
    )
    is_foreign = all(set(counts) <= {-1} for counts in sizes)
    if not (asked or supported) and (recipe.options.any_labels or is_foreign):
        classes = [label for label in known if labels.count(label) >= MIN_CLASS]
        if 2 <= len(classes) <= MAX_CLASSES:
            classes.sort(key=lambda label: label != CONTROL)
            contrasts.append(Contrast(tuple((label,) for label in classes)))
    return list(dict.fromkeys(contrasts))


def absent_labels(contrast: Contrast, labels: list[str]) -> list[str]:
    names = [name for pool in contrast.pools for name in pool]
    return [name for name in names if 0 not in Contrast(((name,),)).codes(labels)]


def _without_absent(contrast: Contrast, labels: list[str]) -> Contrast:
    """With no MSA in the cohort, "PD:MSA+PSP" is "PD:PSP": no model may claim to know MSA."""
    absent = absent_labels(contrast, labels)
    return Contrast(
        tuple(tuple(n for n in pool if n not in absent) or pool for pool in contrast.pools)
    )
