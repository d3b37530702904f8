"""Heckman's selection model: y = xβ + σ·ε is seen only where zγ + u > 0 (Heckman, 1979).

ε and u are standard normals with the correlation ρ. With r = (y − xβ)/σ, a row's likelihood is

    Φ((zγ + ρ·r) / √(1 − ρ²)) · φ(r)/σ    if it is selected,
    Φ(−zγ)                                if it is not.

`two_step.py` has the estimator that needs no likelihood.
"""

import dataclasses
import functools
import math
from typing import Any, Literal, Unpack

import numpy as np

from ..._checks import check_choice, check_max_iter
from ..._engine.data import Block, Data
from ..._engine.tables import Tables
from ..._engine.tracing import symbols
from ..._engine.tracing.builder import Basis, LikelihoodBuilder
from ..._engine.tracing.likelihood import Maximised
from ..._engine.tracing.refits import Refitting
from ..._engine.tracing.symbols import (
    all_present,
    exp,
    log,
    log_bivariate_ndtr,
    log_density,
    log_ndtr,
    ndtri,
    sqrt,
    where,
)
from ..._engine.tracing.tangents import CanonicalPart, continuous, discrete
from ..._inputs.containers.shapes import fit_rows, read_rows
from ..._inputs.containers.source import INTERCEPT
from ..._inputs.further import SECOND_RESPONSE, read_second
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_columns, read_sample, refuse_gaps
from ..._inputs.sample import Sample
from ..._kernels.batch.results import BOUNDARY, SEPARATED
from ..._kernels.likelihood.sums import Likelihood
from ..._pipelines.dispatch import estimator
from ..._results.fit import Fit, Statistic
from ..._results.rows.indices import Index, Summand
from ..._results.rows.positions import recall_argument
from ..._results.rows.prediction import ScoredRows
from ..._spec import ITERATIONS, LIKELIHOOD, Output, Spec
from ..._types import Design, PerRow, Values
from ..arguments import design_names
from .calibration import PLAIN_ROOT, calibrate, use_t_tests
from .outcomes import as_yes_or_no
from .results import IndexPredictor, LikelihoodTest, WithCorrelations
from .sandwiches import ANY_COLUMN
from .shared import (
    DEFINED,
    NEARLY_ONE,
    centre_as_intercept,
    conclude,
    inside_unit,
    is_unsettled,
    maximise,
    prepared,
    read_covariance,
    settle_correlation,
)
from .two_step import fit_two_steps

_SELECTED = "selected"
_RHO, _SIGMA = -2, -1  # among the terms
_OTHER_STARTS = -0.75, 0.75  # for ρ, in which the likelihood may have several peaks
_RETRIED = -0.9999, 0.9999  # the likelihood can rise again just before the edge
_CLEAR = 2.0  # with fewer standard errors between ρ and ±1, there may be a higher peak


