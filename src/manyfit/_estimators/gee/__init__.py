"""Generalised estimating equations. The model is stated in `kernel.py`."""

import functools
from typing import Any, Literal, Unpack

import numpy as np

from ..._checks import check_choice, check_max_iter
from ..._engine.data import Data
from ..._engine.runner import Runner
from ..._engine.solving.covariance import DF_JOINT, errors_from_meat
from ..._engine.solving.iteration import OutputTable, first_pass, for_each_resident
from ..._engine.tables import Tables, unpack
from ..._inputs.arranging import series_of
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._inputs.sample import Sample
from ..._kernels.batch.results import COV_UNDEFINED, FAILED, INVALID_DATA
from ..._kernels.inference.scores import CR2, CR3
from ..._kernels.math.families import Family
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._results.statistics import Statistics, cached
from ..._spec import ERROR_FACTOR, F_TEST, ITERATIONS, PREDICTS, WALD, Output, Spec
from ..._types import Design, PerRow, Values
from .. import glm
from ..common import counted, run_in_slabs
from ..families.names import FamilyName, LinkName, check_family, family_of, response_range
from ..families.prediction import FamilyPredictor
from ..glm.solving import fit_plainly, method_of
from . import kernel
from .working import AR1, CORRELATIONS, INDEPENDENCE, MOST_WAVES, UNSTRUCTURED

_ERRORS = {"CR2": CR2, "CR3": CR3, "CR0": kernel.UNCORRECTED, None: kernel.MODEL_BASED}
_LEAST_VARIANCE = 1e-10  # as a share of the model's: a term that no group's residuals bear on
# Of terms / (groups − 1), for the least eigenvalue. `test_gee.py` shows what a greater one costs.
FLOOR_POWER = 1.5


class _EquationStatistics(Statistics):
    @cached
    def family(self) -> Family:  # type: ignore[override]
        return family_of(self.description.settings)


class GEEFit(Fit):
    """What `mf.gee` returns."""

    correlation = Statistic("The working one; if unstructured, a matrix over the times.")
    dispersion = Statistic("The mean squared Pearson residual.")
    iterations = Statistic("The steps taken.")


SPEC = Spec(
    "gee",
    "Generalised estimating equations",
    PREDICTS | WALD | F_TEST | {"anova"},
    (Output("correlation", per="any", public=True), Output("dispersion", public=True), ITERATIONS),
    {"groups": "key", "on": "order", "offset": "row"},
    derives=_EquationStatistics,
    predictor=FamilyPredictor,
    response_range=response_range,
    returns=GEEFit,
)


