"""Write what was measured in one scan, under its BIDS names."""

import math
from dataclasses import replace
from pathlib import Path

from bids_app.core.extraction import Extraction
from bids_app.core.files import write_bytes
from bids_app.dataset.derivative import provenance
from bids_app.dataset.entities import bids_name
from bids_app.dataset.layout import RAW, Person
from bids_app.dataset.output_images import write_map
from bids_app.dataset.output_tables import write_features
from bids_app.dataset.records import Input, Record, Result
from bids_app.participant.scans import Scan
from bids_app.reports.overlays import draw_overlay

_SCANNER_KEYS = ("Manufacturer", "ManufacturersModelName", "DeviceSerialNumber")


def new_record(scan: Scan, person: Person, also_read: tuple[Path, ...] = ()) -> Record:
    source = scan.source
    known = {file.path: file for file in (*person.shared, *person.files)}
    files = [known[path] for path in dict.fromkeys((*source.files, *also_read)) if path in known]
    scanner = " ".join(str(source.metadata.get(key) or "") for key in _SCANNER_KEYS)
    return Record(
        person.label,
        scan.name,
        source.datatype,
        source.entities,
        source.origin,
        " ".join(word for word in scanner.split() if word != "n/a"),
        [Input.of(file.dataset, file.root, file.path) for file in files],
    )


def save_results(record: Record, extractions: list[Extraction], output: Path) -> Record:
    saved = [_save(record, extraction, output) for extraction in extractions]
    files = [path.relative_to(output).as_posix() for _, paths in saved for path in paths]
    return replace(record, results=[result for result, _ in saved], files=files)


def _save(record: Record, found: Extraction, output: Path) -> tuple[Result, list[Path]]:
    """A failed extraction gets its pictures and no numbers."""
    home = output / f"sub-{record.participant}"
    session = record.entities.get("ses")
    folder = home / (f"ses-{session}" if session else "") / record.datatype
    entities = {"sub": record.participant, **record.entities}
    desc = f"desc-{found.desc}_" if found.desc else ""
    quality = {k: float(v) if math.isfinite(v) else None for k, v in found.quality.items()}
    sidecar = provenance(f"bids:raw:{item.path}" for item in record.inputs if item.dataset == RAW)

    written: list[Path] = []

    def keep(paths: list[Path]) -> str:
        written.extend(paths)
        return paths[0].relative_to(output).as_posix()

    figures = {}
    for number, overlay in enumerate(found.overlays, 1):
        name = bids_name(entities, f"{desc}{record.datatype}{number}.jpg")
        figures[keep([write_bytes(home / "figures" / name, draw_overlay(overlay))])] = (
            overlay.caption
        )
    features, maps = None, {}
    if not found.failure:
        for kind, item in found.maps.items():
            maps[kind] = keep(
                write_map(folder / bids_name(entities, desc + item.name), item, sidecar)
            )
        details = {"MeasurementSource": found.source, "Method": found.method, "Quality": quality}
        path = folder / bids_name(entities, f"{desc}features.tsv")
        features = keep(write_features(path, found.measures, {**details, **sidecar}))
    result = Result(
        found.source, found.method, features, maps, quality, figures, found.notes, found.failure
    )
    return result, written
