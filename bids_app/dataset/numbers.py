"""A table's column as numbers, in whichever country's notation it was saved."""

import re

import numpy as np
import pandas as pd

from bids_app.core.errors import Refusal

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_ANY_NUMBER = re.compile(r"(?!\d\d?\.\d\d?\.\d)[-+\u2212]?[\d.,'\s]*\d\.?([eE][-+]?\d+)?")
_GROUPED = {mark: rf"[-+]?[1-9]\d{{0,2}}(?:\{mark}\d{{3}})+" for mark in ".,"}


def is_numeric(cells: pd.Series) -> bool:
    """Whether most of a column's values are written as numbers, in any convention."""
    filled = [cell for cell in cells if cell]
    return sum(bool(_ANY_NUMBER.fullmatch(cell)) for cell in filled) > len(filled) / 2


def numbers(table: pd.DataFrame, column: str) -> pd.Series:
    """A column as floats, NaN where missing. Anything ambiguous is refused."""
    cells = {line: cell for line, cell in table[column].items() if cell}
    where = f"{table.attrs.get('path')}, column {column!r}"
    if not all(map(_NUMBER.fullmatch, cells.values())):
        cells = _in_plain_notation(cells, where)
    elif (line := _only_grouped(cells, ".")) and _may_group_by_points(table):
        raise _ambiguous(where, line, cells[line])
    values = pd.Series({line: float(cell) for line, cell in cells.items()}, dtype=float)
    if (huge := values.index[~(values.abs() < 1e100)]).size:
        raise Refusal(f"{where}, line {huge[0]}: {cells[huge[0]]!r} is too large to be a measure.")
    return values.reindex(table.index, fill_value=np.nan)


def _in_plain_notation(cells: dict[int, str], where: str) -> dict[int, str]:
    """Rewrite a column that uses decimal commas or separates its thousands."""
    text = {
        line: re.sub(r"(?<=\d)[\s'](?=\d{3}(\D|$))", "", cell).replace("\u2212", "-")
        for line, cell in cells.items()
    }
    if any(re.search(r"\d,\d{3}[.,]\d", cell) for cell in text.values()):
        group, decimal = ",."
    elif line := _only_grouped(text, ","):
        raise _ambiguous(where, line, cells[line])
    else:
        group, decimal = ".," if any(re.search(r",|\.\d{3}\.", c) for c in text.values()) else ",."
    for line, cell in text.items():
        if re.fullmatch(rf"{_GROUPED[group]}(\{decimal}\d+)?", cell):
            cell = cell.replace(group, "")
        if group in cell or not _NUMBER.fullmatch(cell := cell.replace(decimal, ".")):
            raise Refusal(
                f"{where}, line {line}: {cells[line]!r} is not a number like the column's others. "
                "Write plain numbers, such as 1234.5, and n/a where there is none."
            )
        text[line] = cell
    return text


def _only_grouped(cells: dict[int, str], mark: str) -> int | None:
    """The first line with `mark`, if on every such line it could separate thousands."""
    marked = [line for line, cell in cells.items() if mark in cell]
    doubtful = marked and all(re.fullmatch(_GROUPED[mark], cells[line]) for line in marked)
    return marked[0] if doubtful else None


def _may_group_by_points(table: pd.DataFrame) -> bool:
    """Semicolons and decimal commas come from countries that write a thousand as 1.000."""
    cells = "\n".join(table.to_numpy().ravel())
    if re.search(r"^[-+]?[\d.]+,\d+$", cells, re.MULTILINE):
        return True
    has_points = re.search(r"^[-+]?(0\.\d+|\d+\.(\d{1,2}|\d{4,}))$", cells, re.MULTILINE)
    return table.attrs.get("delimiter") == ";" and not has_points


def _ambiguous(where: str, line: int, cell: str) -> Refusal:
    return Refusal(
        f"{where}, line {line}: in {cell!r} the mark could separate decimals or thousands. "
        "Save the table with decimal points and no thousands separators."
    )
