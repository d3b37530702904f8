"""Null data for a formula under subsets of two controls, of which the first is a confounder."""

import numpy as np

import manyfit as mf

from .draws import ONE_REGRESSOR, Null, Tested

_CONFOUNDING = 3.0  # the confounder's effect times √rows, near which BIC is least sure of it


def _subsets(d):
    fits, rows = d.shape
    x = d.X[..., 0]
    confounder = x + d.rng.normal(size=d.shape)
    columns = {
        "fit": np.arange(fits)[:, None],
        "x": x,
        "a": confounder,
        "b": d.rng.normal(size=d.shape),
        "y": d.signal + _CONFOUNDING / np.sqrt(rows) * confounder + d.noise() + d.gaps,
        "w": d.precision,
    }
    frame = {name: np.broadcast_to(own, d.shape).ravel() for name, own in columns.items()}
    weights = None if d.weights is None else "w"
    return mf.specifications("y ~ x", frame, ["a", "b"], by="fit", weights=weights, tests=d.tests)


def _average(d):
    found = _subsets(d).average()
    return Tested(found.estimate, found.pvalue)


NULLS = {
    "specifications": Null(lambda d: _subsets(d)[:, 1], designs=ONE_REGRESSOR, effect=0.7),
    "specifications, average": Null(_average, designs=ONE_REGRESSOR, effect=0.7),
}
