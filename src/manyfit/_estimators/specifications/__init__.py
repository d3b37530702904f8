"""A formula's terms under every subset of some controls.

`controls.py` finds the columns. Classical errors come from one pass over the rows (`one_pass.py`,
`kernel.py`), and any others from a fit of each subset (`one_by_one.py`).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from ..._engine.machine import check_memory
from ..._engine.tables import Tables, fit_bytes
from ..._inputs.containers.frames import library_of
from ..._inputs.containers.source import INTERCEPT
from ..._inputs.formula.text.limits import quoted
from ..._inputs.formula.text.parts import is_one_sided
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._inputs.sample import Sample
from ..._kernels.batch.results import STATUS_BITS
from ..._results.collinearity import column_parents
from ..._results.description import Description
from ..._results.finish import describe_sample
from ..._results.trouble import warn_of_trouble
from ..._spec import LIKELIHOOD, SQUARES, WALD, Spec
from .controls import PooledCoding, pooled_coding, read_controls
from .narrowing import Narrowing
from .one_by_one import fit_from_rows
from .one_pass import fit_in_one_pass
from .results import SpecificationsFit, SubsetStatistics, subset_labels

_MOST_CONTROLS = 62  # a subset is the bits of an integer
SPEC = Spec(
    "specifications",
    "Least squares under each subset of the controls",
    (WALD | SQUARES | LIKELIHOOD) - {"predict_interval", "compare"},
    without=("intercept", "window", "dim"),
    counts=True,
    absorbs=True,
    returns=SpecificationsFit,
    derives=SubsetStatistics,
)


def _check_input(formula: Any, frame: Any) -> None:
    if not isinstance(formula, str) or is_one_sided(formula):
        raise TypeError(
            "mf.specifications takes a formula with a response, as in mf.specifications('y ~ x', "
            "frame, controls=['a', 'b']). A dict of arrays will do for the frame."
        )
    if library_of(frame) in ("dask", "pyspark"):
        raise TypeError("mf.specifications takes a frame in memory; collect the columns it uses.")


def _check_size(
    controls: int, problems: int = 1, regressors: int = 0, robust: bool = False
) -> None:
    """The defaults give the least that any such call needs."""
    advice = "Each control doubles that: move some into the formula, or join them as 'a + b'."
    if controls > _MOST_CONTROLS:
        raise MemoryError(f"{controls} controls have 2**{controls} subsets. {advice}")
    subsets = 1 << controls
    size = subsets * (problems * fit_bytes(regressors) * (1 + robust) + controls)
    check_memory(size, f"The {problems * subsets:,} fits of {controls} controls", advice)


def _describe(sample: Sample, formula: str, coding: PooledCoding) -> Description:
    own = coding.without_controls(formula)
    names = tuple(column.name for column in own.columns or [])
    description = describe_sample(sample)
    axis = len(description.shape)
    return description.replace(
        shape=(*description.shape, 1 << len(coding.controls)),
        response_axes=description.response_axes + 1,
        labels=[*description.labels, *subset_labels(coding.controls, axis)],
        terms=(INTERCEPT, *names) if description.intercept else names,
        coding=own,
        effects=(),
    )


def _warn(tables: Tables, description: Description, controls: int) -> None:
    """It names a subset by its number alone."""
    if tables.seen & STATUS_BITS:
        numbered = description.replace(labels=description.labels[:-controls])
        warn_of_trouble(numbered, tables.status(), "See fit.status and fit.keys.")


def specifications(
    formula: str, frame: Any, controls: Sequence[str], **options: Unpack[Keywords]
) -> SpecificationsFit:
    """Least squares of a formula with each subset of some controls added, on the same rows.

    Parameters
    ----------
    formula, frame
        As for `ols`, with the frame in memory. The formula's terms are in every fit, and are the
        ones reported. It may have several responses, and absorbed effects.
    controls : list of str
        Each is a column's name or any term of a formula, such as "C(region)", "bs(age, df=4)" or
        "a:b". Terms that are joined, as in "a + b", come and go together.
    **options
        Those of `ols`, but for `window`, `dim` and `intercept`. Classical errors take one pass over
        the rows for all subsets. Any other `cov` takes a fit of each.

    Returns
    -------
    SpecificationsFit
        With a last axis of subsets, after any groups and responses. Subset k has control j if bit j
        of k is set, and `keys` say so by name. A row with a gap in any control is left out of every
        fit, as if its response were missing. `rank`, `r2`, `aic` and the like are of the whole
        model. The controls' coefficients are not kept, so it does not predict.

    References
    ----------
    Simonsohn, Simmons and Nelson (2020). Specification curve analysis. Nature Human Behaviour 4,
    1208–1214.

    Examples
    --------
    >>> frame = {"y": [1, 3, 2, 5, 4, 7], "x": [0, 1, 2, 3, 4, 5], "z": [0, 1, 0, 1, 0, 2]}
    >>> fit = mf.specifications("y ~ x", frame, controls=["z", "I(x**2)"])
    >>> fit.term("x").coef.round(2)
    array([1.03, 0.72, 0.58, 0.88])
    >>> fit.keys["z"]
    array([False,  True, False,  True])
    """
    _check_input(formula, frame)
    settings = Options.of(SPEC, options)
    names = read_controls(controls)
    _check_size(len(names))
    coding = pooled_coding(formula, frame, names, settings)
    sample = read_sample(coding, frame, settings)
    pool = coding.pool
    assert pool is not None
    if not (sample.data.intercept or len(pool.terms)):
        raise ValueError(
            f"The formula {quoted(formula)} has no term to report; add one, as in 'y ~ x'."
        )
    is_classical = settings.cov == "classical"
    _check_size(len(names), sample.data.count, len(pool.terms), robust=not is_classical)
    solve = fit_in_one_pass if is_classical else fit_from_rows
    tables = solve(sample, pool, Narrowing(pool.terms, column_parents(coding)))
    description = _describe(sample, formula, coding)
    _warn(tables, description, len(names))
    return SpecificationsFit(tables, description, settings.threads)
