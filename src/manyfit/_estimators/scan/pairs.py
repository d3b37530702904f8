"""A block of a scan's results, and the way to them that takes any model: a whole fit of each."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import Block, Data
from ..._engine.runner import Runner
from ..._engine.solving.covariance import DF_JOINT, ONE_WAY_MEATS
from ..._engine.tables import Tables, packed, unpack
from ..._inputs.sample import Sample
from ..._kernels.batch.results import ALIASED, CENTRED, INVALID_DATA, PERFECT_FIT, STATUS_BITS
from ..._results.description import Description
from ..._results.statistics import Statistics
from ..._spec import ERROR_FACTOR, PROFILE_KNOTS, ROOT_AT_ZERO
from .responses import Responses

FACTORS = "factors"  # among the `tests` of several terms: each pair's row of that table
# What a whole fit may leave for its tests, and how many adjacent columns go with one term.
_TEST_OUTPUTS = {ERROR_FACTOR.name: 1, ROOT_AT_ZERO.name: 1, PROFILE_KNOTS.name: 2}
# What the tests of several terms need besides: triangles over the terms, and single numbers.
_TRIANGLES = "meat", "unknown", ONE_WAY_MEATS
_OF_JOINT_TESTS = DF_JOINT, "hotelling", "clusters", "periods"


class Pairs(NamedTuple):
    """Each array broadcasts to (predictors, responses). The first two have a last axis of terms."""

    coef: np.ndarray
    stderr: np.ndarray
    nobs: np.ndarray
    residual_norm: np.ndarray  # of a perfect fit, minus the coefficient's rounding noise
    flags: np.ndarray
    df_resid: np.ndarray
    df_test: np.ndarray
    tests: Mapping[str, np.ndarray] = {}  # further outputs, each with a last axis

    def arrays(self) -> dict[str, np.ndarray]:
        """Those with no last axis, by name."""
        return {name: getattr(self, name) for name in self._fields[2:-1]}

    def pick(self, index: Any) -> "Pairs":
        shape = self.coef.shape[:-1]
        arrays = {name: np.broadcast_to(own, shape)[index] for name, own in self.arrays().items()}
        tests = {name: own[index] for name, own in self.tests.items()}
        return Pairs(self.coef[index], self.stderr[index], **arrays, tests=tests)


def _within_range(pairs: Pairs) -> Pairs:
    """A slope or an error that no float can hold makes its pair's data invalid."""
    beyond = (np.isinf(pairs.coef) | np.isinf(pairs.stderr)).any(axis=-1)
    beyond &= pairs.flags & STATUS_BITS == 0
    if not beyond.any():
        return pairs
    arrays = {name: np.where(beyond, np.nan, own) for name, own in pairs.arrays().items()}
    arrays |= {"nobs": pairs.nobs, "flags": np.where(beyond, INVALID_DATA, pairs.flags)}
    coef, stderr, *tests = (
        np.where(beyond[..., None], np.nan, own)
        for own in (pairs.coef, pairs.stderr, *pairs.tests.values())
    )
    return Pairs(coef, stderr, **arrays, tests=dict(zip(pairs.tests, tests, strict=True)))


def _last_columns(table: np.ndarray, terms: int, kept: int, width: int) -> np.ndarray:
    """Of a table with runs of `width` columns for each term in turn, perhaps several times."""
    runs = table.shape[1] // (terms * width)
    last = table.reshape(len(table), runs, terms, width)[:, :, -kept:]
    return last.reshape(len(table), runs * kept * width)


