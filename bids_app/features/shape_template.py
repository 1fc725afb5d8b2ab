"""A study's own average, and anyone's shape features relative to it.

A person is their participant-level maps: "tissues" (x, y, z, 2) and "velocity" (x, y, z, 3).
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from bids_app.core.images import Array, Grid, Image
from bids_app.features import shape
from bids_app.features.head_warp import Stage
from bids_app.features.shape import KNOTS, PENALTY, Target, as_image, channels_on, match
from bids_app.imaging.registration import Flow

Person = Mapping[str, Image]
_SHARPEN = (Stage(3.0, 3.0, (1,)),)
_REGISTER = (Stage(3.0, 3.0, (1, 1)), Stage(1.5, 3.0, (1, 1)))


def build(people: Sequence[Person]) -> Image:
    """The (x, y, z, 2) average of grey and white matter, in the group's average shape.

    Taking the mean from every velocity moves the template to the group's centre. Everyone is
    then matched to a first average, and averaged again. One person is in memory at a time.
    """
    centre = sum(channels_on(person["velocity"], KNOTS) for person in people) / len(people)

    def centred(person: Person, _: Image) -> Flow:
        return Flow(channels_on(person["velocity"], KNOTS) - centre, KNOTS, PENALTY)

    first = Target(_average(people, KNOTS, centred))

    def matched(person: Person, tissues: Image) -> Flow:
        return match(tissues, first, centred(person, tissues).velocity, _SHARPEN)

    return _average(people, people[0]["tissues"].grid, matched)


def register(person: Person, template: Image) -> dict[str, Image]:
    """The person's "momentum", "jacobian" and "modulated" maps against `template`."""
    tissues, target = person["tissues"], _target(template)
    flow = match(tissues, target, channels_on(person["velocity"], KNOTS), _REGISTER)
    return shape.shape_features(tissues, target, flow)


@lru_cache(maxsize=1)
def _target(template: Image) -> Target:
    return Target(template)


def _average(people: Sequence[Person], grid: Grid, flow: Callable[[Person, Image], Flow]) -> Image:
    """The Jacobian-weighted mean, which is the multinomial term's best template for the warps."""
    amounts: Array = np.zeros((2, *grid.shape))
    volume: Array = np.zeros(grid.shape)
    for person in people:
        tissues = person["tissues"]
        warp = flow(person, tissues).warp.on(grid)
        weight = warp.jacobian.clip(1e-3)
        amounts += weight * shape.warped(channels_on(tissues, grid), warp)
        volume += weight
    return as_image((amounts / volume).astype(np.float32), grid)