class _SelectionPredictor(IndexPredictor):
    keywords = "kind", "selection"
    score_keywords = ("selected",)

    def _kind(self) -> str:
        return self.choice_of("kind", "latent", "selected", "probability")

    @property
    def link(self) -> str:
        return "probit" if self._kind() == "probability" else "identity"

    def _selection(self, first: int) -> Index:
        """The second equation, whose terms start at `first`."""
        rows = self.rows
        description = self.statistics.description
        assert rows.source is not None
        if rows.source.second is None and "selection" not in rows.own:
            raise ValueError("Pass the rows' selection= regressors too.")
        given = rows.own.get("selection")
        blocks = read_second(
            rows.source, given, "selection", rows.shapes, description.memory["intercept"]
        )
        second = rows.source.second
        assert second is not None
        blocks.pop(SECOND_RESPONSE, None)
        pairs = zip(blocks.values(), second.names, strict=True)
        design = [Summand(rows.as_given(block), None, name) for block, name in pairs]
        index = self.linear_index(design, second.intercept, first)
        wanted = sum(term.startswith("selection:") for term in description.terms)
        if len(index) != wanted:
            raise ValueError(f"selection gives {len(index)} terms, and the fit has {wanted}.")
        return index

    def indices(self) -> list[Index]:
        """Those of the outcome and of the selection, and then ρ and σ or their product."""
        (outcome,) = self.equations(1)
        if self._kind() == "latent":
            if "selection" in self.rows.own:
                raise ValueError('selection= is for kind="selected" or kind="probability".')
            return [outcome]
        selection = self._selection(len(outcome))
        if self._kind() == "probability":
            return [selection]
        return [outcome, selection, *self.parameters()[len(outcome) + len(selection) :]]

    def mean(self, *indices: Any) -> list:
        """The selected rows' is xβ + ρσ·φ(zγ) / Φ(zγ)."""
        if self._kind() != "selected":
            return [indices[0] if self._kind() == "latent" else symbols.ndtr(indices[0])]
        outcome, selection, *covariance = indices
        mills = np.exp(symbols.log_density(selection) - symbols.log_ndtr(selection))
        return [outcome + math.prod(covariance) * mills]

    @np.errstate(all="ignore")
    def predict(self) -> np.ndarray:
        coef = self.coef()
        values = [
            self.index(coef[index[0].term :], [summand.values for summand in index])
            for index in self.indices()
        ]
        return self.evaluate_symbols(self.mean, *values)[0]

    def _selected(self) -> np.ndarray | None:
        """None if the selected rows are those that have a y."""
        rows = self.rows
        source = rows.source
        assert source is not None
        if source.second is not None and source.second.response is not None:
            seen = as_yes_or_no(
                source.second.response, source.second.levels, "selection's response"
            )
            return rows.as_given(fit_rows(seen, "selection", rows.shapes))
        description = self.statistics.description
        given = recall_argument(description, source, _SELECTED, rows.own.get(_SELECTED), True)
        if given is None:
            return None
        return rows.as_given(read_rows(source, given, _SELECTED, rows.shapes))

    def against(self, y: np.ndarray) -> ScoredRows:
        """The selected rows, by their own mean."""
        if self.rows.own.setdefault("kind", "selected") != "selected":
            raise ValueError("Only the selected rows can be scored; leave out kind=.")
        selected = self._selected()
        return ScoredRows(
            y if selected is None else np.where(selected == 1, y, np.nan), self.predict()
        )


class HeckmanFit(Fit):
    """What `mf.heckman` returns."""

    rho = Statistic("The correlation of the two equations' errors.")
    selected = Statistic("The rows whose outcome is seen.")
    iterations = Statistic("The steps taken.")


SPEC = Spec(
    "heckman",
    "Heckman selection model",
    DEFINED | {"residuals", "sigma"},
    (
        Output("rho", public=True, headline=True),
        Output("selected", public=True, headline=True),
        ITERATIONS,
        PLAIN_ROOT,
    ),
    {"selection": "equation", "selected": "row"},
    without=(),
    counts=True,
    derives=WithCorrelations,
    predictor=_SelectionPredictor,
    comparison=LikelihoodTest,
    returns=HeckmanFit,
)


def _selection_starts(
    builder: LikelihoodBuilder, basis: Basis, intercept: bool, share: Any
) -> list:
    """Least squares of the selection on its basis, on a probit's scale at the selected `share`."""
    seen = builder.named[_SELECTED]
    level = ndtri(share)
    steepness = exp(-log_density(level))
    if intercept:
        return [level, *(steepness * builder.mean(z * seen) for z in basis.columns[1:])]
    return [steepness * builder.mean(z * (seen - 0.5)) for z in basis.columns]


def _stages(
    builder: LikelihoodBuilder, value: Any, y: Any, residual: Any, selection: Any, rho: Any
) -> list[CanonicalPart]:
    """Whether a row is selected, and then its outcome, whose pivot is its nearer tail's chance."""
    side = where(residual > 0, 1, -1)
    pivot = log_bivariate_ndtr(-side * residual, selection, side * rho) - log_ndtr(selection)
    outcome = continuous(value, pivot, y, builder.indices, builder.named[_SELECTED])
    return [*discrete([log_ndtr(selection), log_ndtr(-selection)], builder.indices), outcome]


