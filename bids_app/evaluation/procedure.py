"""Preparers and a learner: fitted to training rows, and then the one way to predict."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from bids_app.core.images import Array
from bids_app.evaluation.blocks import Data
from bids_app.evaluation.parts import PARTS, Part
from bids_app.evaluation.preparer import Preparer, Training


@dataclass(frozen=True)
class Step:
    """A part from the table, with the recipe's options."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def part(self) -> Part:
        return PARTS[self.name]

    def build(self, **context: Any) -> Any:
        """A new estimator, given whatever of the `context` its constructor takes."""
        taken = {key: value for key, value in context.items() if key in parameters(self.name)}
        return self.part.load()(**{**taken, **self.part.options, **self.options})


@cache
def parameters(name: str) -> tuple[str, ...]:
    return tuple(PARTS[name].load()().get_params())


@dataclass(frozen=True, eq=False)
class Fitted:
    preparers: list[Preparer]
    learner: Any

    def prepare(self, data: Data) -> Data:
        for preparer in self.preparers:
            data = preparer.transform(data)
        return data

    def predict(self, X: Array) -> tuple[Array, Array | None]:
        """Prepared rows' (n, k) probabilities, and their sets if the learner gives any."""
        sets = self.learner.predict_set(X) if hasattr(self.learner, "predict_set") else None
        return self.learner.predict_proba(X), sets


@dataclass(frozen=True)
class Procedure:
    preparers: tuple[Step, ...]
    learner: Step

    @property
    def steps(self) -> tuple[Step, ...]:
        return (*self.preparers, self.learner)

    @property
    def takes_gaps(self) -> bool:
        return any(step.part.takes_gaps for step in self.steps)

    @property
    def uses_controls(self) -> bool:
        return any(step.part.uses_controls for step in self.steps)

    @property
    def needs_controls(self) -> bool:
        return any(step.part.needs_controls for step in self.steps)

    def fit(self, data: Data, training: Training, seed: int) -> tuple[Fitted, Data]:
        """The fitted parts, and every row of `data` as they prepare it."""
        preparers = []
        for step in self.preparers:
            preparers.append(step.build())
            data = preparers[-1].fit_transform(data, training)
        kinds = [block.store or block.channel for block in data.blocks]
        modalities = list(dict.fromkeys(kinds))
        learner = self.learner.build(
            random_state=seed,
            groups=data.groups.tolist(),
            modalities=[modalities.index(kind) for kind in kinds],
            rotated=[block.voxels is not None for block in data.blocks],
        )
        learner.fit(np.ascontiguousarray(data.X[training.rows]), training.y)
        return Fitted(preparers, learner), data

    def with_learner(self, **options: Any) -> "Procedure":
        learner = replace(self.learner, options={**self.learner.options, **options})
        return replace(self, learner=learner)

    def findings(self, fitted: Fitted) -> dict[str, Any]:
        """What a fit chose and how it went, for the report."""
        estimators = zip(self.steps, (*fitted.preparers, fitted.learner), strict=True)
        found = {
            name: getattr(estimator, f"{name}_")
            for step, estimator in estimators
            for name in step.part.reported
            if getattr(estimator, f"{name}_", None) is not None
        }
        return {"settings": getattr(fitted.learner, "best_params_", {}), **found}
