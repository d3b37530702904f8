"""Quantiles of a censored regression's y, such as the life by which a tenth of units fail.

The quantile at a row x is xβ + k·σ, where k is that of ε. With few observed rows its profile is
far from a parabola, and the fit's own profiles do not determine it. So the rows are fitted again,
in a model whose intercept has taken in k·σ. There the quantile is a contrast of the coefficients,
which is held and refitted as a term is.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._engine import profiles
from ..._engine.data import FREQUENCY, Data
from ..._engine.frequencies import as_weights
from ..._engine.tables import Tables
from ..._engine.tracing.likelihood import Maximised, fit_likelihood
from ..._inputs.containers.lazy_tables import collected
from ..._inputs.containers.shapes import read_rows
from ..._kernels.batch.results import NOT_CONVERGED, SEPARATED
from ..._kernels.likelihood.profiling import NO_REFIT, WHOLE_PROFILE
from ..._results.description import key_text
from ..._results.estimates.averages import Average
from ..._results.estimates.cells import Dimension, as_cell, check_terms, name_terms, read_settings
from ..._results.estimates.contrasts import FitContrast
from ..._results.estimates.estimate import Estimate, estimate_fields
from ..._results.estimates.quantities import Quantity, quantities_of
from ..._results.estimates.scenarios import averager_of, run_scenarios
from ..._results.estimates.variables import variables_of
from ..._results.rows.matching import read_new_rows
from ..._results.rows.new_rows import NewRows
from ..._results.rows.own_arguments import recall, recall_frequencies
from ..._results.statistics import Statistics
from ..._spec import ERROR_FACTOR
from .calibration import profile_terms
from .censored_model import Censoring, at_stored_precision, in_doubt, likelihood_of

_SAME_FIT = 1e-6  # the share by which two fits of the same rows may differ in their likelihood
_SPARE_STEPS = 200


class _Profiled(NamedTuple):
    """A `Quantity` that is one of these tables' terms."""

    statistics: Statistics
    tables: Tables
    term: int

    @property
    def value(self) -> np.ndarray:
        return self.tables.coef[:, self.term]

    @property
    def stderr(self) -> np.ndarray:
        return self.tables.stderr[:, self.term]

    @property
    def df(self) -> np.ndarray:
        return np.ascontiguousarray(self.tables.outputs["df_terms"][:, self.term])

    def _read(self, given: Any, inverse: bool) -> np.ndarray:
        tables = self.tables
        wanted, found = np.full((2, *tables.coef.shape), np.nan)
        wanted[:, self.term] = given
        kept = profiles.profiles_of(tables, tables.coef, tables.stderr)
        profiles.overlay(self.statistics.runner(), kept, wanted, inverse, found)
        return found[:, self.term]

    @property
    def root(self) -> np.ndarray:
        return self._read(0.0, False)

    def limits(self, level: float) -> np.ndarray:
        critical = self.statistics.critical(level, self.df)
        return np.stack([self._read(critical, True), self._read(-critical, True)])


def _read_shares(q: Any) -> list[float]:
    shares = np.atleast_1d(q)
    is_list = shares.ndim == 1 and len(shares) and shares.dtype.kind == "f"
    if not is_list or not ((shares > 0) & (shares < 1)).all():
        raise ValueError(
            f"q is {q!r:.60}; pass shares between 0 and 1, such as 0.1 for a B10 life."
        )
    return shares.tolist()


def _locations(statistics: Statistics, X: Any, at: Any, by: Any) -> tuple[Average, Dimension]:
    """xβ at each mix of the values in `at`."""
    variables = variables_of(statistics, X, {"by": by})
    settings, cells = read_settings(variables, at, [])
    if unset := [name for name in variables.settable() if name not in settings[0]]:
        raise ValueError(
            f"The quantile depends on {', '.join(unset)}. Give each a value or a list of them, as "
            f"in at={{{unset[0]!r}: ...}}."
        )
    averager = averager_of(variables.with_values(settings[0]), 1, None, 1, ())
    each = [run_scenarios(averager, variables.with_values(own), [{}], False) for own in settings]
    means = [scenarios.each[0].means[0] for scenarios in each]
    return Average(*(np.concatenate(parts, axis=1) for parts in zip(*means, strict=True))), cells


def _shifted(statistics: Statistics, location: Average, shift: float) -> Average:
    """xβ + shift·σ. It is NaN where that runs off to infinity."""
    distance = shift * np.exp(statistics.tables.coef[:, -1:])
    gradient = location.gradient.copy()
    gradient[..., -1] = distance
    errors = np.column_stack(
        [FitContrast(statistics, own).stderr for own in gradient.swapaxes(0, 1)]
    )
    is_infinite = statistics.has(SEPARATED | NOT_CONVERGED)[:, None] & np.isnan(errors)
    return Average(np.where(is_infinite, np.nan, location.value + distance), gradient)


