"""Refusals, and the exit codes of the BIDS execution specification."""

from collections.abc import Iterable
from enum import IntEnum

_MOST_PROBLEMS = 20


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    INVALID_BIDS = 16
    UNKNOWN_LEVEL = 17
    NOTHING_SELECTED = 18
    USAGE = 64
    BAD_DATA = 65
    MISSING_INPUT = 66
    CANNOT_CREATE = 73
    IO = 74
    TEMPORARY = 75


class Refusal(ValueError):
    """Input that cannot give a right answer. The message names the file, cause and remedy."""

    def __init__(self, message: str, code: Exit = Exit.BAD_DATA) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[type, tuple[str, Exit]]:
        return type(self), (str(self), self.code)


def refuse_all(problems: Iterable[str], code: Exit = Exit.BAD_DATA) -> None:
    """Raise one refusal that lists the problems, if there are any, cutting a long list short."""
    lines = list(dict.fromkeys(problems))
    if len(lines) > _MOST_PROBLEMS:
        lines[_MOST_PROBLEMS:] = [f"... and {len(lines) - _MOST_PROBLEMS} more."]
    if lines:
        raise Refusal("\n".join(lines), code)


def listing(names: Iterable[object], most: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
