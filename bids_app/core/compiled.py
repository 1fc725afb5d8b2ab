"""numba compilation with a cache that is always writable and never stale."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from bids_app.core.caches import cache_folder

_DIGESTS: dict[str, str] = {}


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, cached. Import compiled callees by name, above their callers.

    numba only notices edits to a function's own file, so the cache folder is named for the
    source of that file and of every compiled module that it imports from.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        before = numba.config.CACHE_DIR  # type: ignore[attr-defined]
        numba.config.CACHE_DIR = str(cache_folder(f"numba-{_digest(function)}"))  # type: ignore[attr-defined]
        try:
            return numba.njit(**{"cache": True, "error_model": "numpy", **options})(function)
        finally:
            numba.config.CACHE_DIR = before  # type: ignore[attr-defined]

    return decorate


def _digest(function: Callable[..., Any]) -> str:
    module = function.__module__
    if module not in _DIGESTS:
        imported = {getattr(value, "__module__", "") for value in function.__globals__.values()}
        callees = "".join(_DIGESTS[name] for name in sorted(imported & _DIGESTS.keys()))
        source = Path(function.__code__.co_filename).read_bytes() + callees.encode()
        _DIGESTS[module] = hashlib.sha256(source).hexdigest()[:16]
    return _DIGESTS[module]
