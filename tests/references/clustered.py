"""Writes clustered.json from pyfixest. Usage: python clustered.py <folder with the data sets>"""

import json
import sys
from pathlib import Path

import pandas as pd
import pyfixest as pf

CASES = [
    ("ols", "petersen", "y ~ x | firm + year", ways, "x")
    for ways in (["firm"], ["year"], ["firm", "year"])
] + [
    ("ols", "produc", "gsp ~ pc + emp | state + year", ["region"], "emp"),
    ("iv", "cigarettes", "packs ~ income | state + year | price ~ tax", ["state"], "price"),
    ("glm", "produc", "gsp ~ unemp | state + year", ["state"], "unemp"),
]
found = []
for estimator, data, formula, ways, term in CASES:
    frame = pd.read_csv(Path(sys.argv[1], "real", f"{data}.csv"))
    options = {"vcov": {"CRV1": "+".join(ways)}, "ssc": pf.ssc(G_df="conventional")}
    fit = (pf.fepois if estimator == "glm" else pf.feols)(formula, frame, **options)
    case = {"estimator": estimator, "data": data, "formula": formula, "ways": ways}
    found.append(case | {"coef": fit.coef()[term], "stderr": fit.se()[term]})
Path(__file__).with_suffix(".json").write_text(json.dumps(found, indent=1) + "\n")
