"""A new process, up to its first p-value."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .job import Case, beat, job

FIRST_CALL = """
import numpy as np, manyfit as mf
rng = np.random.default_rng(0)
mf.ols(rng.normal(size=(1000, 20, 3)), rng.normal(size=(1000, 20))).pvalue
"""
ONE_KERNEL = """
import numba, scipy.special
@numba.njit(cache=True)
def add_one(x):
    return x + 1
add_one(1)
"""


@job("start-up cold", False)
@job("start-up warm", True)
def start_up(warm):
    folder = tempfile.TemporaryDirectory()

    def run(name, code, keep_cache):
        script = Path(folder.name, name)
        if not script.exists():
            script.write_text(code)
        cache = folder.name if keep_cache else tempfile.mkdtemp(dir=folder.name)
        subprocess.run(
            [sys.executable, script], env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True
        )

    floor = beat(
        "one cached kernel", lambda: run("floor.py", ONE_KERNEL, True), 1 / (1.5 if warm else 15)
    )
    return Case(lambda: run("first.py", FIRST_CALL, warm), [floor])
