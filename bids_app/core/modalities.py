"""The one table of modalities. It names code without importing it."""

from dataclasses import dataclass, field
from typing import NamedTuple


class MapKind(NamedTuple):
    """An image in the template, whose voxels recipes can use.

    spacing: its grid's, in mm. template: the module that builds a study's own, and remakes it
    there. fill: the function that fills its missing voxels, if it can have any.
    """

    spacing: float
    components: tuple[str, ...]
    template: str = ""
    fill: str = ""


@dataclass(frozen=True)
class Modality:
    """All that the rest of parkdx knows of a kind of scan. Its key is its output folder.

    pipelines: the `find` and `measure` functions of each way in; see `core.extraction`.
    measures: the main ones, by which a new patient is judged to be like the training people.
    further_measures: others that a recipe may name, even in a cohort that lacks them.
    limits: the least and greatest possible value of a measure, and its unit.
    sentences: for the methods paragraph, by how the source's name begins.
    queries: its names in a filter file, besides its key. in_bids: whether BIDS has the folder.
    by_tracer: each tracer is a channel of its own.
    """

    title: str
    pipelines: tuple[tuple[str, str], ...]
    measures: tuple[str, ...]
    further_measures: tuple[str, ...] = ()
    maps: dict[str, MapKind] = field(default_factory=dict)
    sentences: dict[str, str] = field(default_factory=dict)
    limits: dict[str, tuple[float, float, str]] = field(default_factory=dict)
    citation: str = ""
    queries: tuple[str, ...] = ()
    in_bids: bool = True
    by_tracer: bool = False


def _emission(title: str, in_bids: bool = True) -> Modality:
    imax = MapKind(
        2.0, ("uptake",), "features.uptake_template", "features.uptake_maps:fill_missing"
    )
    return Modality(
        title,
        (("dataset.nuclear:find", "features.nuclear:measure"),),
        ("sbr", "mean"),
        ("putamen_caudate_ratio",),
        {"imax": imax},
        {"": f"{title} images were fitted affinely to the template, and scaled to their peak."},
        limits={"sbr": (-1, 50, "")},
        in_bids=in_bids,
        by_tracer=True,
    )


#: Measured in this order, so those that segment the brain come before those that use that.
MODALITIES = {
    "anat": Modality(
        "T1w",
        (
            ("dataset.volumes:find", "features.volumes:measure"),
            ("dataset.anatomy:find", "features.anatomy:measure"),
        ),
        ("volume",),
        ("midsagittal_area",),
        {
            "momentum": MapKind(3.0, ("grey", "white"), "features.shape_template"),
            "jacobian": MapKind(3.0, ("jacobian",), "features.shape_template"),
            "modulated": MapKind(3.0, ("grey", "white"), "features.shape_template"),
        },
        {"parkdx": "T1w images were segmented, and registered by geodesic shooting."},
        limits={"volume": (0, 3_000_000, "mm3"), "midsagittal_area": (0, 30_000, "mm2")},
        queries=("t1w",),
    ),
    "pet": _emission("PET"),
    "spect": _emission("SPECT", in_bids=False),
    "dwi": Modality(
        "DWI",
        (("dataset.diffusion:find", "features.diffusion:measure"),),
        ("fa", "md"),
        ("ad", "rd"),
        sentences={"": "Diffusion tensor measures were averaged over the tissue of each region."},
        limits={"fa": (0, 1, ""), **dict.fromkeys(("md", "ad", "rd"), (0, 0.005, "mm2/s"))},
        citation="Garyfallidis E, et al. Front. Neuroinform. 2014;8:8 (DIPY).",
    ),
}
MAIN_MEASURES = tuple(name for entry in MODALITIES.values() for name in entry.measures)
LIMITS = {name: span for entry in MODALITIES.values() for name, span in entry.limits.items()}
MAP_KINDS = {name: kind for entry in MODALITIES.values() for name, kind in entry.maps.items()}


def datatype_of(channel: str) -> str:
    """A channel is a modality's key, followed by "-" and the tracer if it has one."""
    return channel.partition("-")[0]
