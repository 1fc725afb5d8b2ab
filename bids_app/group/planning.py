"""Decide which of a recipe's contrasts and variants the cohort supports, and on whom."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from bids_app.core.errors import Refusal, listing
from bids_app.core.images import Array
from bids_app.core.labels import Contrast
from bids_app.dataset.participants import SEX_COLUMNS
from bids_app.dataset.tables import plain
from bids_app.dataset.visits import AGE_COLUMNS
from bids_app.evaluation.blocks import Block
from bids_app.evaluation.cohort import AGE, HEAD_SIZE, PARTICIPANTS, Cohort
from bids_app.evaluation.experiment import Experiment
from bids_app.evaluation.procedure import Procedure
from bids_app.evaluation.results import Role, Trial
from bids_app.evaluation.splits import MIN_CLASS
from bids_app.learning.nuisance import MIN_CONTROLS
from bids_app.recipes.features import SEX, is_demographic, select_blocks
from bids_app.recipes.schema import Recipe, Variant

MAX_WITH_VOXELS = 3000


class Unsupported(Exception):
    """The cohort cannot support a variant or a contrast, which is then listed as skipped."""


@dataclass(frozen=True, eq=False)
class Planner:
    """Makes the trials of one recipe and contrast. `only` limits them to these participants."""

    recipe: Recipe
    cohort: Cohort
    contrast: Contrast
    seed: int
    label_column: str
    only: set[str] | None = None

    @cached_property
    def codes(self) -> Array:
        codes = np.array(self.contrast.codes(self.cohort.labels.tolist()), int)
        allowed = True if self.only is None else np.isin(self.cohort.ids, list(self.only))
        return np.where(allowed & ~self.cohort.spare, codes, -1)

    @cached_property
    def candidates(self) -> Array:
        return np.flatnonzero((self.codes >= 0) & ~self.cohort.tested)

    @cached_property
    def labelled_by(self) -> set[str]:
        """Age or sex, if the label column is that very column."""
        name = plain(self.label_column)
        return {what for what, names in ((SEX, SEX_COLUMNS), (AGE, AGE_COLUMNS)) if name in names}

    @cached_property
    def targets(self) -> set[str]:
        """Age or sex, if it is the label or fixes it: then it is no feature, and not corrected.

        When sex is the label, head size is one of its effects and no confound.
        """
        rows, y = self.candidates, self.codes[self.candidates]
        sex = self.cohort.sex_column(rows)
        columns = {AGE: AGE, **({SEX: sex} if sex else {})}
        fixing = {w for w, name in columns.items() if _separates(self.cohort.column(name)[rows], y)}
        targets = fixing | self.labelled_by
        return targets | {HEAD_SIZE} if SEX in self.labelled_by else targets

    def variant(self, variant: Variant) -> Trial:
        rows = self.candidates
        self.check_classes(rows)
        for name, sets in variant.features.items():
            if all(map(is_demographic, select_blocks(sets, self.cohort, rows))):
                raise Unsupported(f"nobody has the features {name!r}")
        sets = tuple(chosen for some in variant.features.values() for chosen in some)
        blocks = select_blocks(sets, self.cohort, rows)
        blocks = tuple(b for b in blocks if not (is_demographic(b) and b.region in self.targets))
        trial = self.trial(variant.name, Role.VARIANT, blocks, variant.procedure)
        return replace(trial, factors=variant.factors if variant.table == 0 else {})

    def trial(
        self,
        name: str,
        role: Role,
        blocks: tuple[Block, ...],
        procedure: Procedure,
        complete: bool = False,
    ) -> Trial:
        """On whoever has any of the blocks; or all, if `complete` or if no part takes gaps."""
        cohort = self.cohort
        measured = [block for block in blocks if not is_demographic(block)]
        has_any = np.any(np.hstack([block.present(cohort) for block in measured]), axis=1)
        has = has_any
        if complete or not procedure.takes_gaps:
            needed = measured if procedure.takes_gaps else blocks
            has = np.all(np.hstack([block.present(cohort) for block in needed]), axis=1)
        members = self.candidates[has[self.candidates]]
        self.check_classes(members)
        if len(members) > MAX_WITH_VOXELS and any(block.voxels for block in blocks):
            raise Refusal(
                f"{name}: voxels of {len(members):,} people, past the limit of {MAX_WITH_VOXELS:,}."
            )
        controls = np.flatnonzero(cohort.controls & ~cohort.tested & has_any)
        if procedure.needs_controls:
            _check_controls(cohort, blocks, members, controls)
        experiment = Experiment(
            self.contrast,
            tuple(block for block in blocks if block.present(cohort)[members].any()),
            procedure,
            self.recipe.validation,
            tuple(members.tolist()),
            tuple(np.setdiff1d(controls, members).tolist()) if procedure.uses_controls else (),
            self._covariates(members)
            if any(s.part.uses_covariates for s in procedure.steps)
            else (),
            self.seed,
        )
        is_scored = cohort.tested & (self.codes >= 0) & has & ~self._references(experiment)
        return Trial(name, role, experiment, tuple(np.flatnonzero(is_scored).tolist()))

    def _references(self, plan: Experiment) -> Array:
        """The controls who, in a test cohort, would serve as reference and so are not scored."""
        cohort = self.cohort
        if plan.procedure.needs_controls:
            return cohort.controls
        scanners = [cohort.scanner(block.channel) for block in plan.blocks]
        unseen = np.any([~np.isin(names, [*names[plan.rows], ""]) for names in scanners], axis=0)
        return cohort.controls & unseen & plan.procedure.uses_controls

    def _covariates(self, members: Array) -> tuple[str, ...]:
        columns = {AGE: AGE, SEX: self.cohort.sex_column(members), HEAD_SIZE: HEAD_SIZE}
        return tuple(
            name
            for what, name in columns.items()
            if name
            and what not in self.targets
            and np.isfinite(self.cohort.column(name)[members]).any()
        )

    def check_classes(self, rows: Array) -> None:
        counts = np.bincount(self.codes[rows], minlength=len(self.contrast.pools))
        small = [
            f"{c} has {n}"
            for c, n in zip(self.contrast.classes, counts, strict=True)
            if n < MIN_CLASS
        ]
        if small:
            raise Unsupported(
                f"a class needs {MIN_CLASS} members with features, and {listing(small)}"
            )


def _separates(values: Array, y: Array) -> bool:
    """Whether the classes' ranges of these values do not overlap."""
    known = np.isfinite(values)
    spans = sorted(
        (values[known & (y == c)].min(), values[known & (y == c)].max()) for c in set(y[known])
    )
    apart = all(low[1] < high[0] for low, high in pairwise(spans))
    return len(spans) == len(set(y)) > 1 and apart


def _check_controls(
    cohort: Cohort, blocks: tuple[Block, ...], members: Array, controls: Array
) -> None:
    for channel in sorted({block.channel for block in blocks} - {PARTICIPANTS}):
        names = cohort.scanner(channel)
        counts = Counter(names[controls].tolist())
        for scanner in sorted(set(names[members].tolist()) - {""}):
            if counts[scanner] < MIN_CONTROLS:
                raise Unsupported(
                    f'scanner "{scanner}" has {counts[scanner]} controls with {channel}, and '
                    f"normalising to controls needs {MIN_CONTROLS}"
                )
