"""What each disease does, as factors on a healthy value at typical severity.

The regions and directions are the literature's. The sizes are round numbers of our own.
"""

Factors = dict[str, float]

_NIGRAL_LOSS = {"posterior_putamen": 0.3, "anterior_putamen": 0.5, "caudate": 0.72}
_MSA_P_VOLUME = {"posterior_putamen": 0.7, "anterior_putamen": 0.84, "pallidum": 0.9}

PATTERNS: dict[str, dict[str, Factors]] = {
    "HC": {},
    "PD": {
        "volume": {"midbrain": 0.98, "posterior_putamen": 0.97},
        "transporter": _NIGRAL_LOSS,
        "receptor": {"posterior_putamen": 1.06, "anterior_putamen": 1.03},
        "fa": {"midbrain": 0.97},
    },
    "MSA-P": {
        "volume": _MSA_P_VOLUME
        | {"pons": 0.88, "cerebellar_white_matter": 0.88, "cerebellar_cortex": 0.94},
        "transporter": _NIGRAL_LOSS | {"anterior_putamen": 0.45, "caudate": 0.6},
        "receptor": {"posterior_putamen": 0.62, "anterior_putamen": 0.78, "caudate": 0.9},
        "fa": {"pons": 0.94, "cerebellar_white_matter": 0.93},
        "md": {"posterior_putamen": 1.18, "anterior_putamen": 1.08, "pons": 1.04},
    },
    "MSA-C": {
        "volume": {
            "pons": 0.66,
            "medulla": 0.88,
            "midbrain": 0.93,
            "cerebellar_white_matter": 0.66,
            "cerebellar_cortex": 0.85,
            "posterior_putamen": 0.9,
            "fourth_ventricle": 1.3,
        },
        "transporter": {"posterior_putamen": 0.62, "anterior_putamen": 0.72, "caudate": 0.8},
        "receptor": {"posterior_putamen": 0.82, "anterior_putamen": 0.9},
        "fa": {"pons": 0.82, "cerebellar_white_matter": 0.78},
        "md": {"pons": 1.15, "cerebellar_white_matter": 1.2, "posterior_putamen": 1.06},
    },
    "PSP": {
        "volume": {
            "midbrain": 0.72,
            "superior_cerebellar_peduncle": 0.72,
            "pons": 0.92,
            "pallidum": 0.8,
            "thalamus": 0.9,
            "anterior_putamen": 0.9,
            "posterior_putamen": 0.9,
            "caudate": 0.92,
            "precentral": 0.93,
            "third_ventricle": 1.5,
        },
        "transporter": {"posterior_putamen": 0.3, "anterior_putamen": 0.36, "caudate": 0.42},
        "receptor": {
            "posterior_putamen": 0.82,
            "anterior_putamen": 0.78,
            "caudate": 0.72,
            "thalamus": 0.7,
        },
        "fa": {"superior_cerebellar_peduncle": 0.78, "midbrain": 0.88},
        "md": {"superior_cerebellar_peduncle": 1.2, "midbrain": 1.1, "pallidum": 1.08},
    },
}

# Factors for each decade past 60.
AGEING: dict[str, Factors] = {
    "volume": {"lateral_ventricle": 1.25, "third_ventricle": 1.15, "thalamus": 0.97}
    | dict.fromkeys(("other_cortex", "precentral", "cerebral_white_matter"), 0.98),
    "transporter": dict.fromkeys(_NIGRAL_LOSS, 0.94),
    "receptor": dict.fromkeys(_NIGRAL_LOSS, 0.94),
    "fa": {"cerebral_white_matter": 0.97},
    "md": {"cerebral_white_matter": 1.02},
}

# Between healthy people, the SD of the log: shared by all regions, and each region's own.
SPREAD = {
    "volume": (0.0, 0.04),
    "transporter": (0.13, 0.05),
    "receptor": (0.09, 0.05),
    "fa": (0.02, 0.03),
    "md": (0.015, 0.02),
}
VENTRICLE_SPREAD = 0.2

# Mean age, and mean UPDRS III.
CLINICAL = {"HC": (62, 0.5), "PD": (63, 21), "MSA-P": (63, 34), "MSA-C": (60, 30), "PSP": (68, 34)}
