"""Read the packaged files, by path."""

from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip

from bids_app.core.extraction import SPACE
from bids_app.core.images import Array, Atlas, Grid, GridKey, Image
from bids_app.reference.grids import average_onto, labels_onto
from bids_app.reference.names import REGIONS

FOLDER = Path(__file__).with_name(f"tpl-{SPACE}")
HEAD = "res-01_T1w"
BRAIN_MASK = "res-01_desc-brain_mask"
INTRACRANIAL = "res-01_label-intracranial_probseg"
PRIORS = tuple(f"res-01_label-{name}_probseg" for name in ("GM", "WM", "CSF", "skull", "scalp"))
LABELS = "res-01_atlas-parkdx_dseg"
AAL = "res-01_atlas-AAL_dseg"
FULL_SCALE = 255
SHIFTS = "from-{}_mode-image_desc-displacement_xfm"


def path(name: str, extension: str = ".nii.gz") -> Path:
    return FOLDER / f"tpl-{SPACE}_{name}{extension}"


@cache
def head() -> Image:
    """The whole-head T1w on `head_grid(1)`, from 0 to 1."""
    stored = _stored(HEAD)
    return _frozen(stored.data / np.float32(FULL_SCALE), stored.affine)


@cache
def brain() -> Image:
    """`head()`, with zero outside the brain."""
    return _frozen(head().data * _stored(BRAIN_MASK).data, head().affine)


def tissues(on: Grid) -> Image:
    """(x, y, z, 6) fractions that sum to one, in the order of `TISSUES`."""
    return _on_grid(_tissues, on)


def intracranial(on: Grid) -> Image:
    """The fraction of each voxel that lies inside the skull."""
    return _on_grid(_intracranial, on)


def regions(on: Grid | None = None) -> Atlas:
    """Our disjoint regions, on `head_grid(1)` unless a grid is given."""
    return Atlas("parkdx", _on_grid(_regions, on) if on else _stored(LABELS), dict(REGIONS))


def aal(on: Grid | None = None) -> Atlas:
    """The 116 AAL regions, on their own 1 mm grid unless a grid is given."""
    rows = [line.split("\t") for line in path(AAL, ".tsv").read_text().splitlines()[1:]]
    names = {int(index): _aal_region(name) for index, name in rows}
    return Atlas("aal", _on_grid(_aal, on) if on else _stored(AAL), names)


@cache
def displacement(space: str) -> Image:
    """The (x, y, z, 3) RAS millimetres to add to one of our points to find it in another space.

    `space` is "MNI152NLin2009cAsym" or "MNI152NLin6Asym".
    """
    image: Any = nib.load(path(SHIFTS.format(space)), mmap=False)
    return _frozen(image.get_fdata(dtype=np.float32), image.affine)


def _aal_region(name: str) -> tuple[str, str]:
    stem, _, side = name.rpartition("_")
    return (f"aal_{stem.lower()}", side) if side in "LR" else (f"aal_{name.lower()}", "both")


def _tissues(on: Grid) -> Array:
    fractions = [average_onto(_stored(name), on) / FULL_SCALE for name in PRIORS]
    return np.stack([*fractions, 1 - sum(fractions)], axis=-1).clip(0, 1)


def _intracranial(on: Grid) -> Array:
    return (average_onto(_stored(INTRACRANIAL), on) / FULL_SCALE).clip(0, 1)


def _regions(on: Grid) -> Array:
    return labels_onto(_stored(LABELS), on)


def _aal(on: Grid) -> Array:
    return labels_onto(_stored(AAL), on)


def _on_grid(make: Callable[[Grid], Array], on: Grid) -> Image:
    return _remembered(make, on.key)


@lru_cache(maxsize=32)
def _remembered(make: Callable[[Grid], Array], key: GridKey) -> Image:
    on = Grid.from_key(key)
    return _frozen(make(on), on.affine)


@cache
def _stored(name: str) -> Image:
    """A file's bytes as they are stored: labels, or fractions of `FULL_SCALE`."""
    image: Any = nib.Nifti1Image.from_bytes(igzip.decompress(path(name).read_bytes()))
    return _frozen(image.dataobj.get_unscaled(), image.affine)


def _frozen(data: Array, affine: Array) -> Image:
    data = np.ascontiguousarray(data)
    data.flags.writeable = affine.flags.writeable = False
    return Image(data, affine)
