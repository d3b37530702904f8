"""The mixed model for repeated measures (MMRM). The methods are in `_kernels/variance/visits`."""

import functools
from typing import Any

import numpy as np

from ..._checks import check_choice
from ..._engine.data import Data
from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from ..._engine.solving.iteration import first_pass, for_each_resident
from ..._engine.tables import Tables
from ..._inputs.arranging import arrange
from ..._inputs.options import Options
from ..._inputs.parsing import read_unarranged
from ..._inputs.random_terms import LEVELS_OF
from ..._inputs.sample import Sample
from ..._kernels.batch.results import FAILED, INVALID_DATA, NOT_CONVERGED
from ..._kernels.variance.strata import PER_RESIDUAL
from ..._kernels.variance.visits.fitting import SCALARS, VisitsMethod, fit_visits
from ..._kernels.variance.visits.structures import STRUCTURES, UNSTRUCTURED
from ..._results.finish import finish
from ..._results.trouble import NAMED, blame, usable_rows
from ..common import run_in_slabs
from .solving import less_offset, partition_marks
from .visits import number_visits

_EFFORT = 12  # for each visit, roughly, in fits by least squares
_EXACT = 1e-8  # residuals that are so small a share of the response are its rounding


def first_cells(residual: str, visits: int) -> np.ndarray:
    """The first of the covariance's parameters in each stratum, and their end.

    A variance for each visit, beside one correlation, is a mean square of its own. Pooling their
    degrees of freedom would fail in the far tail, as Welch's test does.
    """
    if residual == "heterogeneous_ar1":
        return np.array([0, *range(2, visits + 2)])
    return np.array([0, 2 if residual == "ar1" else visits * (visits + 1) // 2])


def _widths(method: VisitsMethod, tables: Tables) -> dict[str, int]:
    """Of the runs that follow the SCALARS in a fit's row."""
    cells = int(method.first_cells[-1])
    strata = len(method.first_cells) - 1
    terms = tables.regressors + 1
    triangle = terms * (terms + 1) // 2
    widths = {
        "df_terms": tables.coef.shape[1],
        "column_marks": tables.regressors,
        "error_cov": method.visits**2,
        "variance_df": method.visits,
    }
    if not method.calibrated:
        return widths | {"variance_changes": cells * (triangle + terms + 1)}
    return widths | {
        "additions": (method.visits if method.structure == UNSTRUCTURED else 1) * (1 + triangle),
        "strata": PER_RESIDUAL + 3 * cells + (cells + 2 * strata) * triangle,
    }


@np.errstate(all="ignore")
def _solve(runner: Runner, data: Data, method: VisitsMethod) -> Tables:
    data = less_offset(data).using(LEVELS_OF.format(0), "on")
    tables = first_pass(runner, data)
    widths = _widths(method, tables)
    edges = np.cumsum([len(SCALARS), *widths.values()])
    check_memory(8 * data.count * int(edges[-1]), f"The covariances of {data.count:,} fits")
    table = np.empty((data.count, edges[-1]))
    arguments = method, tables.results, table
    tables.seen = for_each_resident(
        runner, data, fit_visits, *arguments, effort=_EFFORT * method.visits
    )
    scalars, *runs = np.split(table, edges[:-1], axis=1)
    outputs = dict(zip(SCALARS, scalars.T, strict=True)) | dict(zip(widths, runs, strict=True))
    outputs["iterations"] = np.nan_to_num(outputs["iterations"]).astype(np.int64)
    outputs["error_cov"] = outputs["error_cov"].reshape(data.count, method.visits, method.visits)
    tables.outputs = outputs
    return tables


def _check_arguments(options: Options, residual: Any) -> None:
    check_choice(residual, "residual", STRUCTURES)
    if "on" not in options.own or "groups" not in options.own:
        raise ValueError(
            f"residual={residual!r} needs each row's subject as groups=, and its visit as on=. The "
            "formula then has no random terms."
        )
    if options.freq_weights is not None:
        raise ValueError("A subject has each visit once, so residual= takes no freq_weights.")


def _refuse_repeats(sample: Sample, tables: Tables) -> None:
    """For a single fit that has nothing else wrong with it."""
    if sample.data.axes or not tables.has(INVALID_DATA)[0]:
        return
    if not first_pass(sample.runner, less_offset(sample.data).using()).has(FAILED)[0]:
        raise ValueError(
            "Some subject has two rows at one visit. Keep one, or their mean; or if subjects are "
            "numbered afresh in each arm or site, pass both keys, as in groups='site:id'."
        )


def _has_exact_visit(data: Data, fit: int) -> bool:
    """Whether the terms can fit all of a visit's rows, though there are some to spare.

    The likelihood then grows without bound as that visit's variance goes to zero.
    """
    rows = np.vstack(list(usable_rows(data, fit, ["on"])))
    response, _, visits = rows.T[:3]
    design = np.column_stack([np.full(len(rows), float(data.intercept)), rows[:, 3:]])
    for visit in np.unique(visits):
        X = design[visits == visit]
        y = response[visits == visit]
        coef, _, rank, _ = np.linalg.lstsq(X, y)
        if rank < len(y) and np.linalg.norm(y - X @ coef) <= _EXACT * np.linalg.norm(y):
            return True
    return False


def _blame_exact_visits(data: Data, tables: Tables) -> None:
    """Among the fits that a warning will name."""
    is_exact = np.zeros(len(tables), bool)
    for fit in np.flatnonzero(tables.has(NOT_CONVERGED))[:NAMED]:
        is_exact[fit] = _has_exact_visit(less_offset(data), fit)
    blame(tables, is_exact, "exact visit")


def fit_repeated(
    X: Any, y: Any, options: Options, residual: str, visits: Any, reml: bool, max_iter: int
) -> Any:
    """The arguments are those of `mixed`."""
    _check_arguments(options, residual)
    sample = read_unarranged(X, y, options)
    if len(sample.effects) > 1:
        raise ValueError(
            "residual= takes one factor as groups=, the subjects. If several keys name a subject, "
            "join them, as in groups='site:id'."
        )
    sample, names = number_visits(sample, visits, residual == "unstructured")
    sample = arrange(sample)
    count = max(len(names), 1)
    method = VisitsMethod(
        structure=STRUCTURES.index(residual),
        visits=count,
        levels=sample.effects[0].levels(),
        first_cells=first_cells(residual, count),
        reml=reml,
        calibrated=options.calibrated,
        max_iter=max_iter,
    )
    tables = run_in_slabs(sample, functools.partial(_solve, method=method), 6)
    _refuse_repeats(sample, tables)
    _blame_exact_visits(sample.data, tables)
    return finish(
        sample.replace(effects=()),
        tables,
        undefined=[] if residual == "ar1" else ["sigma"],
        memory=partition_marks(sample),
        family="gaussian",
        link="identity",
        method="REML" if reml else "ML",
        residual=residual,
        visits=names,
    )
