"""Native-space tissue maps from sMRIPrep, SPM, CAT12 and Clinica."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from bids_app.core.errors import Refusal
from bids_app.core.images import Image
from bids_app.dataset.images import load_image
from bids_app.dataset.layout import File, Person

# For each tool, in order of preference: a pattern for file stems, and its names for the classes.
_TOOLS = (
    ("smriprep", r"sub-.*_label-(\w+)_probseg", ("GM", "WM", "CSF")),
    ("cat12", r"p(\d)sub-.*_T1w", ("1", "2", "3")),
    ("cat12", r"p(\d)sub-.*_T1w", ("0",)),
    ("spm", r"c(\d)sub-.*_T1w", ("1", "2", "3")),
    ("clinica", r"sub-.*_segm-([a-z]+)_probability", ("graymatter", "whitematter", "csf")),
)
_SCAN_KEYS = ("ses", "task", "acq", "ce", "rec", "run", "echo", "part", "chunk")
_CAT12_CODES = np.array([2, 3, 1], np.float32)


def acquisition(file: File) -> dict[str, str]:
    """The entities that tell one T1w acquisition from another."""
    return {key: file.entities[key] for key in _SCAN_KEYS if key in file.entities}


@dataclass(frozen=True)
class TissueMaps:
    """Files of grey, white and CSF fractions, or CAT12's one file that codes all three."""

    tool: str
    files: tuple[File, ...]

    def read(self) -> Image:
        """(x, y, z, 3) fractions."""
        first, *others = images = [load_image(file.path) for file in self.files]
        for file, image in zip(self.files, images, strict=True):
            same = image.data.shape == first.data.shape and np.allclose(
                image.affine, first.affine, atol=1e-3
            )
            if image.data.ndim > 3 or not same:
                raise Refusal(
                    f"{file.path}: expected one volume, on the grid of {self.files[0].path.name}. "
                    f"Run {self.tool} again, or remove its tissue maps."
                )
        data = np.nan_to_num(np.stack([image.data for image in images], axis=-1), copy=False)
        if not others:
            return Image((1 - abs(data.clip(0, 3) - _CAT12_CODES)).clip(0), first.affine)
        if not 0.5 < data.max() < 1.1:
            raise Refusal(
                f"{self.files[0].path}: tissue fractions should reach 1, and these reach "
                f"{data.max():.3g}. Rescale the three maps, or remove them."
            )
        return Image(data.clip(0, 1), first.affine)


def find_tissue_maps(person: Person) -> list[TissueMaps]:
    """Every complete native-space set, the preferred tool first."""
    native = [file for file in person.files if file.is_image and "space" not in file.entities]
    found = []
    for tool, pattern, classes in _TOOLS:
        sets: dict[object, dict[str, File]] = defaultdict(dict)
        for file in native:
            if (match := re.fullmatch(pattern, file.stem)) and file.path.parent.name != "pet":
                rest = file.stem[: match.start(1)], file.stem[match.end(1) :]
                sets[file.path.parent, rest][match[1]] = file
        complete = (files for files in sets.values() if files.keys() >= set(classes))
        found += [TissueMaps(tool, tuple(files[name] for name in classes)) for files in complete]
    return found