def _correlation_matrices(cells: np.ndarray, waves: np.ndarray) -> np.ndarray:
    """From their packed triangles, with NaN beyond each fit's own number of waves."""
    size = int(np.fmax.reduce(waves, initial=1))
    lower = np.tril(unpack(cells[:, : size * (size + 1) // 2], size), -1)
    known = np.arange(size) < waves[:, None]
    return np.where(known[:, None] & known[..., None], lower + lower.mT + np.eye(size), np.nan)


def _model_errors(tables: Tables) -> np.ndarray:
    """Those of the working correlation, which the kernel leaves in units of its own."""
    outputs = tables.outputs
    return tables.stderr * np.sqrt(outputs["dispersion"] / outputs["error_scale"] ** 2)[:, None]


def _add_errors(runner: Runner, tables: Tables, model_errors: np.ndarray) -> None:
    """The sandwich's. One that is next to nothing beside the working model's is unknown."""
    outputs = tables.outputs
    outputs["meat"] = np.ascontiguousarray(outputs["meat"])
    errors_from_meat(runner, tables)
    groups = outputs["clusters"][:, None]
    unknown = (groups < 2) | (tables.stderr < np.sqrt(_LEAST_VARIANCE) * model_errors)
    tables.stderr[unknown] = np.nan
    tables.flags[unknown.any(axis=1) & ~tables.has(FAILED)] |= COV_UNDEFINED
    if unknown.any():
        tables.seen |= COV_UNDEFINED


def _set_textbook_df(tables: Tables, errors: int) -> None:
    """Satterthwaite's for CR2, groups − 1 for CR3, and otherwise those of z."""
    outputs = tables.outputs
    del outputs[ERROR_FACTOR.name], outputs[DF_JOINT]
    df = outputs["df_terms"]
    if errors != CR2:
        df = outputs["clusters"][:, None] - 1 if errors == CR3 else np.inf
    outputs["df_terms"] = np.where(np.isnan(tables.stderr), np.nan, df)


def _calibrate(tables: Tables, equations: kernel.Equations, model_errors: np.ndarray) -> None:
    """Two allowances that the design cannot give."""
    outputs = tables.outputs
    groups = outputs["clusters"][:, None]
    rank = tables.rank[:, None]
    df = outputs["df_terms"]
    factor = outputs[ERROR_FACTOR.name]
    if equations.counts:
        # Groups may differ alike by chance, and the sandwich then sees next to no noise. It gets
        # at least what Morel, Bokossa and Neerchal (2003, Biometrical Journal 45) would add to it.
        share = rank / np.maximum(groups - rank, 2 * rank)
        factor = np.fmax(factor, np.sqrt(share) * model_errors / tables.stderr)
    if equations.errors != CR2 and equations.correlation != INDEPENDENCE:
        # With no floor, the correlation is fitted to the groups as freely as a term is.
        spare = groups - rank - 1
        df = np.minimum(df, np.maximum(spare, 1))
        factor = np.where((spare < 1) & (tables.stderr > 0), np.inf, factor)
    unknown = np.isnan(tables.stderr)
    outputs["df_terms"] = np.where(unknown, np.nan, df)
    outputs[ERROR_FACTOR.name] = np.where(unknown, np.nan, factor)
    outputs["df_test"] = np.where(groups > 1, groups - 1, np.nan)[:, 0]


def _fit_independent(runner: Runner, data: Data, settings: dict) -> Tables:
    linear = settings["family"] == "gaussian" and settings["link"] == "identity"
    if linear and "offset" not in data.named:
        return first_pass(runner, data)
    return Tables(fit_plainly(runner, data, method_of(settings), glm.SPEC).results, {})


@np.errstate(all="ignore")
def _solve(runner: Runner, data: Data, settings: dict, equations: kernel.Equations) -> Tables:
    tables = _fit_independent(runner, data, settings)
    data = data.adding({"offset": data.named.get("offset", data.constant(0.0))})
    data = data.using("offset", "groups", "wave")
    output_table = OutputTable(SPEC, kernel.STATISTICS, tables)
    unstructured = equations.correlation == UNSTRUCTURED
    cells = np.empty((data.count, MOST_WAVES * (MOST_WAVES + 1) // 2 if unstructured else 1))
    arguments = equations, tables.results, output_table.values, cells
    output_table.close(for_each_resident(runner, data, kernel.fit_equations, *arguments, effort=20))
    outputs = tables.outputs
    unsolved = np.isnan(outputs["dispersion"])
    waves = np.where(unsolved, np.nan, outputs.pop("waves"))
    if unstructured:
        outputs["correlation"] = _correlation_matrices(cells, waves)
    else:
        outputs["correlation"] = np.where(unsolved, np.nan, cells[:, 0])
    model_errors = _model_errors(tables)
    if equations.errors == kernel.MODEL_BASED:
        del outputs["meat"]
    else:
        _add_errors(runner, tables, model_errors)
    if equations.calibrated:
        _calibrate(tables, equations, model_errors)
    else:
        _set_textbook_df(tables, equations.errors)
    return tables


def _with_waves(sample: Sample, on: PerRow | None) -> Sample:
    """Number the distinct times. The rows are already in their order."""
    times: Any = series_of(sample, on).times
    is_new = np.append(False, times[1:] != times[:-1])
    return sample.with_column("wave", np.cumsum(is_new)[: len(times)])


def _fits_without_times(sample: Sample, settings: dict, equations: kernel.Equations) -> bool:
    """Whether a single problem has a fit under independence, so that only its times are wrong."""
    independent = equations._replace(correlation=INDEPENDENCE)
    tables = _solve(sample.runner, counted(sample, sample.data), settings, independent)
    return not tables.has(FAILED)[0]


@estimator(SPEC)
def gee(
    X: Design,
    y: Values | None = None,
    *,
    groups: PerRow,
    family: FamilyName = "gaussian",
    link: LinkName | None = None,
    corr: Literal["exchangeable", "independence", "ar1", "unstructured"] = "exchangeable",
    on: PerRow | None = None,
    sandwich: Literal["CR2", "CR3", "CR0"] | None = "CR2",
    offset: PerRow | None = None,
    power: float | None = None,
    max_iter: int = 200,
    **options: Unpack[Keywords],
) -> GEEFit:
    """Population-averaged effects from rows that are correlated within groups.

    Parameters
    ----------
    X, y, family, link, offset, power, **options
        As for `glm`, without `cov` and the negative binomial.
    groups : keys shaped like `weights`, or a column's name
        The rows may come in any order.
    corr : {"exchangeable", "independence", "ar1", "unstructured"}
        The working correlation. A wrong one costs precision, and leaves the errors valid.
    on : array or column name, optional
        For the last two, each row's time. The fit's distinct times are the steps, up to 32 if
        unstructured. By default a row's place in its group is its time, and a gap takes a place.
        Ordered categories follow their declared order.
        Under any `corr`, a row with no time is left out.
    sandwich : {"CR2", "CR3", "CR0", None}
        CR2 corrects for few groups, CR3 is Mancl and DeRouen's, CR0 is the plain one, and None
        trusts the working correlation. Tests allow for the error's bias, on Satterthwaite's degrees
        of freedom; counts have fewer if few groups' scores matter. With `tests="textbook"`, CR2 has
        Satterthwaite's, CR3 groups − 1, and the others z tests.
    max_iter : int
        The most steps of Fisher scoring. A fit that needs more is `NOT_CONVERGED`.

    Returns
    -------
    GEEFit
        With `correlation`, `dispersion` and `clusters` too. A correlation that had to be held
        within its range gives `BOUNDARY`, and a group with one time twice `INVALID_DATA`.

    References
    ----------
    Liang and Zeger (1986). Longitudinal data analysis using generalized linear models.
    Biometrika 73, 13–22.

    Mancl and DeRouen (2001). A covariance estimator for GEE with improved small-sample properties.
    Biometrics 57, 126–134.

    Bell and McCaffrey (2002). Bias reduction in standard errors for linear regression with
    multi-stage samples. Survey Methodology 28, 169–181.

    Examples
    --------
    >>> y = [1, 3, 2, 5, 4, 5, 6, 8, 3, 3, 2, 6]
    >>> fit = mf.gee([0, 1] * 6, y, groups=np.arange(12) // 2)
    >>> fit.coef.round(3), fit.df_terms.round(3)
    (array([3., 2.]), array([5., 5.]))
    """
    check_choice(corr, "corr", CORRELATIONS)
    if not isinstance(sandwich, str | None) or sandwich not in _ERRORS:
        raise ValueError(f"sandwich is {sandwich!r}; pass 'CR2', 'CR3', 'CR0' or None.")
    if family == "negative_binomial" or groups is None:
        raise ValueError(
            "gee needs groups=, and for counts family='poisson', which allows for any dispersion."
        )
    settings = check_family(family, link, None, power)
    sample = read_sample(X, y, Options.of(SPEC, options, groups=groups, on=on, offset=offset))
    kind = CORRELATIONS.index(corr)
    timed = kind >= AR1 and on is not None
    if timed:
        sample = _with_waves(sample, on)
    equations = kernel.Equations(
        family=family_of(settings),
        correlation=kind,
        errors=_ERRORS[sandwich],
        levels=sample.spans["groups"],
        timed=timed,
        max_iter=check_max_iter(max_iter),
        calibrated=sample.options.calibrated,
        counts=settings["family"].endswith(("binomial", "poisson")),
        floor_power=FLOOR_POWER,
    )
    solve = functools.partial(_solve, settings=settings, equations=equations)
    tables = run_in_slabs(sample, solve, 3)
    invalid = kind >= AR1 and not sample.data.axes and tables.has(INVALID_DATA)[0]
    if invalid and _fits_without_times(sample, settings, equations):
        raise ValueError(
            f"corr={corr!r} needs each time at most once in a group, and 'unstructured' at most "
            f"{MOST_WAVES} distinct times. Pass the number of each row's visit as on=."
        )
    return finish(sample, tables, **settings, corr=corr, sandwich=sandwich or "none")