@functools.lru_cache(16)
def _likelihood(
    regressors: int, intercept: bool, selection_intercept: bool, named: tuple
) -> tuple[Likelihood, Refitting]:
    """Its last mean counts the selected rows."""
    builder = LikelihoodBuilder(regressors, named)
    seen = builder.named[_SELECTED]
    z = [column for name, column in builder.named.items() if name.startswith("selection ")]
    # The outcome and its regressors are ignored where a row is not selected.
    *x, y = (where(seen, column, 0) for column in (*builder.x, builder.y))
    builder.usable = all_present([*x, y, *builder.named.values()])
    builder.invalid = builder.any_infinite([*x, y, *z]) + (seen * (1 - seen) != 0)
    y = builder.y = builder.derive(y)

    # The outcome starts from least squares on the selected rows, with ρ = 0.
    outcome_basis = builder.basis([seen, *x, y] if intercept else [*x, y])
    selection_basis = builder.basis([None, *z] if selection_intercept else z)
    *starts, scale = (builder.mean(column * y) for column in outcome_basis.columns)
    if intercept:
        starts[0] = 0  # since the origin is y's mean
    share = inside_unit(builder.mean(seen))
    selection_starts = _selection_starts(builder, selection_basis, selection_intercept, share)
    outcome = builder.linear(outcome_basis, starts)
    selection = builder.linear(selection_basis, selection_starts)
    rho_place = len(builder.starts)
    rho = builder.parameter(0, -NEARLY_ONE, NEARLY_ONE)
    sigma = builder.parameter(scale / sqrt(share), 0)
    origin = builder.fixed(builder.mean(y) / share) if intercept else 0  # a far y would drown xβ

    def with_rho(start: float) -> list:
        return [start if k == rho_place else usual for k, usual in enumerate(builder.starts)]

    residual = where(seen, y - origin - outcome, 0) / sigma
    limit = where(seen, (selection + rho * residual) / sqrt(1 - rho * rho), -selection)
    builder.count(seen)
    value = log_ndtr(limit) + seen * (log_density(residual) - log(sigma))
    model = builder.build(
        value,
        to_terms=centre_as_intercept(builder) if intercept else None,
        starts=list(map(with_rho, _OTHER_STARTS)),
        retries=list(map(with_rho, _RETRIED)),
        held_first=[rho_place],
    )
    stages = _stages(builder, value, y, residual, selection, rho)
    return model, Refitting(builder.tangent(model, stages), continuous=True)


def _in_doubt(tables: Tables) -> np.ndarray:
    distance = 1 - np.abs(tables.coef[:, _RHO])
    return is_unsettled(tables) | (distance < _CLEAR * tables.stderr[:, _RHO])


def _with_selected(sample: Sample) -> Sample:
    """With the column that says which rows are selected, from wherever the caller put it."""
    data = sample.data
    second = sample.source.second
    assert second is not None
    if second.response is not None:
        if _SELECTED in data.named:
            raise ValueError(
                "The formula in selection= says which rows are selected; do not pass selected=."
            )
        seen = as_yes_or_no(data.named[SECOND_RESPONSE], second.levels, "selection's response")
    else:
        seen = data.named.get(_SELECTED) or Block(~data.response.missing())
    return sample.replace(data=data.adding({_SELECTED: seen}))


def _refuse_selected_gaps(sample: Sample, settings: Options) -> None:
    """As `missing="raise"` asks. An unselected row needs no outcome, nor its regressors."""
    data = sample.data
    unseen = data.named[_SELECTED].floats() == 0

    def filled(block: Block) -> Block:
        return Block(np.where(unseen, 0.0, block.floats()))

    data = data.replace(regressors=[*map(filled, data.regressors)], response=filled(data.response))
    refuse_gaps(sample.replace(data=data, options=settings))


def _read(X: Design, y: Values | None, settings: Options) -> Sample:
    lenient = dataclasses.replace(settings, missing="drop")
    sample = _with_selected(read_sample(X, y, lenient))
    if settings.missing == "raise":
        # The rows as given have the caller's numbers, and the arranged ones have any clusters.
        _refuse_selected_gaps(_with_selected(read_columns(X, y, lenient, chunk=False)), settings)
        _refuse_selected_gaps(sample, settings)
    return sample


def _selection_equation(data: Data, intercept: bool, others: int) -> tuple[Data, list[int]]:
    """For a sandwich's tests of its terms, and of so many after them."""
    names = [name for name in data.named if name.startswith("selection ")]
    regressors = [data.named[name] for name in names]
    selection = data.replace(
        regressors=regressors, response=data.named[_SELECTED], intercept=intercept, noise=None
    )
    columns = [*range(intercept + len(names)), *[0 if intercept else ANY_COLUMN] * others]
    return selection.without(_SELECTED, *names), columns


