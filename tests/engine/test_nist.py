"""NIST's Statistical Reference Datasets, with default options."""

import re
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from support import BATCHES, data_file, fit_in, quiet

import manyfit as mf

DEGREES = {"Norris": 1, "Pontius": 2, "Filip": 10, **{f"Wampler{k}": 5 for k in range(1, 6)}}


def read(name):
    text = data_file(f"nist/{name}.dat").read_text()
    first, last = map(int, re.search(r"Data\s+\(lines\s+(\d+)\s+to\s+(\d+)", text).groups())
    return text, np.loadtxt(text.splitlines()[first - 1 : last])


def linear(name):
    text, table = read(f"linear/{name}")
    certified = np.array(re.findall(r"^\s+B\d+\s+(\S+)\s+(\S+)", text, re.M), float)
    return table[:, 1:], table[:, 0], *certified.T


def digits(actual, certified):
    """Of the worst element. Where zero is certified, the error is absolute."""
    errors = np.abs(actual - certified) / np.where(certified == 0, 1, np.abs(certified))
    return -np.log10(max(np.max(errors), 1e-17))


@pytest.mark.parametrize("layout", BATCHES)
@pytest.mark.parametrize("name", [*DEGREES, "Longley", "NoInt1", "NoInt2"])
def test_linear(name, layout):
    X, y, coef, stderr = linear(name)
    X = X ** np.arange(1, DEGREES[name] + 1) if name in DEGREES else X
    fit = fit_in(layout)(X, y, intercept=not name.startswith("NoInt"))
    assert fit.rank == len(coef)
    assert digits(fit.coef, coef) >= (7 if name == "Filip" else 13)
    assert digits(fit.stderr, stderr) >= (7 if name == "Filip" else 12)


@quiet
@pytest.mark.parametrize("name", DEGREES)
def test_polynomial(name):
    x, y, coef, stderr = linear(name)
    fit = mf.polynomial(x[:, 0], y, DEGREES[name])
    assert digits(fit.coef, coef) >= (12 if name == "Filip" else 13)
    assert digits(fit.stderr, stderr) >= 12


@pytest.mark.parametrize("name", ["AtmWtAg", "SiRstv", *(f"SmLs0{k}" for k in range(1, 10))])
def test_anova(name):
    text, table = read(f"anova/{name}")
    certified = float(re.search(r"^Between.*\s(\S+)\s*$", text, re.M)[1])
    cells = [
        [Fraction(v) for v in table[table[:, 0] == level, 1]] for level in np.unique(table[:, 0])
    ]
    means, count = [sum(cell) / len(cell) for cell in cells], len(table)
    grand = sum(map(sum, cells)) / count
    between = sum(len(cell) * (mean - grand) ** 2 for cell, mean in zip(cells, means, strict=True))
    within = sum((v - mean) ** 2 for cell, mean in zip(cells, means, strict=True) for v in cell)
    exact = float(between / (len(cells) - 1) / (within / (count - len(cells))))
    fit = mf.ols("y ~ C(level)", pd.DataFrame(table, columns=["level", "y"]))
    attainable = min(digits(exact, certified), 15)
    assert digits(fit.fstat, certified) >= attainable - 1
    assert digits(fit.anova().stat[0], certified) >= attainable - 1
