"""Our tables and images, written and read back."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip

from bids_app import __version__
from bids_app.core.errors import Refusal
from bids_app.core.extraction import Map, Measure
from bids_app.core.files import write_bytes, write_json, write_text
from bids_app.core.images import Image

_ENTITY_ORDER = ("sub", "ses", "task", "acq", "ce", "trc", "rec", "dir", "run", "echo", "part")
_LAST_ENTITIES = ("space", "atlas", "seg", "res", "label", "model", "param", "desc")
_FEATURE_COLUMNS = {
    "region": {"Description": "Where it was measured"},
    "hemisphere": {"Description": "L, R or both"},
    "measure": {"Description": "What was measured"},
    "value": {"Description": "The measurement, or n/a"},
    "unit": {"Description": "The unit of the value"},
}


def bids_name(entities: Mapping[str, str], tail: str = "") -> str:
    """Entities in BIDS order, then a tail like "desc-imax_pet". Two `desc`s are joined."""
    *pairs, suffix = tail.split("_")
    merged = dict(entities)
    for key, value in (pair.split("-", 1) for pair in pairs):
        joins = key == "desc" and key in merged
        merged[key] = merged[key] + value[:1].upper() + value[1:] if joins else value
    order = [*_ENTITY_ORDER, *sorted(merged.keys() - {*_ENTITY_ORDER, *_LAST_ENTITIES})]
    words = [f"{key}-{merged[key]}" for key in (*order, *_LAST_ENTITIES) if key in merged]
    return "_".join(filter(None, (*words, suffix)))


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Path:
    """A TSV with full precision, n/a for what is missing, and text that stays text."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    return write_text(path, text.getvalue())


def write_frame(path: Path, table: Any) -> Path:
    return write_table(path, list(table.columns), table.itertuples(index=False))


def _cell(value: Any) -> str:
    if isinstance(value, str):
        # A spreadsheet would run a cell that starts like a formula.
        is_formula = re.match(r"[=+@-]", value) and not re.fullmatch(r"[-+]?[\d.]*", value)
        return "'" + value if is_formula else value or "n/a"
    return "n/a" if value is None or not math.isfinite(value) else str(value)


def write_features(path: Path, measures: list[Measure], sidecar: dict[str, Any]) -> list[Path]:
    rows = [row._replace(value=float(f"{row.value:.10g}")) for row in measures]
    return [
        write_table(path, Measure._fields, rows),
        write_json(path.with_suffix(".json"), {**_FEATURE_COLUMNS, **sidecar}),
    ]


def read_features(path: Path) -> list[Measure]:
    try:
        header, *rows = csv.reader(path.read_text("utf-8").splitlines(), delimiter="\t")
        if tuple(header) != Measure._fields:
            raise ValueError(f"the columns are {header}")
        return [
            Measure(region, side, measure, math.nan if value == "n/a" else float(value), unit)
            for region, side, measure, value, unit in rows
        ]
    except (OSError, ValueError) as error:
        message = f"{path}: missing or damaged ({error}). Run the participant level again."
        raise Refusal(message) from error


def write_image(path: Path, image: Image, fractions: bool = False) -> Path:
    """`fractions` between 0 and 1 are stored in a byte."""
    data = image.data
    if fractions:
        data = np.rint(np.nan_to_num(data).clip(0, 1) * 255).astype(np.uint8)
    elif data.dtype.kind == "f":
        data = data.astype(np.float32, copy=False)
    else:
        data = data.astype(np.uint8 if 0 <= data.min() <= data.max() < 256 else np.int32)
    nifti = nib.Nifti1Image(data, image.affine)
    nifti.set_qform(image.affine, code="aligned")
    nifti.header.set_xyzt_units("mm")
    if fractions:
        nifti.header.set_slope_inter(1 / 255, 0)
    return write_nifti(path, nifti)


def write_nifti(path: Path, nifti: nib.Nifti1Image) -> Path:
    """Gzipped, with no timestamp."""
    return write_bytes(path, igzip.compress(nifti.to_bytes(), compresslevel=1, mtime=0))


def write_map(stem: Path, item: Map, sidecar: dict[str, Any]) -> list[Path]:
    """An image, its sidecar and, for labels, their table. The image is first in the list."""
    keys = {"Description": item.description, "SkullStripped": False, **sidecar, **item.sidecar}
    written = [
        write_image(Path(f"{stem}.nii.gz"), item.image, item.name.endswith("_probseg")),
        write_json(Path(f"{stem}.json"), keys),
    ]
    if item.regions:
        names = [
            (index, region if side == "both" else f"{region}_{side}")
            for index, (region, side) in item.regions.items()
        ]
        written.append(write_table(Path(f"{stem}.tsv"), ("index", "name"), names))
    return written


def provenance(uris: Iterable[str]) -> dict[str, Any]:
    return {"Sources": list(uris), "SoftwareName": "parkdx", "SoftwareVersion": __version__}
