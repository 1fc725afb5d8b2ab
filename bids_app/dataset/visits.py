"""What a participant's sessions and scans tables say of each visit."""

import math
import re
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from bids_app.core.errors import Refusal
from bids_app.dataset.tables import find_column, plain, read_table


@dataclass(frozen=True)
class Visit:
    """`day` counts from any origin that the person's visits share. `cells` has plain names."""

    day: float | None = None
    cells: dict[str, str] = field(default_factory=dict)

    @property
    def age(self) -> float:
        return _scaled(self.cells.get("age"), 1.0) or math.nan


def visit_tables(bids_dir: Path, participant: str) -> list[Path]:
    folder = bids_dir / f"sub-{participant}"
    return sorted([*folder.glob("*_sessions.tsv"), *folder.glob("ses-*/*_scans.tsv")])


def read_visits(bids_dir: Path, participant: str) -> dict[str, Visit]:
    """Visits by session label, timed by their dates or else by the age at each."""
    cells: dict[str, dict[str, str]] = {}
    for path in visit_tables(bids_dir, participant):
        table = read_table(path)
        column = find_column(table, "session_id", "session")
        for line, row in table.iterrows():
            entries = {plain(str(name)): cell for name, cell in row.items() if cell}
            if when := entries.get("acqtime"):
                entries["acqtime"] = str(_day(when, f"{path}, line {line}"))
            if column is not None:
                cells.setdefault(row[column].removeprefix("ses-"), {}).update(entries)
            elif when and path.name.endswith("_scans.tsv"):
                visit = cells.setdefault(path.parent.name.removeprefix("ses-"), {})
                visit.setdefault("acqtime", entries["acqtime"])
    key, days = ("acqtime", 1.0) if any("acqtime" in c for c in cells.values()) else ("age", 365.25)
    return {session: Visit(_scaled(row.get(key), days), row) for session, row in cells.items()}


def days_apart(visits: dict[str, Visit], first: str, second: str) -> float | None:
    """None where it is not known. Labels such as M024 count months from the first visit."""
    if first == second or not first or not second:
        return 0.0
    one, other = (visits.get(session, Visit()).day for session in (first, second))
    if one is None or other is None:
        one, other = map(_days_in_label, (first, second))
    return None if one is None or other is None else abs(one - other)


def _days_in_label(session: str) -> float | None:
    months = re.fullmatch(r"M(\d{2,3})", session)
    return int(months[1]) * 365 / 12 if months else None


def _day(when: str, where: str) -> int:
    try:
        return date.fromisoformat(when[:10]).toordinal()
    except ValueError as error:
        raise Refusal(f"{where}: acq_time {when!r} is not a date like 2020-01-31.") from error


def _scaled(cell: str | None, factor: float) -> float | None:
    number = re.fullmatch(r"\d+([.,]\d+)?", cell or "")
    return float(number[0].replace(",", ".")) * factor if number else None
