"""The test of a break, and the terms' errors, when the errors are serially correlated.

Each hinge is tested by generalised least squares, with the likelihood profiled over ρ as in `gls`.
The best one's t then goes into Hotelling's tube, whose arc is that of the whitened hinges.

The covariance is multiplied by one factor: the most by which that profile widens the interval of
any term of the model's tangent.
"""

import numpy as np

from ..._engine.data import Data
from ..._engine.panels.dense import Dense, in_chunks, side_by_side
from ..._engine.pvalues import critical_values
from ..._engine.runner import Runner
from ..._engine.solving.least_squares import least_squares
from ..._engine.tables import Tables, packed
from ..._inputs.sample import Sample
from ..._kernels.batch.results import FAILED, INVALID_DATA, NO_RESIDUAL_DF, PERFECT_FIT
from ..serial import TIME, Correlation, estimate_correlation
from ..trends import in_time_order, tied_times
from .limits import LEVEL

_KNOTS = 16  # at which the arc is measured


def _hinges(x: np.ndarray, places: np.ndarray) -> np.ndarray:
    """As (fits, rows, places)."""
    return np.maximum(x[..., None] - places[:, None], 0)


def _whitened(columns: np.ndarray, dense: Dense, found: Correlation) -> np.ndarray:
    """Prais and Winsten's differences of (fits, rows, columns), with zeros for the gaps."""
    distances = np.diff(dense.named[TIME], axis=1, prepend=-np.inf)
    sign = np.where(distances % 2 == 1, found.sign[:, None, None], 1)
    carried = np.nan_to_num(sign * np.exp(found.rate[:, None, None] * distances))
    scaled = columns * np.sqrt(dense.weights)[..., None]
    differences = scaled - carried * np.roll(np.nan_to_num(scaled), 1, axis=1)
    return np.nan_to_num(differences / np.sqrt(1 - carried**2), posinf=0, neginf=0)


def _arc(dense: Dense, found: Correlation) -> np.ndarray:
    """The sum of the angles between hinges that follow each other, beside the line."""
    x = dense.X[..., 0] - dense.X[:, :1, 0]
    rows = dense.usable().sum(axis=1, keepdims=True)
    spaced = (1 - np.cos(np.linspace(0, np.pi, _KNOTS))) / 2  # the hinges turn fastest at the ends
    places = np.take_along_axis(x, np.rint(1 + spaced * (rows - 3)).astype(np.int64), 1)
    line = _whitened(side_by_side([np.ones_like(x), x]), dense, found)
    hinges = _whitened(_hinges(x, places), dense, found)
    basis = np.linalg.qr(line).Q
    hinges -= basis @ (basis.mT @ hinges)
    hinges /= np.linalg.norm(hinges, axis=1, keepdims=True)
    cosines = np.einsum("frk,frk->fk", hinges[..., 1:], hinges[..., :-1])
    return np.nansum(np.arccos(cosines.clip(-1, 1)), axis=1)


def _test_break(runner: Runner, dense: Dense, place: np.ndarray, tables: Tables) -> None:
    """Leaves the share and the arc that `pvalue_break` reads."""
    design = side_by_side([dense.X, _hinges(dense.X[..., 0], place)])
    found = estimate_correlation(runner, dense.data(X=design))
    outputs = tables.outputs
    outputs["df_break"][dense.fits] = found.df
    outputs["one_break"][dense.fits] = found.df / (found.df + found.roots[:, -1] ** 2)
    outputs["arc"][dense.fits] = np.fmax(outputs["arc"][dense.fits], _arc(dense, found))


def _widen(runner: Runner, dense: Dense, tables: Tables) -> None:
    fits = dense.fits
    coef = tables.coef[fits]
    hinges = _hinges(dense.X[..., 0], coef[:, 3::2])
    tangent = dense.data(X=side_by_side([dense.X, hinges, np.sign(hinges)]))
    found = estimate_correlation(runner, tangent)
    plain = least_squares(runner, tangent.using())
    by_t = critical_values(runner, found.df, LEVEL) / critical_values(
        runner, plain.nobs - plain.rank, LEVEL
    )
    factor = np.fmax(by_t * np.fmax.reduce((found.errors / plain.stderr)[:, 1:], axis=1), 1)[
        :, None
    ]
    outputs = tables.outputs
    tables.stderr[fits] *= factor
    outputs["meat"][fits] *= factor**2
    for name in "lowest", "highest":
        outputs[name][fits] = coef + factor * (outputs[name][fits] - coef)
    outputs["rho"][fits] = found.sign * np.exp(found.rate)


def allow_for_correlation(sample: Sample, data: Data, tables: Tables, first: Tables) -> None:
    """In the tables of independent errors. `first` are those of one break."""

    def revise(runner: Runner, given: Dense) -> None:
        dense = in_time_order(sample, given)
        _test_break(runner, dense, first.coef[dense.fits, 3:], tables)
        _widen(runner, dense, tables)
        tables.flags[dense.fits[tied_times(dense)]] |= INVALID_DATA

    count, terms = tables.coef.shape
    tables.outputs["rho"] = np.full(count, np.nan)
    tables.outputs["df_break"] = tables.nobs - 3
    tables.outputs["meat"] = packed(np.eye(terms)[None], True).repeat(count, axis=0)
    fits = np.flatnonzero(~tables.has(FAILED | NO_RESIDUAL_DF | PERFECT_FIT) & (tables.nobs > 4))
    in_chunks(sample.runner, data, fits, revise)
    tables.fail(tables.has(INVALID_DATA), INVALID_DATA)
