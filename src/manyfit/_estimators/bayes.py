import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from .._engine.data import NO_FLOATS, Data
from .._engine.least_squares import least_squares
from .._engine.tables import Tables
from .._inputs.containers.arrays import as_block
from .._inputs.containers.source import INTERCEPT
from .._inputs.options import Keywords, Options
from .._inputs.sample import read_sample
from .._kernels.refit.shrink import Prior
from .._pipelines.dispatch import estimator
from .._results.finish import finish
from .._results.fit import Fit
from .._spec import ERRORS, NEW_ROW, PREDICTS, Output, Spec
from .._types import Design, Values
from .common import in_order_of_terms, run, unpenalised
from .shrinkage import fit_shrunk


@dataclasses.dataclass(frozen=True, eq=False)
class NormalInverseGamma:
    """The prior β | σ² ~ N(mean, σ²·precision⁻¹), σ² ~ InverseGamma(shape, scale).

    `mean` is a number or has a value per term, the intercept included. `precision` is a number,
    a diagonal or a matrix. Labels are matched to the terms. Zeros make the prior flat, which is
    the default.
    """

    mean: Any = 0.0
    precision: Any = 0.0
    shape: float = 0.0
    scale: float = 0.0
    _given: dict = dataclasses.field(init=False, repr=False)  # with their labels

    def __post_init__(self) -> None:
        given = {name: copy.deepcopy(getattr(self, name)) for name in ("mean", "precision")}
        object.__setattr__(self, "_given", given)
        for name, most in {"mean": 1, "precision": 2, "shape": 0, "scale": 0}.items():
            value = getattr(self, name)
            value = list(value.values()) if isinstance(value, Mapping) else value
            value = np.array(as_block(value, f"The prior's {name}").floats())
            if value.ndim > most or not np.isfinite(value).all():
                raise ValueError(f"The prior's {name} must be finite, with at most {most} axes.")
            if (
                name != "mean"
                and (np.diagonal(value) if value.ndim == 2 else value).min(initial=0) < 0
            ):
                raise ValueError(f"The prior's {name} is negative; it must be 0 or more.")
            object.__setattr__(self, name, value[()])
        if self.precision.ndim == 2:
            _root(self.precision)


def _root(precision: np.ndarray) -> np.ndarray:
    """Independent rows R with RᵀR the precision."""
    if precision.shape[0] == precision.shape[1] and np.allclose(precision, precision.T, 1e-10, 0):
        lengths = np.sqrt(np.diagonal(precision))
        unit = np.where(lengths > 0, lengths, 1)
        values, vectors = np.linalg.eigh(precision / unit / unit[:, None])
        if values.min(initial=0) > -1e-13:
            return (vectors * np.sqrt(values.clip(0))).T[values > 1e-13] * lengths
    raise ValueError("The prior's precision must be a symmetric, positive semi-definite matrix.")


def _arrange(prior: NormalInverseGamma, terms: tuple[str, ...], regressors: int) -> Prior:
    mean, precision = (
        in_order_of_terms(v, terms, f"The prior's {k}") for k, v in prior._given.items()
    )
    if np.ndim(precision) == 2 and hasattr(precision, "T"):
        precision = in_order_of_terms(precision.T, terms, "The prior's precision")
    prior = NormalInverseGamma(mean, precision, prior.shape, prior.scale)
    count, precision = len(terms), prior.precision
    for name, value in ("mean", prior.mean), ("precision", precision):
        if set(value.shape) - {count}:
            raise ValueError(
                f"The prior's {name} has shape {value.shape}, but there are {count} terms: "
                f"{', '.join(terms[:20])}."
            )
    root = _root(precision if precision.ndim == 2 else np.eye(count) * precision)
    upper, rows = np.linalg.qr(root, "r"), np.zeros((regressors + 1, regressors + 2))
    first = regressors + 1 - count
    rows[first : first + len(upper), first:] = np.column_stack(
        [upper, upper @ np.broadcast_to(prior.mean, count)]
    )
    constant = math.nan
    if len(root) == count and prior.shape > 0 and prior.scale > 0:
        constant = np.log(np.abs(np.diagonal(upper))).sum() + prior.shape * math.log(prior.scale)
    return Prior(
        rows, NO_FLOATS, count - len(root), float(prior.shape), float(prior.scale), constant
    )


SPEC = Spec(
    "bayes",
    "Bayesian regression",
    PREDICTS | ERRORS | {"rss", "sigma", "r2", NEW_ROW},
    (Output("log_evidence", "The log marginal likelihood."),),
    {"prior": "terms"},
)


@estimator(SPEC)
def bayes(
    X: Design,
    y: Values | None = None,
    prior: NormalInverseGamma | None = None,
    **options: Unpack[Keywords],
) -> Fit:
    """The conjugate normal–inverse-gamma model.

    Parameters
    ----------
    X, y, **options
        As for `ols`, without `cov`. There may be more terms than rows.
    prior : NormalInverseGamma, optional
        By default flat, which gives the numbers of `ols`.

    Returns
    -------
    Fit
        The coefficients' posterior is Student's t with `df_resid` degrees of freedom, centre
        `coef` and scale `stderr`. `conf_int` gives credible intervals and `predict_interval`
        predictive ones. `log_evidence` is the log marginal likelihood; NaN if the prior is
        improper.

    Examples
    --------
    >>> prior = mf.NormalInverseGamma(mean=0, precision=[0.01, 0.5], shape=1, scale=1)
    >>> mf.bayes([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7], prior=prior).coef.round(3)
    array([1.161, 1.002])
    """
    prior = NormalInverseGamma() if prior is None else prior
    if not isinstance(prior, NormalInverseGamma):
        raise TypeError(
            f"prior is a {type(prior).__name__}; pass mf.NormalInverseGamma(mean, precision, "
            "shape, scale)."
        )
    sample = read_sample(X, y, Options.of(SPEC, options))
    terms = (*[INTERCEPT] * sample.data.intercept, *sample.source.names)
    arranged = _arrange(prior, terms, sample.data.width)

    def solve(data: Data, _: Any) -> Tables:
        fitted = least_squares(sample.runner, unpenalised(data))
        return fit_shrunk(sample.runner, SPEC, fitted, arranged, shared=True)

    return finish(sample, run(sample, solve))
