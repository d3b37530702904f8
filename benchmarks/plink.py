"""Times a logistic scan beside plink2, which must be on the path. Its time includes its files."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import manyfit as mf

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.compare import best_times, duration
from benchmarks.job import noise
from benchmarks.scan_jobs import genotypes

ROWS, VARIANTS = 5000, 4000
BED_HEADER = bytes([0x6C, 0x1B, 1])
BED_CODES = np.array([3, 2, 0], np.uint8)  # for 0, 1 and 2 copies of the first allele


def write_study(folder, G, y, C):
    cells = BED_CODES[G.T].reshape(VARIANTS, -1, 4) << np.arange(0, 8, 2, np.uint8)
    (folder / "study.bed").write_bytes(BED_HEADER + cells.sum(axis=2, dtype=np.uint8).tobytes())
    (folder / "study.bim").write_text("".join(f"1 v{k} 0 {k + 1} A C\n" for k in range(VARIANTS)))
    (folder / "study.fam").write_text("".join(f"f p{k} 0 0 0 {y[k] + 1}\n" for k in range(ROWS)))
    people = pd.DataFrame({"#FID": "f", "IID": [f"p{k}" for k in range(ROWS)]})
    people.join(pd.DataFrame(C).add_prefix("c")).to_csv(folder / "study.cov", sep="\t", index=False)


def plink(folder, *modifiers):
    command = ["plink2", "--bfile", "study", "--covar", "study.cov", "--memory", "2000"]
    subprocess.run(
        [*command, "--glm", "hide-covar", *modifiers], cwd=folder, check=True, capture_output=True
    )


def main(folder):
    G, C = genotypes(ROWS, VARIANTS), noise(2, ROWS, 8)
    y = 1 * (C[:, 0] + 2 * noise(1, ROWS) > 0)
    write_study(folder, G, y, C)
    scan = functools.partial(mf.scan, G, y, C, "binomial")
    plink(folder)
    theirs = pd.read_table(folder / "plink2.PHENO1.glm.logistic.hybrid")["P"]
    np.testing.assert_allclose(scan(tests="textbook").pvalue[:, 0], theirs, 0.01)

    runs = {
        "scan": lambda: scan().pvalue,
        "plink2": lambda: plink(folder),
        "scan with max_pvalue": lambda: scan(max_pvalue=1e-5).pvalue,
        "plink2 with cc-residualize": lambda: plink(folder, "cc-residualize"),
    }
    for name, seconds in best_times(runs, 2).items():
        print(f"{name}: {duration(seconds)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
