"""Null data for the test of a break."""

import types

import numpy as np

import manyfit as mf

from .draws import DESIGNS, Null


def one_break(rho=None):
    def fit(d):
        errors = d.rng.normal(size=d.shape)
        for i in range(1, d.shape[1] if rho else 0):
            errors[:, i] = rho * errors[:, i - 1] + np.sqrt(1 - rho**2) * errors[:, i]
        step = 3 * d.effect * (np.arange(d.shape[1]) >= d.shape[1] // 2)
        y = step + errors / np.sqrt(d.precision)
        found = d.fit(mf.breaks, y, 0, ar1=None if rho is None else "estimate")
        return types.SimpleNamespace(pvalue=found.pvalue_break[:, None], coef=found.sup_f[:, None])

    designs = *(design for design in DESIGNS if design != "three regressors"), "trend"
    return Null(fit, designs=designs, term=0, least_rows=6, share=1.0 if rho is None else 0.2)


NULLS = {"breaks": one_break(), "breaks, AR(1) of 0.8": one_break(0.8)}
