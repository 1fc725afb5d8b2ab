"""Measure one person's scans. One that fails is recorded, and the others go on."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

from bids_app.core.errors import Refusal
from bids_app.core.extraction import Anatomy, Context, Extraction
from bids_app.core.files import digest, states_of, write_json, write_text
from bids_app.core.images import Atlas
from bids_app.core.progress import say
from bids_app.core.selection import is_selected
from bids_app.core.settings import CohortOptions, ParticipantOptions, Run
from bids_app.dataset.atlases import atlas_files, load_atlas
from bids_app.dataset.layout import Person
from bids_app.dataset.records import (
    Record,
    read_records,
    receipts,
    record_paths,
    remove_record,
    write_record,
)
from bids_app.dataset.visits import days_apart, read_visits
from bids_app.participant.saving import new_record, save_results
from bids_app.participant.scans import Scan, find_scans, rivals
from bids_app.reports.participant import participant_page


@dataclass(frozen=True)
class Offer:
    """A segmentation that the person's other scans may use, and the files that it came from."""

    session: str
    load: Callable[[], Anatomy]
    files: tuple[Path, ...]


def measure_person(receipt: Path, person: Person, run: Run, options: ParticipantOptions) -> None:
    output = run.output_dir
    for outdated in receipts(output, person.label):
        outdated.unlink(missing_ok=True)
    try:
        scans, failures = find_scans(person, options), []
    except Refusal as refusal:
        scans, failures = [], [f"sub-{person.label}: {refusal}"]
    chosen = [s for s in scans if is_selected(run.selection, s.source.datatype, s.source.entities)]
    _remove_outdated(person, scans, chosen, run)

    offers: list[Offer] = []
    final = True
    for scan in chosen:
        record, is_final = _measure(scan, rivals(scan, scans), offers, person, run, options)
        write_record(output, record)
        failures += record.failures
        final &= is_final

    records = read_records(output, person.label)
    page = write_text(
        output / f"sub-{person.label}.html", participant_page(person.label, records, output)
    )
    files = [path.relative_to(output) for path in (page, *record_paths(output, person.label))]
    names = [*files, *(name for record in records for name in record.files)]
    write_json(
        receipt, {"final": final, "scans": len(chosen), "failures": failures, "files": names}
    )


def _remove_outdated(person: Person, scans: list[Scan], chosen: list[Scan], run: Run) -> None:
    """Remove the results that are about to be redone, and those whose scan has gone."""
    found, redone = ({(s.name, s.source.datatype) for s in some} for some in (scans, chosen))
    roots = {str(file.root) for file in person.files}
    for record in read_records(run.output_dir, person.label):
        key, main = (record.name, record.datatype), record.inputs[0]
        is_stale = any(item.has_changed(run.bids_dir) for item in record.inputs)
        if key in redone or is_stale or (key not in found and main.root in roots):
            remove_record(run.output_dir, record)


def _measure(
    scan: Scan,
    clashes: list[Scan],
    offers: list[Offer],
    person: Person,
    run: Run,
    options: ParticipantOptions,
) -> tuple[Record, bool]:
    """The scan's record, and whether running again would give the same."""
    offer = None
    try:
        check_scan(scan, clashes)
        offer = _nearest(offers, scan, person, run)
        context = Context(offer.load if offer else None, user_atlas(options.atlas))
        extractions = [
            _naming(found, context.atlas) for found in scan.measure(scan.source, context)
        ]
    except Exception as error:
        expected = isinstance(error, Refusal)
        if not expected:
            say(traceback.format_exc())
        cause = str(error) if expected else f"unexpected {type(error).__name__}: {error}"
        return replace(new_record(scan, person), error=cause), expected
    offers += [
        Offer(scan.session, cache(found.anatomy), scan.source.files)
        for found in extractions
        if found.anatomy and not found.failure
    ]
    record = new_record(scan, person, offer.files if offer else ())
    return save_results(record, extractions, run.output_dir), True


def _naming(found: Extraction, atlas: Atlas | None) -> Extraction:
    """The user's atlas is part of the method of whatever was measured in it."""
    regions = {region for region, _ in atlas.regions.values()} if atlas else set()
    if atlas and any(row.region in regions for row in found.measures):
        return replace(found, method={**found.method, "atlas": atlas.name})
    return found


def check_scan(scan: Scan, clashes: list[Scan]) -> None:
    if clashes:
        raise Refusal(
            f"{scan.source.files[0]} and {clashes[0].source.files[0]} would both be measured as "
            f"{scan.name}. Remove one, or tell them apart with run-, rec- or acq- in their names."
        )
    scan.source.check()


def _nearest(offers: list[Offer], scan: Scan, person: Person, run: Run) -> Offer | None:
    """The segmentation from the same visit, or else from the closest one within a year."""
    if scan.source.datatype == "anat" or not offers:
        return None
    visits = read_visits(run.bids_dir, person.label)

    def interval(offer: Offer) -> float:
        days = days_apart(visits, offer.session, scan.session)
        return CohortOptions.max_interval if days is None else days

    offer = min(offers, key=interval)
    return offer if interval(offer) <= CohortOptions.max_interval else None


def user_atlas(name: str | None) -> Atlas | None:
    return _load_atlas(name, digest(states_of(atlas_files(name)))) if name else None


@lru_cache(maxsize=1)
def _load_atlas(name: str, _state: str) -> Atlas:
    return load_atlas(name)
