import os
import sys

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = "1"

from pathlib import Path  # noqa: E402

import pytest  # noqa: E402

os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="session")
def real_data():
    """The folder of real scans and tables, which is not part of the project."""
    if not os.environ.get("PARKDX_TEST_DATA"):
        pytest.skip("PARKDX_TEST_DATA is not set")
    return Path(os.environ["PARKDX_TEST_DATA"])
