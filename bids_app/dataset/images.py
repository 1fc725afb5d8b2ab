"""The one loader that every user's image passes through."""

import math
import zlib
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from bids_app.core.errors import Refusal
from bids_app.core.images import Array, Image

MAX_VOXELS = 512**3
MAX_VALUES = 1_500_000_000
SPACING_MM = (0.1, 15.0)
_UNREADABLE = (OSError, EOFError, ValueError, zlib.error, ImageFileError, HeaderDataError)
_MILLIMETRES = {1: 1000.0, 3: 0.001}


def open_image(path: Path) -> Any:
    """Open an image and check its header, without reading its voxels."""
    if path.is_symlink() and not path.exists():
        raise Refusal(f"{path}: a link to a file that is not there. Fetch it (datalad get).")
    try:
        image: Any = nib.load(path, keep_file_open=True)
    except _UNREADABLE as error:
        raise Refusal(f"{path}: not a readable image ({error}). Convert it again.") from error
    shape = tuple(map(int, image.shape))
    if len(shape) < 3 or min(shape[:3]) < 2 or math.prod(shape[4:]) > 1 or 0 in shape:
        raise Refusal(f"{path}: expected a 3D or 4D image, and found the shape {shape}.")
    if math.prod(shape[:3]) > MAX_VOXELS or math.prod(shape) > MAX_VALUES:
        raise Refusal(
            f"{path}: the header claims the shape {shape}, past the limit of {MAX_VOXELS:,} voxels "
            f"a volume and {MAX_VALUES:,} values in all. Mend the header, or crop the image."
        )
    if image.get_data_dtype().kind not in "iuf":
        raise Refusal(f"{path}: holds colour or complex values. Convert the magnitude image.")
    _world(image, path)
    return image


def count_frames(path: Path) -> int:
    return math.prod(open_image(path).shape[3:])


def load_image(path: Path, frames: slice = slice(None)) -> Image:
    """Read float32 values, with axes turned as near to RAS as they go; infinities become NaN.

    One frame gives a 3D image. `frames` reads only part of a 4D file.
    """
    image = open_image(path)
    try:
        stored = image.dataobj[:, :, :, frames] if image.ndim > 3 else image.dataobj
        data = np.asarray(stored, dtype=np.float32)
    except _UNREADABLE as error:
        raise Refusal(f"{path}: truncated or damaged ({error}). Copy it again.") from error
    data = data.reshape(*data.shape[:3], -1, order="A")
    affine = _world(image, path)
    turn = nib.io_orientation(affine)
    affine = affine @ nib.orientations.inv_ornt_aff(turn, data.shape[:3])
    data = np.array(nib.apply_orientation(data, turn), order="C")
    data[np.isinf(data)] = np.nan
    if not (np.nanmax(data, initial=0) or np.nanmin(data, initial=0)):
        raise Refusal(f"{path}: every voxel is zero or missing. Convert it again.")
    return Image(data[..., 0] if data.shape[3] == 1 else data, affine)


def stored_affine(path: Path) -> Array:
    """Voxel to world for the axes as they are stored, which is what b-vectors refer to."""
    return _world(open_image(path), path)


def _world(image: Any, path: Path) -> Array:
    affine = np.array(image.affine, dtype=float)
    if isinstance(image, nib.Nifti1Pair):
        _check_handedness(image, path)
        affine[:3] *= _MILLIMETRES.get(int(image.header["xyzt_units"]) % 8, 1.0)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    usable = np.isfinite(affine).all() and abs(np.linalg.det(affine)) > 0.1 * spacing.prod()
    if not usable or spacing.min() < SPACING_MM[0] or spacing.max() > SPACING_MM[1]:
        raise Refusal(
            f"{path}: the header's orientation is degenerate, or its voxels ({spacing.round(3)} "
            f"mm) are outside {SPACING_MM[0]} to {SPACING_MM[1]} mm. Convert it again."
        )
    return affine


def _check_handedness(image: Any, path: Path) -> None:
    try:
        forms = [image.get_qform(coded=True)[0], image.get_sform(coded=True)[0]]
    except _UNREADABLE as error:
        raise Refusal(f"{path}: the header's orientation is damaged ({error}).") from error
    signs = {np.sign(np.linalg.det(form)) for form in forms if form is not None}
    if len(signs) != 1:
        cause = "qform and sform are mirror images" if signs else "header has no orientation"
        raise Refusal(
            f"{path}: the {cause}, so left and right cannot be known. Convert it again from DICOM."
        )
