"""Rewrites the library's `nulls.npz`: `python -m benchmarks.unit_root_tables [FILE]`.

It takes about eight minutes on one core. Each case has its own seed. With a file, the simulated
quantiles are kept there, so that the surfaces can be fitted again without them being redone.
"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy.special import ndtr

from manyfit._estimators.unit_roots import nulls

from .cases import STEPS, all_cases, population
from .splitting import quantiles
from .surfaces import make_tables


def simulate(kept: Path | None) -> dict:
    known = json.loads(kept.read_text()) if kept and kept.exists() else {}
    for case in all_cases():
        if str(case) not in known:
            found = quantiles(case, ndtr(nulls.SCORES), population(case), STEPS)
            known[str(case)] = found.tolist()
    if kept:
        kept.write_text(json.dumps(known))
    return {case: np.array(known[str(case)]) for case in all_cases()}


if __name__ == "__main__":
    tables = make_tables(simulate(Path(sys.argv[1]) if sys.argv[1:] else None))
    np.savez_compressed(Path(nulls.__file__).with_name("nulls.npz"), **tables)
