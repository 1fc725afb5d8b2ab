"""A contrast's trials: the recipe's variants, and the checks that go with the primary one."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bids_app.core.errors import listing
from bids_app.evaluation.blocks import Block, Column
from bids_app.evaluation.cohort import AGE, PARTICIPANTS
from bids_app.evaluation.procedure import Procedure, Step
from bids_app.evaluation.results import ContrastResult, Role, Trial
from bids_app.evaluation.splits import Validation
from bids_app.group.contrasts import absent_labels
from bids_app.group.planning import Planner, Unsupported
from bids_app.recipes.features import SEX, absent_features

BASELINE = "age-and-sex"
_FEW_CONTROLS = 20
_PLAIN = Procedure((Step("patients"),), Step("logistic"))


def plan_contrast(planner: Planner) -> ContrastResult:
    """Raises `Unsupported` when no variant is left."""
    planner.check_classes(planner.candidates)
    if absent := absent_labels(
        planner.contrast, planner.cohort.labels[planner.candidates].tolist()
    ):
        raise Unsupported(f"nobody with features is labelled {listing(absent)}")
    result = ContrastResult(planner.contrast, [])
    recipe = planner.recipe
    for variant in recipe.variants:
        _attempt(result, variant.name, partial(planner.variant, variant))
    if not result.trials:
        raise Unsupported("; ".join(dict.fromkeys(result.skipped.values())))
    order = [*recipe.options.primary, *(variant.name for variant in recipe.variants)]
    primary = min(result.trials, key=lambda trial: order.index(trial.name))
    primary.role, primary.shows_weights = Role.PRIMARY, True
    result.trials.sort(key=lambda trial: trial is not primary)

    if (preferred := order[0]) in result.skipped:
        result.notes.append(
            f"{primary.name} is primary, not {preferred}: {result.skipped[preferred]}."
        )

    analyses = recipe.options.analyses
    if "factors" in analyses:
        alike = [t for t in result.trials if t.experiment.procedure == primary.experiment.procedure]
        max(alike, key=lambda t: (bool(t.factors), len(t.experiment.blocks))).shows_weights = True
    if "complete_cases" in analyses:
        _add_complete_cases(result, planner)
    if "modalities" in analyses:
        _add_modalities(result, planner)
    if "sites" in analyses:
        _add_sites(result, planner)
    _add_confounds(result, planner, "audit" in analyses)
    result.notes += _notes(result, planner)
    return result


def _attempt(result: ContrastResult, name: str, make: Callable[[], Trial]) -> None:
    try:
        result.trials.append(make())
    except Unsupported as reason:
        result.skipped[name] = str(reason)


def _add_complete_cases(result: ContrastResult, planner: Planner) -> None:
    learner = result.primary.experiment.procedure.learner
    for trial in [t for t in result.trials if t.experiment.procedure.learner == learner]:
        name, plan = f"{trial.name}_complete-cases", trial.experiment
        try:
            complete = planner.trial(name, Role.VARIANT, plan.blocks, plan.procedure, complete=True)
        except Unsupported as reason:
            result.skipped[name] = str(reason)
            continue
        if (complete.experiment.members, complete.tested) != (plan.members, trial.tested):
            result.trials.append(complete)


def _add_modalities(result: ContrastResult, planner: Planner) -> None:
    """Each channel alone and, of three or more, left out."""
    plan = result.primary.experiment
    channels = list(dict.fromkeys(b.channel for b in plan.blocks if b.channel != PARTICIPANTS))
    choices = {f"only-{channel}": {channel} for channel in channels if len(channels) > 1}
    choices |= {f"without-{c}": set(channels) - {c} for c in channels if len(channels) > 2}
    for name, kept in choices.items():
        blocks = tuple(block for block in plan.blocks if block.channel in kept)
        _attempt(result, name, partial(planner.trial, name, Role.MODALITY, blocks, plan.procedure))


def _add_sites(result: ContrastResult, planner: Planner) -> None:
    plan = replace(result.primary.experiment, validation=Validation("by_site"))
    if plan.folds(planner.cohort):
        result.trials.append(Trial("leave-site-out", Role.SITES, plan))
    else:
        result.skipped["leave-site-out"] = "no site can be left out with every class still trained"


def _add_confounds(result: ContrastResult, planner: Planner, audit: bool) -> None:
    """What age, sex, scanner and missing data alone can tell, on the primary variant's folds."""
    primary, cohort = result.primary, planner.cohort
    members = np.array(primary.experiment.members)
    channels = sorted({block.channel for block in primary.experiment.blocks} - {PARTICIPANTS})
    columns = {
        AGE: [AGE],
        SEX: list(filter(None, [cohort.sex_column(members)])),
        "scanner": list(_scanner_columns(planner, channels, members)),
        "missing-data": [f"has\t{channel}" for channel in channels],
    }
    blocks = {
        what: Block(PARTICIPANTS, what, varying)
        for what, names in columns.items()
        if what not in planner.labelled_by
        and (varying := tuple(Column(n) for n in names if _varies(cohort.column(n)[members])))
    }
    trials: dict[str, tuple[Role, tuple[str, ...]]] = {BASELINE: (Role.BASELINE, (AGE, SEX))}
    if audit:
        trials |= {f"{what}-alone": (Role.CONFOUND, (what,)) for what in columns}
    for name, (role, wanted) in trials.items():
        if chosen := tuple(blocks[what] for what in wanted if what in blocks):
            plan = replace(primary.experiment, blocks=chosen, procedure=_PLAIN, references=())
            result.trials.append(Trial(name, role, plan, primary.tested))
        else:
            result.skipped[name] = "not given, the same for everyone, or the label itself"


def _scanner_columns(planner: Planner, channels: list[str], members: np.ndarray) -> Iterator[str]:
    for channel in channels:
        names = sorted(set(planner.cohort.scanner(channel)[members].tolist()) - {""})
        yield from (f"scanner\t{channel}\t{name}" for name in names if len(names) > 1)


def _varies(values: np.ndarray) -> bool:
    return len(np.unique(values[np.isfinite(values)])) > 1


def _notes(result: ContrastResult, planner: Planner) -> Iterator[str]:
    cohort, plan = planner.cohort, result.primary.experiment
    yield from absent_features(planner.recipe.feature_sets, cohort, planner.candidates)
    for what in sorted(planner.targets & {AGE, SEX}):
        yield f"The classes follow from {what}, so it is neither a feature nor corrected for."
    if plan.procedure.needs_controls:
        controls = plan.rows[cohort.controls[plan.rows]]
        for channel in sorted({block.channel for block in plan.blocks} - {PARTICIPANTS}):
            counts = Counter(filter(None, cohort.scanner(channel)[controls].tolist()))
            if few := [f"{name} ({n})" for name, n in sorted(counts.items()) if n < _FEW_CONTROLS]:
                yield (
                    f"With under {_FEW_CONTROLS} controls a scanner's mean and SD are uncertain: "
                    f"{listing(few, 30)}."
                )
