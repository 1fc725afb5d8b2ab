"""The names of tissues and regions, and the label that each region has."""

TISSUES = ("grey", "white", "csf", "skull", "scalp", "air")
UNPAIRED = ("midbrain", "pons", "medulla", "third_ventricle", "fourth_ventricle")
PAIRED = (
    "superior_cerebellar_peduncle",
    "anterior_putamen",
    "posterior_putamen",
    "caudate",
    "pallidum",
    "accumbens",
    "thalamus",
    "ventral_diencephalon",
    "hippocampus",
    "amygdala",
    "lateral_ventricle",
    "cerebellar_white_matter",
    "cerebellar_cortex",
    "cerebral_white_matter",
    "precentral",
    "insula",
    "occipital",
    "other_cortex",
)
REGIONS: dict[int, tuple[str, str]] = dict(
    enumerate(
        [(name, "both") for name in UNPAIRED] + [(name, side) for name in PAIRED for side in "LR"],
        start=1,
    )
)

_PUTAMEN = ("anterior_putamen", "posterior_putamen")
_STRIATUM = (*_PUTAMEN, "caudate", "accumbens")
_BRAINSTEM = ("midbrain", "pons", "medulla", "superior_cerebellar_peduncle")
_CEREBELLUM = ("cerebellar_white_matter", "cerebellar_cortex")
COMPOSITES: dict[str, tuple[str, ...]] = {
    "putamen": _PUTAMEN,
    "striatum": _STRIATUM,
    "brainstem": _BRAINSTEM,
    "cerebellum": _CEREBELLUM,
    "motor_network": (*_CEREBELLUM, *_BRAINSTEM, *_STRIATUM, "pallidum"),
}


def parts(region: str) -> tuple[str, ...]:
    """The regions that make up a composite, or else the region itself."""
    return COMPOSITES.get(region, (region,))
