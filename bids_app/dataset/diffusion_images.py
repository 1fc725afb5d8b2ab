"""Read diffusion series, and upstream maps in whatever unit they were stored."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from bids_app.core.errors import Refusal
from bids_app.core.images import Array, Image
from bids_app.dataset.gradients import read_gradients
from bids_app.dataset.images import check_not_blank, count_frames, load_image, read_frames
from bids_app.features.tensors import TYPICAL_MD, Series, Tensors
from bids_app.imaging.boxes import cropped
from bids_app.imaging.masks import largest_body

_DIFFUSIVITY_UNITS = {"mm2/s": 1.0, "um2/ms": 1e-3, "1e-6 mm2/s": 1e-6, "m2/s": 1e6}
_FA_SCALES = {"0 to 1": 1.0, "0 to 1000": 1e-3, "0 to 10000": 1e-4}
_TYPICAL_FA = (0.07, 0.65)


def read_series(path: Path, bval: Path | None, bvec: Path | None, aligned: bool) -> Series:
    """Only the chosen volumes are kept in memory."""
    frames, bvals, directions, notes = read_gradients(path, bval, bvec)
    volumes = list(read_frames(path, frames))
    for volume in volumes:
        volume.data[np.isnan(volume.data)] = 0
    check_not_blank(np.array([volume.data.any() for volume in volumes], float), path)
    return Series(str(path), _without_padding(volumes), bvals, directions, aligned, notes)


def _without_padding(volumes: list[Image]) -> list[Image]:
    """Cut away empty slices round the scanned box, whose edge would not move with the head."""
    filled = np.logical_or.reduce([volume.data != 0 for volume in volumes[:3]])
    boxes = ndimage.find_objects(filled.astype(np.uint8))
    if not boxes or filled[boxes[0]].mean() < 0.7:  # less is a brain mask, not padding
        return volumes
    return [cropped(volume, boxes[0]) for volume in volumes]


def check_maps(paths: dict[str, Path]) -> None:
    if "md" not in paths and not (
        "ad" in paths and ("rd" in paths or {"l2", "l3"} <= paths.keys())
    ):
        raise Refusal(
            f"{paths['fa']}: has no MD map beside it, without which CSF cannot be told from "
            "tissue. Add the MD map, or the eigenvalues."
        )
    for path in paths.values():
        if count_frames(path) > 1:
            raise Refusal(f"{path}: has several volumes, where a scalar map has one. Replace it.")


def read_maps(paths: dict[str, Path], standard: bool, method: dict[str, str]) -> Tensors:
    """FA from 0 to 1 and diffusivities in mm2/s, with those that follow from the rest."""
    check_maps(paths)
    images = {kind: load_image(path) for kind, path in paths.items()}
    grid = images["fa"].grid
    for kind, image in images.items():
        if image.grid.shape != grid.shape or not np.allclose(image.affine, grid.affine, atol=0.01):
            raise Refusal(
                f"{paths[kind]}: is not on the grid of {paths['fa'].name}. Fit them again."
            )
    brain = _brain(images.get("md") or images["ad"], paths["fa"])
    values, notes = {}, []
    for kind, image in images.items():
        unit, factor = _unit(kind, image.data[brain], paths[kind])
        values[kind] = np.where(brain, image.data * np.float32(factor), np.float32(0))
        if factor != 1:
            notes.append(f"{paths[kind].name} was converted from {unit}.")
    maps = {kind: Image(data, grid.affine) for kind, data in _completed(values).items()}
    return Tensors(maps, standard, method, notes=notes)


def _brain(diffusivity: Image, path: Path) -> Array:
    """Maps fitted without a mask have noise round the head, which hardly seems to diffuse."""
    positive = diffusivity.data > 0
    if positive.any():
        least = 0.25 * np.percentile(diffusivity.data[positive], 75)
        brain = largest_body(diffusivity.data > least, diffusivity.grid) & positive
        if brain.any():
            return np.asarray(brain)
    raise Refusal(f"{path}: no brain was found in the diffusivity map beside it. Fit them again.")


def _unit(kind: str, values: Array, path: Path) -> tuple[str, float]:
    """The one known unit in which the brain's median is plausible."""
    units, (low, high) = (
        (_FA_SCALES, _TYPICAL_FA) if kind == "fa" else (_DIFFUSIVITY_UNITS, TYPICAL_MD)
    )
    median, top = np.percentile(np.nan_to_num(values), [50, 99])
    for unit, factor in units.items():
        if low < median * factor < high and (kind != "fa" or 0.4 < top * factor < 1.25):
            return unit, factor
    raise Refusal(
        f"{path}: the brain's median of {median:.3g} is no {kind.upper()} in any known unit "
        f"({', '.join(units)}). Check the b-values of the fit, or convert the map."
    )


def _completed(values: dict[str, Array]) -> dict[str, Array]:
    """MD = (AD + 2 RD) / 3, and RD is the mean of the two lesser eigenvalues."""
    if "rd" not in values and {"l2", "l3"} <= values.keys():
        values["rd"] = (values["l2"] + values["l3"]) / 2
    if "md" not in values:
        values["md"] = np.maximum((values["ad"] + 2 * values["rd"]) / 3, 0)
    if "ad" in values:
        values.setdefault("rd", (3 * values["md"] - values["ad"]) / 2)
    if "rd" in values:
        values.setdefault("ad", 3 * values["md"] - 2 * values["rd"])
    values["fa"] = values["fa"].clip(0, 1)
    return {kind: values[kind] for kind in ("fa", "md", "ad", "rd") if kind in values}
