"""Every speed benchmark as one table, each module in a process of its own."""

import argparse
import os
import subprocess
import sys

from tests.benchmarks.timing import show

SPEED = ("participant_level", "group_level", "multiple_kernel", "learners", "sampler", "diffusion")
ON_REAL_SCANS = ("placement", "anatomy_speed")

parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
parser.add_argument("modules", nargs="*", help=f"default: {' '.join(SPEED + ON_REAL_SCANS)}")
parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="1 is the papers' size")
given = parser.parse_args()

show([])
for scale in given.scales:
    for name in given.modules or SPEED + ON_REAL_SCANS * ("PARKDX_TEST_DATA" in os.environ):
        module = ["-m", f"tests.benchmarks.{name}", "--scale", str(scale), "--no-header"]
        peer = ["--peer"] if (name, scale) == ("anatomy_speed", 1) else []
        subprocess.run([sys.executable, *module, *peer], check=True)
