"""An atlas's table of labels, as our (region, hemisphere) names."""

import re
from pathlib import Path

from bids_app.core.errors import Refusal, listing
from bids_app.dataset.tables import find_column, read_table

_SIDES = {"l": "L", "lh": "L", "left": "L", "r": "R", "rh": "R", "right": "R"}
_BACKGROUND = {"", "background", "unknown", "none", "unlabeled", "unlabelled", "clear_label"}


def snake(text: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", text.lower()))


def read_region_names(path: Path, present: set[int]) -> dict[int, tuple[str, str]]:
    """Name each of the labels that an image holds. A label with no name is refused."""
    rows = _rows(path)
    if snake(rows.pop(0, ("", ""))[0]) not in _BACKGROUND:
        rows = _counted_from_one(path, present)
    if unnamed := sorted(label for label in present if not snake(rows.get(label, ("", ""))[0])):
        raise Refusal(f"{path}: has no name for the image's labels {listing(unnamed)}. Add them.")
    names = {label: _split_side(*rows[label]) for label in sorted(present)}
    paired = {region for region, side in names.values() if side != "both"}
    # "both" already stands for the two sides of a paired region together.
    return {
        label: (f"{region}_unpaired" if side == "both" and region in paired else region, side)
        for label, (region, side) in names.items()
    }


def _rows(path: Path) -> dict[int, tuple[str, str]]:
    """Each label's name, and its cell in the hemisphere column."""
    table = read_table(path)
    index = find_column(table, "index", "id", "value", "label")
    name = find_column(table, "name", "region", "label")
    if not index or not name or index == name:
        raise Refusal(f"{path}: expected columns index and name, not {listing(table.columns)}.")
    side = find_column(table, "hemisphere", "hemi", "side")
    rows: dict[int, tuple[str, str]] = {}
    for line, row in table.iterrows():
        if not re.fullmatch(r"[0-9]{1,9}", row[index]) or int(row[index]) in rows:
            raise Refusal(
                f"{path}, line {line}: the index {row[index]!r} is repeated or not a whole number. "
                "Give each label one row."
            )
        rows[int(row[index])] = (row[name], row[side] if side else "")
    return rows


def _counted_from_one(path: Path, present: set[int]) -> dict[int, tuple[str, str]]:
    """FSL's tables, and TemplateFlow's HOCPAL, call the image's label 1 region 0."""
    rows = {index + 1: row for index, row in _rows(path).items()}
    if max(rows) != max(present):
        raise Refusal(
            f"{path}: names a region for index 0, which is the image's background. Make each "
            "index equal its value in the image, and call 0 background."
        )
    return rows


def _split_side(name: str, stated: str) -> tuple[str, str]:
    """A side is a word of the name; a lone L or R counts only at either end."""
    words = snake(re.sub(r"^(Left|Right)(?=[A-Z])|(?<=[a-z])(Left|Right)$", r"_\g<0>_", name))
    parts = words.split("_")
    ends = (0, len(parts) - 1)
    marks = [n for n, word in enumerate(parts) if word in _SIDES and (len(word) > 1 or n in ends)]
    side = _SIDES.get(stated.lower())
    marks = [n for n in marks if side in (None, _SIDES[parts[n]])]
    if marks and len(parts) > 1:
        mark = max(marks, key=lambda n: (len(parts[n]), n))
        side = _SIDES[parts.pop(mark)]
    return "_".join(parts), side or "both"
