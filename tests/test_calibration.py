"""A seeded cut of the null simulation in `benchmarks/calibration.py`."""

import numpy as np
import pytest

from benchmarks.calibration import LEAST_TESTED, LIMITS, NULLS, power, rates


@pytest.mark.parametrize("name", NULLS)
def test_a_default_test_holds_its_level_and_keeps_its_power(name):
    null = NULLS[name]
    found = np.array([[rates(name, 1500, rows, d) for rows in (5, 8, 20)] for d in null.designs])
    allowed = np.array([null.limit, LIMITS[0.001]])
    assert (found[..., :2].mean(axis=0) < allowed).all()
    assert (found[..., :2] < allowed + 2 * np.sqrt(allowed / 1500)).all()
    assert found[..., 2].min() > LEAST_TESTED
    ours, oracle = power(name, 1500)
    assert ours > null.least_power * oracle
