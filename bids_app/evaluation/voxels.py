"""Images as rows of a memory-mapped store, and regions as its columns."""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from bids_app import reference
from bids_app.core.errors import Refusal
from bids_app.core.images import Array, Grid, Image
from bids_app.core.modalities import MAP_KINDS

BRAIN, UNLABELLED = "brain", "unlabelled"


def grid_of(kind: str) -> Grid:
    return reference.grid(MAP_KINDS[kind].spacing)


@cache
def aal_regions() -> tuple[str, ...]:
    """AAL's regions, with left and right merged."""
    return tuple(dict.fromkeys(region for region, _ in reference.aal().regions.values()))


@cache
def region_names() -> frozenset[str]:
    ours = {region for region, _ in reference.regions().regions.values()}
    return frozenset({BRAIN, UNLABELLED, *ours, *reference.COMPOSITES, *aal_regions()})


def region_mask(region: str, grid: Grid) -> Array:
    """A region's voxels. "a+b" is a union, and `UNLABELLED` the brain outside AAL's regions."""
    if "+" in region:
        return np.any([region_mask(part, grid) for part in region.split("+")], axis=0)
    if region in (BRAIN, UNLABELLED):
        labelled = reference.aal(grid).labels.data > 0
        brain = labelled | (reference.intracranial(grid).data > 0.5)
        return brain if region == BRAIN else brain & ~labelled
    atlas = reference.aal(grid) if region in aal_regions() else reference.regions(grid)
    return atlas.mask(*reference.parts(region))


@cache
def _stored_voxels(kind: str) -> tuple[Array, Array]:
    """The flat index and AAL region of each stored voxel. A region's voxels lie together."""
    grid = grid_of(kind)
    atlas = reference.aal(grid)
    merged = np.full(max(atlas.regions) + 1, len(aal_regions()))
    merged[list(atlas.regions)] = [aal_regions().index(r) for r, _ in atlas.regions.values()]
    inside = np.flatnonzero(region_mask(BRAIN, grid))
    regions = merged[atlas.labels.data.ravel()[inside]]
    order = np.argsort(regions, kind="stable")
    return inside[order], regions[order]


def store_width(kind: str) -> int:
    return len(_stored_voxels(kind)[0]) * len(MAP_KINDS[kind].components)


def to_vector(image: Image, kind: str) -> Array:
    """An image as a row of the store, each voxel's components side by side."""
    grid, components = grid_of(kind), len(MAP_KINDS[kind].components)
    fits = image.grid.shape == grid.shape and image.data.size == np.prod(grid.shape) * components
    if not fits or not np.allclose(image.affine, grid.affine, atol=1e-3):
        raise Refusal(f"not a {kind} map on parkdx's grid. Run the participant level again.")
    return image.data.reshape(-1, components).take(_stored_voxels(kind)[0], 0).astype("f4").ravel()


def to_image(vector: Array, kind: str) -> Image:
    """The inverse of `to_vector`, shaped (x, y, z, components), and zero outside the brain."""
    grid, components = grid_of(kind), len(MAP_KINDS[kind].components)
    data = np.zeros((np.prod(grid.shape), components), np.float32)
    data[_stored_voxels(kind)[0]] = vector.reshape(-1, components)
    return Image(data.reshape(*grid.shape, components), grid.affine)


def components_of(image: Image, kind: str) -> dict[str, Image]:
    """Each component of a map as a 3D image, by name."""
    data = image.data.reshape(*image.grid.shape, -1)
    return {
        name: Image(data[..., n], image.affine) for n, name in enumerate(MAP_KINDS[kind].components)
    }


@dataclass(frozen=True)
class VoxelRegion:
    """Every `stride`-th voxel along each axis of a region, in one kind of map."""

    kind: str
    region: str
    stride: int = 1

    @property
    def columns(self) -> Array:
        return _columns(self)


@cache
def _columns(voxels: VoxelRegion) -> Array:
    flat, aal = _stored_voxels(voxels.kind)
    grid, components = grid_of(voxels.kind), len(MAP_KINDS[voxels.kind].components)
    if voxels.region in aal_regions():
        inside = aal == aal_regions().index(voxels.region)
    else:
        inside = region_mask(voxels.region, grid).ravel()[flat]
    if voxels.stride > 1:
        inside &= ~np.any(np.array(np.unravel_index(flat, grid.shape)) % voxels.stride, axis=0)
    return (np.flatnonzero(inside)[:, None] * components + np.arange(components)).ravel()


@lru_cache(maxsize=8)
def open_store(path: str) -> Array:
    return np.asarray(np.load(path, mmap_mode="r"))
