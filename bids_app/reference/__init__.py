"""The packaged template, tissue priors and atlases, in MNI152NLin2009aSym.

Everything is cached and read-only, with RAS axes. All but AAL is symmetric about x = 0.
"""

from bids_app.reference.grids import grid, head_grid
from bids_app.reference.names import COMPOSITES, TISSUES, parts
from bids_app.reference.packaged import (
    aal,
    brain,
    displacement,
    head,
    intracranial,
    regions,
    tissues,
)

__all__ = [
    "COMPOSITES",
    "TISSUES",
    "aal",
    "brain",
    "displacement",
    "grid",
    "head",
    "head_grid",
    "intracranial",
    "parts",
    "regions",
    "tissues",
]
