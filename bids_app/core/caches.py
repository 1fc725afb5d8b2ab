"""A writable home for compiled code and font lists, on hosts where little is writable."""

import hashlib
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path


@cache
def cache_root() -> Path:
    """The first writable one of: the user's choice, their cache folder, the work folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    candidates = (
        os.environ.get("PARKDX_CACHE_DIR"),
        # In a container the home folder is often a few megabytes of memory.
        None if "PARKDX_CACHE_SEED" in os.environ else f"{home}/parkdx",
        os.environ.get("PARKDX_WORK_CACHE"),
    )
    for folder in map(Path, filter(None, candidates)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            continue
        if os.access(folder, os.W_OK):
            return folder
    return Path(tempfile.mkdtemp(prefix="parkdx-"))


def cache_folder(name: str) -> Path:
    """A named cache, first filled from the container's read-only copy if there is one."""
    folder = cache_root() / name
    seeds = os.environ.get("PARKDX_CACHE_SEED")
    if seeds and not folder.exists() and Path(seeds, name).is_dir():
        with tempfile.TemporaryDirectory(dir=cache_root()) as scratch:
            copy = shutil.copytree(Path(seeds, name), Path(scratch, name))
            try:
                copy.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another job got there first
                    raise
    folder.mkdir(exist_ok=True)
    return folder


def use_font_cache() -> None:
    """Call before importing matplotlib. A user's own settings then do not change our figures."""
    os.environ["MPLCONFIGDIR"] = str(cache_folder("matplotlib"))


@cache
def source_digest() -> str:
    """Changes whenever the package's code does, so that no stale result is reused."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".toml", ".jinja"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
