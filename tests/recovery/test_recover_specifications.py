"""The subsets that have the confounder recover the effect, and so does the average of all."""

import numpy as np
from recovery import covers, recovers, recovery

import manyfit as mf


@recovery(mf.specifications, effect=[0.1, 1e6], confounding=[0, 3, 100])
def test_specifications(draw, effect, confounding):
    x, a, b = np.moveaxis(draw.normal(3) + 2 * draw.normal(1), -1, 0)
    y = effect * (1 + x) + confounding / np.sqrt(draw.rows) * a + draw.normal()
    columns = {"x": x, "a": a, "b": b, "y": y, "fit": np.indices(y.shape)[0]}
    frame = {name: own.ravel() for name, own in columns.items()}
    fit = mf.specifications("y ~ x", frame, ["a", "b"], by="fit")
    recovers(fit[:, 1], effect)
    covers(fit.average().conf_int(), effect)
