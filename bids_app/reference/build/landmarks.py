"""Cut the structures into our regions, at landmarks read from the template's T1w.

Points are world millimetres: (y, z) on the midline, or (x, y, z) on the right.
"""

import numpy as np

from bids_app.core.images import Array
from bids_app.reference.build.shapes import largest
from bids_app.reference.build.sources import coordinates
from bids_app.reference.build.structures import NAMES
from bids_app.reference.names import REGIONS

Point = tuple[float, float]

ANTERIOR_COMMISSURE = (2.5, -4.5)
POSTERIOR_COMMISSURE = (-26.0, -2.5)
SUPERIOR_PONTINE_NOTCH = (-26.0, -21.5)
INFERIOR_PONTINE_NOTCH = (-33.0, -46.5)
TECTUM_LOWER_EDGE = (-38.0, -14.0)
MAMMILLARY_BODY_TOP = (-10.5, -9.5)
CEREBRAL_PEDUNCLE_SIDE_X = 19.5
# The superior cerebellar peduncle's axis: from beneath the inferior colliculus to the cerebellum.
PEDUNCLE_AXIS = ((4.5, -36.0, -20.0), (7.5, -47.0, -30.0))
PEDUNCLE_RADIUS = 3.2


def label_regions(structures: Array) -> Array:
    """The packaged labels. The plane x = 0 is in neither hemisphere, so has no paired region."""
    x, y, _ = coordinates()
    masks = {name: structures == number for number, name in enumerate(NAMES)}
    masks["anterior_putamen"] = masks["putamen"] & (y >= ANTERIOR_COMMISSURE[0])
    masks["posterior_putamen"] = masks["putamen"] & (y < ANTERIOR_COMMISSURE[0])
    masks |= _brainstem(masks)
    sides = {"both": True, "L": x < 0, "R": x > 0}
    labels = np.zeros(structures.shape, np.uint8)
    for label, (region, side) in REGIONS.items():
        labels[masks[region] & sides[side]] = label
    return labels


def _brainstem(masks: dict[str, Array]) -> dict[str, Array]:
    """FreeSurfer's Brain-Stem stops half-way up the midbrain; the rest is in its VentralDC."""
    x, y, z = coordinates()
    peduncle = _near_peduncle() & (masks["brainstem"] | masks["cerebellar_white_matter"])
    stem = (masks["brainstem"] | masks["ventral_diencephalon"]) & ~peduncle
    # In front of the notch, the top of the pons is level.
    upper_cut = _plane(SUPERIOR_PONTINE_NOTCH, TECTUM_LOWER_EDGE)
    above_pons = z > np.maximum(upper_cut, SUPERIOR_PONTINE_NOTCH[1])
    above_medulla = z > _plane(SUPERIOR_PONTINE_NOTCH, TECTUM_LOWER_EDGE, INFERIOR_PONTINE_NOTCH)
    below_diencephalon = (
        (z <= _plane(POSTERIOR_COMMISSURE, MAMMILLARY_BODY_TOP))
        & (y < MAMMILLARY_BODY_TOP[0])
        & (abs(x) < CEREBRAL_PEDUNCLE_SIDE_X)
    )
    midbrain = largest(stem & above_pons & below_diencephalon)
    return {
        "midbrain": midbrain,
        "pons": largest(stem & ~above_pons & above_medulla),
        "medulla": largest(stem & ~above_pons & ~above_medulla),
        "superior_cerebellar_peduncle": peduncle,
        "ventral_diencephalon": masks["ventral_diencephalon"] & above_pons & ~midbrain,
        "cerebellar_white_matter": masks["cerebellar_white_matter"] & ~peduncle,
    }


def _plane(first: Point, second: Point, through: Point | None = None) -> Array:
    """The height of the plane across two midline points, or of its parallel through a third."""
    run, rise = np.subtract(second, first)
    y, z = through or first
    return z + (coordinates()[1] - y) * rise / run


def _near_peduncle() -> Array:
    x, y, z = coordinates()
    start, end = np.array(PEDUNCLE_AXIS)
    offsets = [abs(x) - start[0], y - start[1], z - start[2]]
    length = np.linalg.norm(end - start)
    along = sum(o * d for o, d in zip(offsets, (end - start) / length, strict=True))
    across_squared = sum(o**2 for o in offsets) - along**2
    return np.asarray((along >= 0) & (along <= length) & (across_squared <= PEDUNCLE_RADIUS**2))
