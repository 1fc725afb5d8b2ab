"""Gather the people and scans that a model can be applied to, and apply it."""

from copy import deepcopy

import numpy as np

from bids_app.core.files import digest
from bids_app.core.settings import CohortOptions, Run
from bids_app.core.tasks import Runner
from bids_app.dataset import archive
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.experiment import Stores
from bids_app.evaluation.model import Model
from bids_app.evaluation.results import Finding
from bids_app.group.assembly import build_cohort, join_everyone, only_sources
from bids_app.group.assessor import Assessor, new_scanners, what_is_lacking
from bids_app.group.gathering import Gathered
from bids_app.group.sources import difference, method_key
from bids_app.group.stores import Warehouse
from bids_app.group.visits import Row


def assess(
    model: Model,
    found: Gathered,
    names: list[str],
    run: Run,
    options: CohortOptions,
    runner: Runner,
) -> list[Finding]:
    """A finding for each of these people who has any scan, measured or failed."""
    names = [n for n in names if found.measurements[n] or found.failed[n]]
    if not names:
        return []
    model = deepcopy(model)  # it takes in new scanners
    joined, problems, _ = join_everyone(found, model.scanners.__contains__, options)
    rows, wanted = [], set(names)
    for row in (only_sources(row, model.sources) for row in joined):
        if otherwise := _measured_otherwise(model, row):
            problems[row.person.id] = otherwise
        elif row.person.id in wanted or (row.person.is_control and new_scanners(model, row)):
            rows.append(row)
    cohort = build_cohort(rows, model.sources)
    assessor = Assessor(model, cohort, rows, _stores(model, cohort, run, runner), found)
    assessor.adopt_scanners()
    places = {row.person.id: place for place, row in enumerate(rows) if not row.spare}
    findings = []
    for name in names:
        finding = Finding(name, true=found.roster.people[name].label)
        if name in problems:
            finding.refusal = " ".join(problems[name])
        elif name in places:
            assessor.fill(finding, places[name])
        else:
            finding.refusal = what_is_lacking(model, found, name)
        findings.append(finding)
    return findings


def _measured_otherwise(model: Model, row: Row) -> list[str]:
    found = (difference(m, model.methods.get(method_key(m), m.method)) for m in row.measurements)
    return [f"It was measured unlike the training scans: {text}." for text in found if text]


def _stores(model: Model, cohort: Cohort, run: Run, runner: Runner) -> Stores:
    warehouse, blocks = Warehouse(cohort, run.work_dir / "voxels"), model.predictor.blocks
    if model.templates:
        paths = {
            c: warehouse.folder / f"template-{digest(t)}.npz" for c, t in model.templates.items()
        }
        for channel, path in paths.items():
            archive.save(path, model.templates[channel])
        stores = warehouse.registered(blocks, paths, np.arange(len(cohort)))
    else:
        stores = warehouse.packaged(blocks)
    warehouse.fill(runner)
    return stores