def _fitted_rows(rows: NewRows, own: dict[str, Any]) -> Data:
    """As the solver takes them."""
    source = rows.source
    assert source is not None
    named = {}
    for name in "lower", "upper":
        if (limit := recall(rows, name, own[name])) is not None:
            block = read_rows(source, limit, name, rows.shapes)
            named[name] = at_stored_precision(source, rows.statistics.description.used[name], block)
    named |= recall_frequencies(rows, own[FREQUENCY])
    data = rows.as_fitted(rows.data.replace(intercept=True, named=named, min_obs=1))
    return as_weights(data) if FREQUENCY in named else data


def _fit_again(statistics: Statistics, data: Data, censoring: Censoring) -> Maximised:
    fitted = statistics.tables
    if data.count == len(fitted):
        model, _ = likelihood_of(data, censoring)
        steps = int(fitted.outputs["iterations"].max(initial=0)) + _SPARE_STEPS
        terms = fitted.coef.shape[1]
        found = fit_likelihood(
            statistics.runner(), data, model, terms, steps, in_doubt=in_doubt, influences=True
        )
        loglik = fitted.outputs["loglik"]
        agrees = np.isclose(found.tables.outputs["loglik"], loglik, _SAME_FIT, _SAME_FIT)
        agrees = (agrees | fitted.has(SEPARATED)) & (found.tables.nobs == fitted.nobs)
        if (agrees | np.isnan(loglik)).all():
            return found
    raise ValueError(
        "These are not the rows that were fitted. quantiles needs those, with their limits and "
        "weights; at= says where the quantiles are wanted."
    )


def _profiled(
    statistics: Statistics, found: Maximised, location: Average, shift: float, walds: list[Quantity]
) -> list[Quantity]:
    """In place of the delta method's quantities, one for each location."""
    assert found.optimum is not None
    censoring = Censoring.of(statistics.description.settings)
    model, method = likelihood_of(found.optimum.data, censoring, shift)
    parameters = found.optimum.parameters.copy()
    parameters[:, 0] += shift * np.exp(found.tables.coef[:, -1])  # the basis starts with a constant
    optimum = found.optimum._replace(model=model, parameters=parameters)

    coef = np.column_stack([own.value for own in walds])
    stderr = np.column_stack([own.stderr for own in walds])
    outputs = found.tables.outputs | {
        "df_test": statistics.df_test,
        "df_terms": np.repeat(statistics.df_test[:, None], len(walds), axis=1),
        ERROR_FACTOR.name: np.broadcast_to(
            np.reshape(statistics.error_factor_of(True), (-1, 1)), coef.shape
        ),
    }
    results = found.tables.results._replace(coef=coef, stderr=stderr)
    tables = dataclasses.replace(found.tables, results=results, outputs=outputs)
    needs = np.where((stderr > 0) & np.isfinite(coef), WHOLE_PROFILE, NO_REFIT)
    shifted = found._replace(tables=tables, optimum=optimum)
    profile_terms(statistics.runner(), shifted, method, needs, location.gradient)
    return [_Profiled(statistics, tables, term) for term in range(len(walds))]


@np.errstate(all="ignore")
def quantiles(
    statistics: Statistics,
    X: Any,
    y: Any,
    q: Any,
    at: Mapping[str, Any] | None,
    weights: Any,
    by: Any,
    own: dict[str, Any],
) -> Estimate:
    """`own` has the limits and the frequencies."""
    description = statistics.description
    shares = _read_shares(q)
    if description.row_order is not None:
        raise ValueError("quantiles takes no windows. Fit one window's rows alone.")
    if not description.memory["intercept"]:
        raise ValueError("quantiles needs a model with an intercept. Refit it with one.")
    X = collected(X)
    location, cells = _locations(statistics, X, at, by)
    check_terms(len(shares) * len(cells.texts))
    censoring = Censoring.of(description.settings)
    rows = read_new_rows(
        statistics, X, y, with_response=True, weights=weights, needs_weights=True, by=by
    )
    found = _fit_again(statistics, _fitted_rows(rows, own), censoring)

    each = []
    for shift in map(censoring.quantile, shares):
        walds = quantities_of(statistics, _shifted(statistics, location, shift))
        if statistics.has_curved_roots:
            each.append(_profiled(statistics, found, location, shift, walds))
        else:
            each.append(walds)
    named = Dimension([f"q={key_text(share)}" for share in shares], {"q": as_cell(shares, "q")})
    terms, columns = name_terms(named, cells)
    ordered = list(itertools.chain.from_iterable(zip(*each, strict=True)))
    return Estimate(**estimate_fields(statistics, ordered, terms), _cells=columns)
