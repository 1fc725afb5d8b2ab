"""Small files in the formats of FreeSurfer and SynthSeg."""

ASEG = {4: 7000.5, 12: 5000.0, 51: 5400.0, 10: 7800.0, 49: 7600.0, 14: 900.0, 16: 21000.0}
BRAINSTEM = {"Medulla": 4500.5, "Pons": 14000.25, "SCP": 260.0, "Midbrain": 5900.0}
SYNTHSEG_COLUMNS = (
    "total intracranial,left cerebral white matter,left putamen,right putamen,brain-stem,"
    "3rd ventricle,left ventral DC,ctx-lh-precentral"
)


def aseg_text(volumes=ASEG, version="cvs_version 7.4.1", etiv=1500000.0):
    head = "# Measure EstimatedTotalIntraCranialVol, eTIV, Estimated Total Intracranial Volume"
    rows = [f"{n} {label} 1 {v} name{label}" for n, (label, v) in enumerate(volumes.items(), 1)]
    return "\n".join(
        [
            f"# {version}",
            f"{head}, {etiv}, mm^3" if etiv else "#",
            f"# NRows {len(rows)} ",
            "# ColHeaders  Index SegId NVoxels Volume_mm3 StructName",
            *rows,
            "",
        ]
    )


def aparc_text(hemi, precentral=13000):
    return (
        f"# hemi {hemi}\n# ColHeaders StructName NumVert SurfArea GrayVol ThickAvg\n"
        f"precentral 1 2 {precentral} 2.5\ninsula 1 2 7000 3.0\n"
    )


def brainstem_text(stats=False):
    if not stats:
        return "".join(f"{name} {value}\n" for name, value in BRAINSTEM.items())
    rows = [f"  {n} {n} 0 {v} {name}\n" for n, (name, v) in enumerate(BRAINSTEM.items(), 1)]
    return "# Brainstem structure volumes\n" + "".join(rows)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_cohort(folder, count):
    """A subjects folder with everybody's stats files."""
    for number in range(count):
        home = folder / f"sub-{number:05d}/stats"
        write(home / "aseg.stats", aseg_text(etiv=1.4e6 + number))
        for side in ("lh", "rh"):
            write(home / f"{side}.aparc.stats", aparc_text(side))
