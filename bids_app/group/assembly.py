"""Join people to their features by ID, as a `Cohort`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bids_app.core.errors import refuse_all
from bids_app.core.settings import CohortOptions
from bids_app.evaluation.cohort import AGE, PARTICIPANTS, Cohort, Feature
from bids_app.group.gathering import Gathered, Measurement
from bids_app.group.sources import choose_sources, difference, method_key, usual_methods
from bids_app.group.visits import Row, join_visits
from bids_app.recipes.features import wants
from bids_app.recipes.schema import Recipe


@dataclass(frozen=True, eq=False)
class Assembly:
    """A cohort, the scans behind each of its rows, and how its features were measured."""

    cohort: Cohort
    rows: list[Row]
    sources: dict[str, str]
    methods: dict[str, dict[str, Any]]
    notes: list[str]


def assemble(found: Gathered, recipe: Recipe, options: CohortOptions) -> Assembly:
    """The cohort as this recipe sees it. Only training participants decide anything."""
    sets = recipe.feature_sets
    channels = {m.channel for scans in found.measurements.values() for m in scans}
    wanted = {channel for channel in channels if any(wants(chosen, channel) for chosen in sets)}
    rows, problems, notes = join_everyone(found, wanted.__contains__, options)
    training = [row for row in rows if not row.person.is_tested and row.person.label]
    sources = choose_sources(training, options.volume_source, recipe.options.regions_from)
    rows = [only_sources(row, sources) for row in rows]
    usual = [m for row in rows if not row.person.is_tested for m in row.measurements]
    methods = usual_methods(usual)
    otherwise = [
        f"{text}. Scans that were measured differently cannot be pooled: measure them alike, or "
        "leave them out with --exclude."
        for row in rows
        for item in row.measurements
        if (text := difference(item, methods.get(method_key(item), item.method)))
    ]
    listed = [text for name, own in problems.items() for text in own if _counts(found, name)]
    refuse_all(listed + otherwise)
    return Assembly(build_cohort(rows, sources), rows, sources, methods, notes)


def _counts(found: Gathered, name: str) -> bool:
    """An unlabelled person's problem does not stop training: it is told when they are predicted."""
    person = found.roster.people[name]
    return bool(person.label) or person.is_control


def join_everyone(
    found: Gathered, is_wanted: Callable[[str], bool], options: CohortOptions
) -> tuple[list[Row], dict[str, list[str]], list[str]]:
    """The rows of those who have no problem, the others' problems, and notes."""
    rows, problems, notes = [], {}, []
    for person in found.people:
        scans = [m for m in found.measurements[person.id] if is_wanted(m.channel)]
        joined = join_visits(person, scans, options.max_interval)
        notes += joined.notes
        if joined.problems:
            problems[person.id] = joined.problems
        else:
            rows += joined.rows
    return rows, problems, list(dict.fromkeys(notes))


def only_sources(row: Row, sources: dict[str, str]) -> Row:
    """The row without the measurements that no feature is taken from."""
    used = [m for m in row.measurements if any(_taken(m, sources))]
    return Row(row.person, used, row.spare)


def _taken(item: Measurement, sources: dict[str, str]) -> tuple[dict[Any, float], dict[str, str]]:
    """The values and maps that this measurement is the source of."""
    channel, source = item.channel, item.source
    return (
        {
            k: v
            for k, v in item.values.items()
            if sources.get(Feature.name_of(channel, *k)) == source
        },
        {k: v for k, v in item.maps.items() if sources.get(f"{channel} {k}") == source},
    )


def build_cohort(rows: list[Row], sources: dict[str, str]) -> Cohort:
    cells: list[dict[tuple[str, ...], float]] = [_personal(row) for row in rows]
    channels = sorted({m.channel for row in rows for m in row.measurements})
    scanners = {channel: [""] * len(rows) for channel in channels}
    maps: dict[str, list[dict[str, str]]] = {c: [{} for _ in rows] for c in channels}
    for number, row in enumerate(rows):
        for item in row.measurements:
            values, files = _taken(item, sources)
            cells[number].update({(item.channel, *key): value for key, value in values.items()})
            maps[item.channel][number].update(files)
            scanners[item.channel][number] = item.scanner
    keys = sorted({key for row in cells for key in row})
    # A column of the user's table takes the place of one of the same name in participants.tsv.
    features = list({feature.name: feature for feature in (Feature(*key) for key in keys)}.values())
    keys = [(f.channel, f.region, f.hemisphere, f.measure) for f in features]
    people = [row.person for row in rows]
    return Cohort(
        np.array([person.id for person in people], str),
        np.array([row.session for row in rows], str),
        np.array([person.label for person in people], str),
        np.array([person.sex for person in people], str),
        np.array([person.is_control for person in people], bool),
        np.array([person.is_tested for person in people], bool),
        np.array([row.spare for row in rows], bool),
        features,
        np.array([[row.get(key, np.nan) for key in keys] for row in cells]).reshape(
            len(rows), len(keys)
        ),
        {
            c: np.array(names, str)
            for c, names in (scanners | {PARTICIPANTS: ["-"] * len(rows)}).items()
        },
        maps,
    )


def _personal(row: Row) -> dict[tuple[str, ...], float]:
    visit = row.person.visits.get(row.session)
    age = visit.age if visit and not math.isnan(visit.age) else row.person.age
    return {(PARTICIPANTS, name, "", ""): v for name, v in {**row.person.numbers, AGE: age}.items()}
