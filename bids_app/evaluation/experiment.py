"""One procedure on one contrast's people: its folds, its seeds and its data."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial

import numpy as np

from bids_app.core.files import seed_from
from bids_app.core.images import Array
from bids_app.core.labels import Contrast
from bids_app.evaluation.blocks import Block, Data
from bids_app.evaluation.cohort import HEAD_SIZE, PARTICIPANTS, Cohort
from bids_app.evaluation.procedure import Procedure
from bids_app.evaluation.spans import Span
from bids_app.evaluation.splits import Fold, Validation
from bids_app.evaluation.voxels import VoxelRegion

Stores = dict[str, str]


@dataclass(frozen=True)
class Experiment:
    """One procedure on one contrast's people.

    members: the cohort's rows that are classified. references: further controls to learn from.
    stores: the file of each block's voxels. fold_stores: the same for each fold, when each has a
    study template of its own.
    """

    contrast: Contrast
    blocks: tuple[Block, ...]
    procedure: Procedure
    validation: Validation
    members: tuple[int, ...]
    references: tuple[int, ...] = ()
    covariates: tuple[str, ...] = ()
    seed: int = 0
    stores: Stores = field(default_factory=dict)
    fold_stores: tuple[Stores, ...] = ()

    @property
    def rows(self) -> Array:
        return np.array([*self.members, *self.references], int)

    @property
    def sentences(self) -> list[str]:
        """How the methods paragraph tells of each step."""
        named = [
            "head size" if name == HEAD_SIZE else name.split("\t")[0] for name in self.covariates
        ]
        nuisances = " and ".join(filter(None, (", ".join(named), "scanner")))
        return [s.part.sentence.replace("{nuisances}", nuisances) for s in self.procedure.steps]

    def classes_of(self, cohort: Cohort) -> Array:
        return np.array(self.contrast.codes(cohort.labels[list(self.members)].tolist()))

    def sites_of(self, cohort: Cohort) -> Array:
        """Each member's scanner, in the first channel that they have."""
        sites = np.full(len(self.members), "")
        for channel in dict.fromkeys(b.channel for b in self.blocks if b.channel != PARTICIPANTS):
            sites = np.where(sites == "", cohort.scanner(channel)[list(self.members)], sites)
        return sites

    def folds(self, cohort: Cohort, y: Array | None = None, permutation: int = 0) -> list[Fold]:
        y = self.classes_of(cohort) if y is None else y
        return self.validation.split(y, self.sites_of(cohort), self.seed_for("split", permutation))

    def seed_for(self, *purpose: object) -> int:
        return seed_from(self.seed, self.contrast.name, *purpose)

    def data(self, cohort: Cohort, stores: Stores | None = None) -> Data:
        stores, rows = self.stores if stores is None else stores, self.rows
        spans = {}
        for block in self.blocks:
            if block.voxels:
                present = tuple(block.present(cohort)[rows, 0])
                spans[block] = _spans(stores[block.store], tuple(rows), present)(block.voxels)
        coordinates = {block: span.coordinates for block, span in spans.items()}
        data = Data.of(cohort, rows, self.blocks, coordinates, self.covariates)
        return replace(data, spans=spans)


@lru_cache(maxsize=3)
def _spans(
    path: str, rows: tuple[int, ...], present: tuple[bool, ...]
) -> Callable[[VoxelRegion], Span]:
    """The regions of one store for these people. Other people's are let go, being large."""
    return cache(partial(Span, path, rows=np.array(rows), present=np.array(present)))
