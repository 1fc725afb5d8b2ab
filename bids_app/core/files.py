"""Write-then-rename, and the digests that decide what is already finished."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write, and give it the final name only once it is whole.

    Attempts at one file share a folder, so a killed one is swept away without a search.
    """
    attempts = path.with_name(f".{path.name}.part")
    with suppress(FileExistsError):
        attempts.mkdir(parents=True)
    partial = attempts / f"{uuid.uuid4().hex}.part"
    try:
        yield partial
        partial.replace(path)
    except FileNotFoundError:
        if not path.exists():  # otherwise another job wrote this file, and swept ours away
            raise
    except BaseException:
        partial.unlink(missing_ok=True)  # the folder stays: another job may be about to use it
        raise
    shutil.rmtree(attempts, ignore_errors=True)


def write_bytes(path: Path, content: bytes) -> Path:
    with writing(path) as partial:
        partial.write_bytes(content)
    return path


def write_text(path: Path, text: str) -> Path:
    return write_bytes(path, text.encode())


def write_json(path: Path, content: Any) -> Path:
    return write_text(path, json.dumps(content, indent=2, default=_jsonable) + "\n")


def digest(*values: Any) -> str:
    """A short name for JSON values, paths, arrays and dataclasses of them."""
    text = json.dumps(values, sort_keys=True, default=_jsonable)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def seed_from(*values: Any) -> int:
    return int(digest(*values)[:7], 16)


def content_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def state_of(path: Path) -> list[int] | None:
    """Size and modification time, or None for a file that is not there."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def states_of(paths: Iterable[Path]) -> dict[str, list[int] | None]:
    return {str(path): state_of(path) for path in paths}


def _jsonable(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return str(value) if isinstance(value, Path) else value.tolist()
