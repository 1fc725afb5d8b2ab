"""Which choices in a grid of variants matter, as Chougar et al. (2020) compare them."""

import numpy as np
import pandas as pd

from bids_app.core.errors import listing
from bids_app.core.images import Array
from bids_app.evaluation import anova

FEWEST_CONTRASTS = 3
DIMENSIONS = 2


def compare_variants(scores: pd.DataFrame, apart: str | None = None) -> dict[str, pd.DataFrame]:
    """Tables by title, from a row per contrast and variant: contrast, each factor, and value.

    The levels of the factor `apart` (by default the last; the paper's is the model) are the
    blocks of one multiple factor analysis, and combinations of the rest those of the other.
    Factors with one level, and contrasts that lack a score, are left out. Where no comparison is
    possible, the `ValueError` says why.
    """
    wide, levels, incomplete = _grid(scores)
    values = wide.to_numpy().reshape(len(wide), *map(len, levels.values()))
    tables = {
        "Repeated-measures ANOVA": anova.repeated_measures(values, list(levels)),
        "Pairs of levels": anova.pairs(values, levels),
        "Normality (Shapiro-Wilk)": anova.normality(wide),
    }
    alone = [apart if apart in levels else list(levels)[-1]]
    for factors in filter(None, ([name for name in levels if name not in alone], alone)):
        for part, table in multiple_factor_analysis(wide, factors).items():
            tables[f"Multiple factor analysis by {' x '.join(factors)}: {part}"] = table
    if incomplete:
        tables["Left out for lack of a score"] = pd.DataFrame({"Contrast": incomplete})
    return tables


def multiple_factor_analysis(wide: pd.DataFrame, factors: list[str]) -> dict[str, pd.DataFrame]:
    """Principal components of standardised columns, each block scaled to a first eigenvalue of 1.

    A block is the columns that share their levels of `factors`.
    """
    keys = wide.columns.to_frame()[factors].agg(", ".join, axis=1).to_numpy()
    blocks = {name: _balanced(wide.to_numpy()[:, keys == name]) for name in dict.fromkeys(keys)}
    axes, lengths, _ = np.linalg.svd(np.hstack(list(blocks.values())), full_matrices=False)
    eigenvalues = lengths[lengths > 1e-6] ** 2
    axes = axes[:, : min(DIMENSIONS, len(eigenvalues))]
    axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), range(axes.shape[1])])
    coordinates = axes * lengths[: axes.shape[1]] * np.sqrt(len(wide))
    dimensions = {
        "Dimension": range(1, len(eigenvalues) + 1),
        "Eigenvalue": eigenvalues,
        "Variance (%)": 100 * eigenvalues / eigenvalues.sum(),
    }
    places = {f"Dimension {i}": column for i, column in enumerate(coordinates.T, start=1)}
    links = [{"Block": name, **_links(block, axes, eigenvalues)} for name, block in blocks.items()]
    return {
        "dimensions": pd.DataFrame(dimensions),
        "blocks": pd.DataFrame(links),
        "contrasts": pd.DataFrame({"Contrast": wide.index, **places}),
    }


def _balanced(block: Array) -> Array:
    """A column with no variation carries nothing, and becomes zero."""
    spread = block.std(axis=0)
    standard = (block - block.mean(axis=0)) / np.where(spread > anova.ROUNDING, spread, np.inf)
    return standard / (np.linalg.norm(standard, 2) or 1)


def _links(block: Array, axes: Array, eigenvalues: Array) -> dict[str, float]:
    """How the block's own view of each dimension agrees with it, and its share of it."""
    cells = {}
    for index, axis in enumerate(axes.T):
        partial = block @ (block.T @ axis)
        inertia, length = partial @ axis, np.linalg.norm(partial)
        cells[f"Correlation with dimension {index + 1}"] = inertia / length if length else np.nan
        cells[f"Share of dimension {index + 1} (%)"] = 100 * inertia / eigenvalues[index]
    return cells


def _grid(scores: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, list[str]], list[str]]:
    """Contrasts by variants, the levels of each factor that varies, and the contrasts left out."""
    named = scores.drop(columns="value").map(str)
    levels = {name: list(named[name].unique()) for name in named if name != "contrast"}
    levels = {name: found for name, found in levels.items() if len(found) > 1}
    if not levels:
        raise ValueError("There is only one variant, so there is nothing to compare.")
    index = pd.MultiIndex.from_frame(named[["contrast", *levels]])
    if index.has_duplicates:
        raise ValueError(f"{', '.join(index[index.duplicated()][0])} has more than one score.")
    variants = pd.MultiIndex.from_product(levels.values(), names=list(levels))
    if absent := sorted(set(variants) - {key[1:] for key in index}):
        raise ValueError(
            "Comparing variants needs every combination of their settings, and these were not "
            f"run: {listing(map(' with '.join, absent))}."
        )
    contrasts = named["contrast"].unique()
    cells = pd.MultiIndex.from_product([contrasts, *levels.values()])
    values = pd.Series(scores["value"].to_numpy(float), index).reindex(cells).to_numpy()
    wide = pd.DataFrame(values.reshape(len(contrasts), -1), contrasts, variants)
    complete = np.isfinite(wide).all(axis=1)
    if complete.sum() < FEWEST_CONTRASTS:
        raise ValueError(
            f"Comparing variants needs {FEWEST_CONTRASTS} contrasts with a score for every "
            f"variant, and this run has {complete.sum()}."
        )
    return wide[complete], levels, list(wide.index[~complete])
