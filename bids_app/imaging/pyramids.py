"""The two sides of an affine fit, each smoothed once for every level that is asked for."""

from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine

from bids_app.core.images import Array, Image
from bids_app.imaging.resampling import resample
from bids_app.imaging.smoothing import coarsen


class Samples(NamedTuple):
    """A basis at one level: (n, 3) mm from its centre, (n,) weights and (n, channels) values."""

    points: Array
    weights: Array
    channels: Array


class Basis:
    """Maps whose mix models an image. Make it once, and use it for many fits.

    image: 3D, or 4D with a channel for each map. A free constant is always added to the mix, so
        one channel means correlation.
    weights: how much each place counts, from 0 to 1, on any grid. A mask will do. Time grows
        with the weighted volume.
    non_negative: no channel may be subtracted.
    density: samples to a level's FWHM, along each axis.
    """

    def __init__(
        self,
        image: Image,
        weights: Image | None = None,
        *,
        non_negative: bool = False,
        density: float = 1.5,
    ) -> None:
        self.image, self.non_negative, self._density = image, non_negative, density
        self._weights = None if weights is None else resample(weights, image.grid, fill=0.0)
        self._levels: dict[float, Samples] = {}
        ones = Image(np.ones(image.data.shape[:3], dtype=np.float32), image.affine)
        self.centre = centre_of_mass(self._weights or ones)

    def level(self, fwhm: float) -> Samples:
        if fwhm not in self._levels:
            spacing = fwhm / self._density
            maps, share = coarsen(self.image, fwhm, spacing)
            weights = _trust(share)
            if self._weights is not None:
                weights = weights * coarsen(self._weights, spacing, spacing)[0].data
            used = weights > 0.02 * weights.max()
            points = apply_affine(maps.affine, np.argwhere(used)) - self.centre
            channels = maps.data[used].reshape(len(points), -1)
            arrays = points, weights[used], channels
            self._levels[fwhm] = Samples(*(np.ascontiguousarray(a, dtype=float) for a in arrays))
        return self._levels[fwhm]

    def sample_volume(self, fwhm: float) -> float:
        return float(np.maximum(self.image.grid.spacing, fwhm / self._density).prod())


class Pyramid:
    """A 3D image to be fitted, for callers that fit it more than once.

    blur: the FWHM (mm) by which it is already smoother than the basis.
    """

    def __init__(self, image: Image, blur: float = 0.0) -> None:
        self.image, self._blur = image, blur
        self._levels: dict[float, Image] = {}

    def level(self, fwhm: float) -> Image:
        """Two channels: the smoothed values, and the trust that each deserves."""
        if fwhm not in self._levels:
            rest = max(fwhm**2 - self._blur**2, fwhm**2 / 4) ** 0.5
            values, share = coarsen(self.image, rest, rest / 3)
            both = np.stack([values.data, _trust(share)], axis=-1)
            self._levels[fwhm] = Image(both, values.affine)
        return self._levels[fwhm]


def centre_of_mass(image: Image) -> Array:
    """The world position of the mean of a 3D image's positive values."""
    mass = np.fmax(image.data, 0)
    profiles = [mass.sum(axis=others, dtype=float) for others in ((1, 2), (0, 2), (0, 1))]
    voxel = [np.average(np.arange(len(p)), weights=p + 1e-30) for p in profiles]
    return np.asarray(apply_affine(image.affine, voxel))


def _trust(share: Array) -> Array:
    """A kernel that hangs over missing voxels gives a one-sided mean: fade it out."""
    return np.clip((share / max(share.max(), 1e-6) - 0.7) / 0.28, 0, 1) ** 2
