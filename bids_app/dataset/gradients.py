"""FSL's b-values and b-vectors, as the volumes to use and their directions in world space."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bids_app.core.errors import Refusal
from bids_app.core.images import Array
from bids_app.dataset.images import count_frames, stored_affine
from bids_app.dataset.text import read_text

B0_THRESHOLD = 50.0
PREFERRED_B = (500.0, 1600.0)
MAX_BYTES = 1_000_000
_SHELL_WIDTH = 100.0
_WORST_CONDITION = 20.0


class Gradients(NamedTuple):
    """frames: the volumes to use. bvals: theirs, 0 if unweighted. directions: (n, 3), RAS."""

    frames: Array
    bvals: Array
    directions: Array
    notes: list[str]


def read_gradients(image: Path, bval: Path | None, bvec: Path | None) -> Gradients:
    """Check the tables against the image, and choose the volumes for a tensor fit."""
    if not bval or not bvec:
        raise Refusal(f"{image}: has no .{'bvec' if bval else 'bval'} file. Convert it again.")
    count = count_frames(image)
    bvals, vectors = _numbers(bval, 1, count, image)[:, 0], _numbers(bvec, 3, count, image)
    if not (np.isfinite(bvals) & (bvals >= 0) & (bvals < 1e5)).all():
        raise Refusal(f"{bval}: expected b-values in s/mm2, from 0 to 100,000. Convert it again.")
    bvals = np.where(bvals <= B0_THRESHOLD, 0.0, bvals)
    vectors = np.where(bvals[:, None] > 0, vectors, 0.0)
    lengths = np.linalg.norm(vectors.clip(-9, 9), axis=1)
    if not (lengths <= 1.05).all():
        raise Refusal(f"{bvec}: has b-vectors that are missing or longer than 1. Convert it again.")
    notes = []
    directed = lengths > 0.05
    if traces := int(((bvals > 0) & ~directed).sum()):
        notes.append(f"{traces} weighted volumes have no direction (trace images): left out.")
    if (short := directed & (lengths < 0.95)).any():
        notes.append("Short b-vectors were taken to scale the b-value by their squared length.")
        bvals = np.where(short, bvals * lengths**2, bvals)
    directions = _to_world(vectors, stored_affine(image))
    if bvals.min() > 0:
        raise Refusal(f"{bval}: no b-value is {B0_THRESHOLD:g} or less. Add the b=0 volume.")
    frames = np.flatnonzero((bvals == 0) | _low_shells(bvals, directions, directed, bval))
    if higher := int(directed.sum() - directed[frames].sum()):
        notes.append(f"{higher} volumes above b = {bvals[frames].max():.0f} s/mm2 were left out.")
    return Gradients(frames, bvals[frames], directions[frames], notes)


def lacks_weighting(bval: Path | None) -> bool:
    """Whether fewer than six volumes are weighted. An unreadable table is refused later."""
    with suppress(Refusal):
        return bval is not None and bool((_table(bval) > B0_THRESHOLD).sum() < 6)
    return False


def _table(path: Path) -> Array:
    lines = read_text(path, MAX_BYTES).splitlines()
    try:
        return np.array([line.replace(",", " ").split() for line in lines if line.strip()], float)
    except ValueError as error:
        raise Refusal(f"{path}: not a table of numbers ({error}). Convert it again.") from error


def _numbers(path: Path, width: int, count: int, image: Path) -> Array:
    """(count, width), from rows or from columns."""
    table = _table(path)
    if table.shape not in ((width, count), (count, width)):
        raise Refusal(
            f"{path}: expected {width} x {count} numbers for the {count} volumes of {image.name}, "
            f"and found {' x '.join(map(str, table.shape))}. Convert them again, together."
        )
    return table.T if table.shape == (width, count) else table


def _to_world(vectors: Array, affine: Array) -> Array:
    """FSL's vectors lie along the stored axes, with the first reversed if they are right-handed."""
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    world = vectors * [-np.sign(np.linalg.det(axes)), 1, 1] @ axes.T
    return world / np.maximum(np.linalg.norm(world, axis=1, keepdims=True), 1e-12)


def _low_shells(bvals: Array, directions: Array, directed: Array, path: Path) -> Array:
    """The preferred shells, and as few higher ones as it takes to determine a tensor."""
    least, most = PREFERRED_B
    for limit in (most, *(np.unique(bvals[bvals > most]) + _SHELL_WIDTH)):
        chosen = directed & (bvals <= limit)
        if _spans_tensor(directions[chosen & (bvals >= least)]):
            return chosen
    raise Refusal(
        f"{path}: a tensor needs six well-spread directions at b = {least:g} s/mm2 or more, and "
        "this series lacks them. Leave it out with --bids-filter-file."
    )


def _spans_tensor(directions: Array) -> bool:
    if len(directions) < 6:
        return False
    sizes = np.linalg.svdvals((directions[:, :, None] * directions[:, None]).reshape(-1, 9))
    return bool(sizes[0] < _WORST_CONDITION * sizes[5])
