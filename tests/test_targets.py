"""Part of the suite again, compiled in other ways."""

import os
import subprocess
import sys

import pytest
from support import ROOT

SAMPLE = (
    "engine/test_hard_cases.py",
    "engine/test_nist.py",
    "engine/test_reproducible.py",
    "inputs/test_inputs.py",
)


@pytest.mark.parametrize("setting", ["NUMBA_CPU_NAME=generic", "NUMBA_BOUNDSCHECK=1"])
def test_the_core_passes_under(setting):
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *SAMPLE]
    environment = os.environ | dict([setting.split("=")])
    done = subprocess.run(
        command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:]
