"""A call of any estimator, from the tests' example of it, in each shape that users hold data in."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pyarrow as pa
import xarray as xr

import manyfit as mf
from manyfit._spec import SPECS
from tests.examples import EXAMPLES

ROWS, NAMES = 53, ["a", "b", "c"]
# Options that take a path of their own.
_OPTIONS = {
    "ols": {"HC3": {"cov": "HC3"}},
    "glm": {"gamma": {"family": "gamma", "link": "log"}},
    "lasso": {"chosen": {"alpha": None}, "poisson": {"family": "poisson"}},
    "mixed": {"poisson": {"family": "poisson"}},
    "heckman": {"ml": {"method": "ml"}},
    "kernel_regression": {"learned": {"metric": "learn"}},
}
_OF_SERIES = "autoregression", "var", "unit_root", "cointegration"  # they take no X and y
_BATCHED = [
    spec
    for spec in SPECS.values()
    if spec.takes("by") and spec.takes("window") and not spec.joint
    if spec.name not in _OF_SERIES
]
ESTIMATORS = {
    f"{spec.name} {name}".strip(): (spec, options)
    for spec in _BATCHED
    for name, options in ({"": {}} | _OPTIONS.get(spec.name, {})).items()
}


@dataclasses.dataclass
class Call:
    function: Any
    arguments: tuple
    keywords: dict

    def fit(self, **more):
        return self.function(*self.arguments, **self.keywords, **more)

    def __call__(self, **more):
        fit = self.fit(**more)
        return getattr(fit, "pvalue", fit.coef)


class Job:
    """`count` problems of counts on correlated columns, which every estimator can take."""

    def __init__(self, name, count):
        self.spec, options = ESTIMATORS[name]
        example, self.count = EXAMPLES[self.spec.name], count
        self.rng = rng = np.random.default_rng(11)
        X = rng.normal(size=(count, ROWS, 3)) @ [[1, 0.6, 0], [0, 0.8, 0.5], [0, 0, 1]]
        x, y = X[..., 0].copy(), 1.0 + rng.poisson(np.exp(2.5 + 0.4 * X[..., 0]))
        self.y = example.y(y)
        self.options = example.keywords | options
        own = self.options.keys() & self.spec.row_arguments()
        self.own = {name: self.options.pop(name)(x, self.y) for name in own}
        self.X = example.x(x) if self.spec.vector else X
        self.names = NAMES[: 1 if self.spec.vector else 3]
        self.keys = np.repeat(np.arange(count), ROWS)

    def _call(self, *arguments, **keywords):
        function, options = getattr(mf, self.spec.name), dict(self.options)
        if first := options.pop("model", None) or options.pop("logpdf", None):
            function = functools.partial(function, first)
        return Call(function, arguments, options | keywords)

    def stack(self, y=None, **keywords):
        return self._call(self.X, self.y if y is None else y, **self.own, **keywords)

    def gaps(self):
        return self.stack(np.where(self.rng.random(self.y.shape) < 0.1, np.nan, self.y))

    def weights(self):
        return self.stack(weights=self.rng.uniform(0.5, 2, self.y.shape))

    def _long(self, rows=slice(None), **keywords):
        own = {name: values.ravel()[rows] for name, values in self.own.items()}
        X = self.X.reshape(-1, *self.X.shape[2:])[rows]
        return self._call(X, self.y.ravel()[rows], **own, **keywords)

    def ragged(self):
        """The same rows, in groups of a half to twice the size."""
        shares = np.cumsum(self.rng.uniform(1, 4, self.count))
        return self._long(by=np.searchsorted(shares / shares[-1] * self.y.size, range(self.y.size)))

    def shuffled(self):
        order = self.rng.permutation(self.y.size)
        return self._long(order, by=self.keys[order])

    def windows(self):
        return self._long(slice(self.count + ROWS - 1), window=ROWS)

    @functools.cached_property
    def _table(self):
        columns = dict(zip(self.names, self.X.reshape(self.y.size, -1).T, strict=True))
        columns |= {name: values.ravel() for name, values in (self.own | {"y": self.y}).items()}
        names = pa.array([f"key{k}" for k in range(self.count)], pa.large_string())
        return pa.table(columns | {"g": names.take(self.keys)})

    def _frame(self, frame, design):
        X = frame[self.names[0]] if self.spec.vector else design
        return self._call(X, frame["y"], by=frame["g"], **{name: frame[name] for name in self.own})

    def pandas(self):
        frame = self._table.to_pandas()
        return self._frame(frame, frame[self.names])

    def polars(self):
        import polars as pl

        frame = pl.from_arrow(self._table)
        return self._frame(frame, frame[self.names])

    def arrow(self):
        return self._frame(self._table, self._table.select(self.names))

    def formula(self):
        own = {name: self._table[name] for name in self.own}
        return self._call(f"y ~ {' + '.join(self.names)}", self._table, by="g", **own)

    def xarray(self):
        def cube(values):
            return xr.DataArray(values, dims=("place", "time"))

        columns = np.moveaxis(self.X.reshape(*self.y.shape, -1), -1, 0)
        X = xr.Dataset(dict(zip(self.names, map(cube, columns), strict=True)))
        own = {name: cube(values) for name, values in self.own.items()}
        return self._call(X["a"] if self.spec.vector else X, cube(self.y), dim="time", **own)