@functools.lru_cache(64)
def _corner_cells(width: int, size: int, kept: int) -> np.ndarray:
    """In a row of packed triangles, or -1 for the place of an intercept."""
    numbers = np.arange(1, width + 1).reshape(-1, size * (size + 1) // 2)
    return packed(unpack(numbers, size)[:, -kept:, -kept:], False).ravel().astype(int) - 1


def _last_triangles(table: np.ndarray, size: int, kept: int) -> np.ndarray:
    """The covariance of the last terms is TᵀMT for just these corners, since T is triangular."""
    cells = _corner_cells(table.shape[1], size, kept)
    return np.where(cells >= 0, table[:, cells], 0)


def _joint_tests(found: Statistics, kept: int) -> dict[str, np.ndarray]:
    tables = found.tables
    outputs = tables.outputs
    size = tables.regressors + 1
    tests = {name: outputs[name][:, None] for name in _OF_JOINT_TESTS if name in outputs}
    tests["error_scale"] = found.error_scale[:, None]
    if "df_terms" in outputs:
        tests["df_terms"] = outputs["df_terms"][:, -kept:]
    for name in _TRIANGLES:
        if name in outputs:
            tests[name] = _last_triangles(outputs[name], size, kept)
    triangles = _last_triangles(tables.results.factors[:, tables.regressors :], size, kept)
    tests[FACTORS] = np.hstack([np.zeros((len(tables), kept)), triangles[tables.slots()]])
    return tests


@np.errstate(all="ignore")
def last_terms(found: Statistics, kept: int, shape: tuple) -> Pairs:
    """What a scan keeps of whole fits. One term needs no triangles: its error is its scale."""
    tables = found.tables
    tests = {
        name: _last_columns(tables.outputs[name], tables.coef.shape[1], kept, width)
        for name, width in _TEST_OUTPUTS.items()
        if name in tables.outputs
    }
    norms = tables.residual_norm
    if kept > 1:
        coef, stderr = tables.coef[:, -kept:], tables.stderr[:, -kept:]
        df_test = found.df_test
        tests |= _joint_tests(found, kept)
    else:
        coef, stderr = found.coef[:, -1:], found.stderr[:, -1:]
        df_test = found.df_terms[:, -1]
        if tables.seen & PERFECT_FIT:
            unit_errors = tables.results.factors[tables.slots(), -1]
            norms = np.where(tables.has(PERFECT_FIT), norms * unit_errors, norms)
    # An aliased covariate is no trouble for the pair.
    is_lost = np.isnan(found.coef[:, -kept:]).any(axis=1)
    flags = np.where(is_lost, tables.flags, tables.flags & ~ALIASED) & ~CENTRED

    def shaped(values: np.ndarray) -> np.ndarray:
        return values.reshape((*shape, *values.shape[1:]))

    fields = coef, stderr, tables.nobs, norms, flags, found.df_resid, df_test
    pairs = Pairs(*map(shaped, fields))  # type: ignore[arg-type]
    return pairs._replace(tests={name: shaped(own) for name, own in tests.items()})


class WholeFits(NamedTuple):
    """How to fit a pair as a regression of its own."""

    responses: Responses
    solve: Callable[[Sample], Tables]
    description: Description  # of a fit with the predictor's terms last
    settings: dict | None = None  # those of `glm`, or None for another model
    related: Callable[[Block, np.ndarray], Pairs] | None = None  # with kinship, fits them instead
    exposure: np.ndarray | None = None  # with an interaction, e for each row
    sorts: bool = False  # the solver sorts the rows by the response, once if its fits share that

    @property
    def terms(self) -> int:
        return 1 if self.exposure is None else 2

    def fit(self, runner: Runner, predictors: Block, responses: np.ndarray) -> Pairs:
        """Each of these predictors with each of these responses."""
        if self.related is not None:
            return _within_range(self.related(predictors, responses))
        return self.fit_data(runner, predictors, self.responses.take(responses).data)

    def fit_data(self, runner: Runner, predictors: Block, data: Data) -> Pairs:
        """The same, for these covariates and responses."""
        shape = predictors.values.shape[1], data.count
        data = data.map(lambda block: block.at(None)).replace(axes=shape)
        column = predictors.map(lambda values: values.T[:, None, :, None])
        return self._regress(runner, data, column)

    def fit_listed(self, runner: Runner, predictors: Block, responses: np.ndarray) -> Pairs:
        """The k-th of these predictors with the k-th of these responses."""
        distinct, places = np.unique(responses, return_inverse=True)
        data = self.responses.take(distinct).data.replace(axes=places.shape)
        data = data.map(lambda block: block.at(places) if len(block.values) > 1 else block)
        return self._regress(runner, data, predictors.map(lambda values: values.T[..., None]))

    @np.errstate(all="ignore")
    def _regress(self, runner: Runner, data: Data, predictor: Block) -> Pairs:
        columns = [predictor]
        if self.exposure is not None:
            values = predictor.floats()
            # An infinity times zero would make a gap, and hide the invalid row.
            columns.append(Block(np.where(np.isinf(values), 0, values) * self.exposure[:, None]))
        noise = None if data.noise is None else np.insert(data.noise, [-1] * self.terms, 0, axis=1)
        data = data.replace(regressors=[*data.regressors, *columns], noise=noise)
        tables = self.solve(self.responses.sample.replace(runner=runner, data=data))
        description = self.description.replace(shape=data.axes)
        found = (description.spec.derives or Statistics)(tables, description, runner.threads)
        return _within_range(last_terms(found, self.terms, data.axes))

    def test_widths(self) -> dict[str, int]:
        """Of a pair's `tests`. They depend on the options alone, so any one fit shows them."""
        if self.related is not None or not self.responses.count:
            return {}
        nothing = Block(np.zeros((self.responses.sample.data.rows, 1)))
        tests = self.fit(Runner(1), nothing, np.arange(1)).tests
        return {name: values.shape[-1] for name, values in tests.items()}
