"""Rebuild every packaged image and table from its published sources."""

import argparse
from pathlib import Path

from bids_app.core.errors import Refusal
from bids_app.core.images import Array
from bids_app.reference import packaged
from bids_app.reference.build import files, head, landmarks, registration, sources, structures
from bids_app.reference.build.files import FREESURFER, ICBM, ICBM_HEAD


def build(wheels: Path) -> None:
    sources.check(wheels)
    brain, grey, white = map(sources.icbm, ("t1", "gm", "wm"))
    asymmetric = sources.asymmetric_head(wheels)
    build_head(brain, grey, white, asymmetric)
    build_regions(brain, grey, white, sources.freesurfer_labels(wheels))
    to_asymmetric = registration.fit(brain, asymmetric * (brain > 0), 2.0, [30, 25])
    field = registration.condensed(to_asymmetric, sigma=1)
    files.write_displacement("MNI152NLin2009cAsym", field, ICBM, ICBM_HEAD)
    files.copy_aal()
    files.describe_template()


def build_head(brain: Array, grey: Array, white: Array, asymmetric: Array) -> None:
    outline = head.head_outline(asymmetric)
    whole = head.whole_head(brain, asymmetric, outline)
    inside = head.intracranial_space(brain, whole, outline)
    files.write_fraction(packaged.HEAD, whole, "The whole-head T1w.", ICBM, ICBM_HEAD)
    files.write_fraction(packaged.INTRACRANIAL, inside, "The inside of the skull.", ICBM, ICBM_HEAD)
    files.write_brain_mask(brain > 0)
    files.write_priors(head.tissue_priors(whole, grey, white, inside, outline))


def build_regions(brain: Array, grey: Array, white: Array, freesurfer: Array) -> None:
    labels = structures.merged(freesurfer)
    field = registration.fit(brain, structures.painted(labels, brain > 0), 1.5, [30, 30, 15])
    fitted = structures.refined(registration.warped_labels(labels, field), brain, grey, white)
    files.write_regions(landmarks.label_regions(fitted))
    # The fit's fine detail is that of FreeSurfer's own average; its broad shape is the space's.
    broad = registration.condensed(field, sigma=8)
    files.write_displacement("MNI152NLin6Asym", broad, FREESURFER, ICBM)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bids_app.reference.build", description=__doc__)
    parser.add_argument(
        "wheels", nargs="?", type=Path, default=Path("build"), help="holds the two source wheels"
    )
    try:
        build(parser.parse_args().wheels)
    except Refusal as refusal:
        parser.exit(refusal.code, f"{refusal}\n")


if __name__ == "__main__":
    main()
