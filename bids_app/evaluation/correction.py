"""Correct each channel for age, sex, head size and its own scanners."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Self

import numpy as np

from bids_app.core.errors import Refusal
from bids_app.core.images import Array
from bids_app.evaluation.blocks import Data
from bids_app.evaluation.cohort import PARTICIPANTS
from bids_app.evaluation.preparer import Preparer, Training
from bids_app.learning.adjustment import CovariateAdjustment


class Correction(Preparer):
    """One `CovariateAdjustment` for each channel's columns, and one for each block of voxels."""

    def fit(self, data: Data, training: Training) -> Self:
        references = np.setdiff1d(training.controls, training.rows)
        rows = np.concatenate([training.rows, references])
        y = np.concatenate([training.y, np.full(len(references), -1)])
        self.adjustments_ = [
            CovariateAdjustment(bool(data.is_voxel[columns[0]]), "ignore").fit(
                data.X[np.ix_(rows, columns)],
                y,
                covariates=data.covariates[rows],
                scanner=data.scanners[channel][rows],
                is_control=data.controls[rows],
            )
            for channel, columns in _pieces(data)
        ]
        return self

    def transform(self, data: Data) -> Data:
        X = data.X.copy()
        for (channel, columns), adjustment in zip(_pieces(data), self.adjustments_, strict=True):
            X[:, columns] = adjustment.transform(
                X[:, columns], covariates=data.covariates, scanner=data.scanners[channel]
            )
        return data.with_values(X)

    def adopt(self, controls: Data) -> None:
        for (channel, columns), adjustment in zip(
            _pieces(controls), self.adjustments_, strict=True
        ):
            names = controls.scanners[channel]
            for name in sorted(set(names.tolist()) - {"", *adjustment.scanners_}):
                X, covariates = controls.X[names == name], controls.covariates[names == name]
                with suppress(Refusal):  # too few controls on either side: it stays uncorrected
                    adjustment.add_scanner(name, X[:, columns], covariates)


def _pieces(data: Data) -> Iterator[tuple[str, Array]]:
    for channel, columns in data.channel_columns.items():
        piece = np.where(data.is_voxel[columns], data.groups[columns], -1)
        for number in np.unique(piece) if channel != PARTICIPANTS else ():
            yield channel, columns[piece == number]