def _report(sample: Sample, found: Maximised, method: Refitting) -> Tables:
    tables = found.tables
    selected = np.rint(found.means[:, -1] * found.weight)
    settle_correlation(tables, tables.coef.shape[1] + _RHO)
    edge = tables.has(BOUNDARY)
    tables.stderr[edge] = tables.outputs["error_scale"][edge] = np.nan
    use_t_tests(sample, tables, selected)
    calibrate(sample.runner, found, method, left_out=edge[:, None])
    unknown = tables.has(SEPARATED) & np.isnan(tables.stderr[:, _RHO])
    tables.outputs["rho"] = np.where(unknown, np.nan, tables.coef[:, _RHO])
    tables.outputs["sigma"] = tables.coef[:, _SIGMA].copy()
    tables.outputs["selected"] = selected
    return tables


@estimator(SPEC)
def heckman(
    X: Design,
    y: Values | None = None,
    *,
    selection: Design,
    selected: PerRow | None = None,
    method: Literal["ml", "twostep"] = "ml",
    max_iter: int = 200,
    **options: Unpack[Keywords],
) -> HeckmanFit:
    """A regression whose outcome is seen only where a probit, with correlated errors, says yes.

    Parameters
    ----------
    X, y, **options
        As for `censored`. They are ignored in rows that are not selected.
    selection : formula, or regressors shaped like X
        Such as "works ~ age + kids". It should have a regressor that the outcome lacks.
    selected : yes or no for each row, optional
        For regressors as `selection`. By default the rows in which y is not missing.
    method : {"ml", "twostep"}
        Maximum likelihood, from several starts; or a probit and then least squares with its inverse
        Mills ratio, with Heckman's corrected errors.
    max_iter : int
        The most steps of Newton's method from each start. A fit that needs more is `NOT_CONVERGED`.

    Returns
    -------
    HeckmanFit
        Its terms are the outcome's, "selection:term", and then "rho" and "sigma", or for two steps
        "inverse_mills". Both have `rho` and `sigma`. `predict` gives xβ; with kind="selected" the
        mean of the selected rows, and with kind="probability" their chance. At ρ = ±1 the fit is
        `BOUNDARY`, and has no errors.

    References
    ----------
    Heckman, J. J. (1979). Sample selection bias as a specification error. Econometrica, 47,
    153–161.

    Examples
    --------
    >>> x, z, u, e = np.random.default_rng(0).normal(size=(4, 5000))
    >>> y = np.where(x + z + u > 0, 1 + 2 * x + 0.6 * u + 0.8 * e, np.nan)
    >>> mf.heckman(x, y, selection=np.c_[x, z]).coef[[0, 1, -2]].round(1)
    array([1. , 2. , 0.6])
    """
    check_choice(method, "method", ("ml", "twostep"))
    if selection is None:
        raise TypeError("heckman needs selection=, a formula or regressors.")
    sample = _read(X, y, Options.of(SPEC, options, selection=selection, selected=selected))
    names = design_names(sample)
    second = sample.source.second
    assert second is not None
    data = prepared(sample, _SELECTED, *(f"selection {k}" for k in range(len(second.names))))
    selection_names = [INTERCEPT, *second.names] if second.intercept else second.names
    terms = [*names, *(f"selection:{name}" for name in selection_names)]
    equation = _selection_equation(data, second.intercept, 1 if method == "twostep" else 2)
    if method == "twostep":
        settings = read_covariance(sample), check_max_iter(max_iter), sample.options.calibrated
        tables = fit_two_steps(sample.runner, data, second.intercept, *settings)
        terms.append("inverse_mills")
        return conclude(
            sample, tables, terms, names, equation, undefined=sorted(LIKELIHOOD), method=method
        )
    terms += ["rho", "sigma"]
    model, testing = _likelihood(data.width, data.intercept, second.intercept, tuple(data.named))
    found = maximise(sample, data, model, len(terms), max_iter, in_doubt=_in_doubt)
    return conclude(sample, _report(sample, found, testing), terms, names, equation, method=method)
