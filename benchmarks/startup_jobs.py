"""A new process, up to its first p-value."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .job import Case, beat, job

_SETUP = """
import numpy as np, manyfit as mf
rng = np.random.default_rng(0)
X, y = rng.normal(size=(1000, 40, 3)), rng.normal(size=(1000, 40))
"""
_CALLS = {
    "ols": "mf.ols(X, y).pvalue",
    "lstsq": "mf.lstsq(X, y)",
    "HC3": "mf.ols(X, y, cov='HC3').pvalue",
    "window": "mf.ols(X, y, window=20).pvalue",
    "gls": "mf.gls(X, y, ar1=0.5).pvalue",
    "glm": "mf.glm(X, y > 0, 'binomial').pvalue",
    "robust": "mf.robust(X, y).pvalue",
    "quantile": "mf.quantile(X, y).pvalue",
    "ridge": "mf.ridge(X, y).coef",
    "tls": "mf.tls(X, y).pvalue",
    "curve_fit": "mf.curve_fit(lambda x, a, b: a * np.exp(b * x), X[..., 0], y + 9, [9, 0]).pvalue",
    "Accumulator": "mf.Accumulator().update(X, y).fit().pvalue",
    "absorb": "mf.ols(X, y, absorb=np.arange(40) // 4).pvalue",
    "scan": "mf.scan(y.T, y[0], X[0]).pvalue",
    "mixed": "mf.mixed(X, y, groups=np.arange(40) // 4).pvalue",
    "gee": "mf.gee(X, y, groups=np.arange(40) // 4).pvalue",
    "ordered": "mf.ordered(X, np.digitize(y, [-0.5, 0.5])).pvalue",
    "lasso": "mf.lasso(X, y, 0.1).coef",
    "gam": "mf.gam(X, y).coef",
}
FIRST_CALLS = {name: _SETUP + call for name, call in _CALLS.items()}
ONE_KERNEL = """
import numba, scipy.special
@numba.njit(cache=True)
def add_one(x):
    return x + 1
add_one(1)
"""


@job("start-up cold", "ols", False, 1 / 6)
@job("start-up warm", "ols", True, 1 / 1.5)
def start_up(estimator, warm, target=None):
    folder = tempfile.TemporaryDirectory()

    def run(name, code, keep_cache):
        script = Path(folder.name, name)
        if not script.exists():
            script.write_text(code)
        cache = folder.name if keep_cache else tempfile.mkdtemp(dir=folder.name)
        subprocess.run(
            [sys.executable, "-Wignore", script],
            env=os.environ | {"NUMBA_CACHE_DIR": cache},
            check=True,
        )

    floor = beat("one cached kernel", lambda: run("floor.py", ONE_KERNEL, True), target)
    return Case(lambda: run("first.py", FIRST_CALLS[estimator], warm), [floor])


for estimator in list(FIRST_CALLS)[1:]:
    job(f"first call cold {estimator}", estimator, False, 1 / 10)(start_up)
