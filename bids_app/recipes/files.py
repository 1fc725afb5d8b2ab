"""Find a recipe's TOML, and merge it over the one that it extends."""

import tomllib
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from bids_app.core.errors import Exit, Refusal, listing

MAX_BYTES = 100_000
BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
_MERGED = ("features", "parts", "validation")


def locate(name_or_file: str) -> Path:
    path = BUILT_IN.get(name_or_file, Path(name_or_file))
    if not path.is_file():
        if path.suffix:
            raise Refusal(f"{path}: no such file. Check --recipe.", Exit.MISSING_INPUT)
        message = unknown("recipe", name_or_file, BUILT_IN)
        raise Refusal(f"{message} Or give the path of a TOML file.", Exit.USAGE)
    return path


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"longer than the limit of {MAX_BYTES:,} bytes")
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path}: cannot be read as TOML ({error}).", Exit.USAGE) from error
    if (parent := content.pop("extends", None)) is None:
        return content
    if not isinstance(parent, str) or parent not in BUILT_IN:
        raise Refusal(f"{path}, extends: {unknown('recipe', str(parent), BUILT_IN)}", Exit.USAGE)
    base = read_toml(BUILT_IN[parent])
    if "variants" in content:
        del base["primary"]
    for key in _MERGED:
        if isinstance(content.get(key), dict):
            content[key] = {**base.get(key, {}), **content[key]}
    return {**base, **content}


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """A message for a name that is not known, with the nearest one that is."""
    names = sorted(known)
    close = get_close_matches(name[:100], names, 1)
    advice = f"Did you mean {close[0]!r}?" if close else f"Choose from {listing(names, 30)}."
    return f"There is no {what} {name!r}. {advice}"
