"""The test of a model against a bigger one."""

import warnings

import numpy as np

from .._engine import models
from .._inputs.keys import plain_keys
from .._kernels.results import BOUNDARY, CENTRED, LOG_WEIGHTS
from .._status import FitWarning, user_stacklevel
from . import collinearity, hypotheses
from .hypotheses import Test, shaped
from .nesting import are_nested
from .statistics import Statistics

_SAME = 1e-8  # two fits of the same rows agree on a sum of squares to within this share
_WORSE = 1e-6  # per row: a statistic further below zero is no rounding, so the fits were not nested
_NOT_NESTED = (
    "the first is not nested in the second, as far as the fits show. Compare other models by their "
    "aic; if you know that these are nested, pass nested=True"
)


def _refuse(reason: str) -> ValueError:
    return ValueError(f"The two fits cannot be compared: {reason}.")


def _marks_of_rows(small: Statistics, big: Statistics, both: np.ndarray) -> list[list[np.ndarray]]:
    """Pairs of numbers that depend on the rows, and not on the model."""
    fits = small, big
    for name in "response_checksum", "response_norm":
        if any(has := [name in fit.tables.extras for fit in fits]):
            return [[getattr(fit, name) for fit in fits]] if all(has) else []
    if (small.has(CENTRED) != big.has(CENTRED))[both].any():
        return [[np.hypot(collinearity.fitted_norms(fit), fit.residual_norm) for fit in fits]]
    return [[fit.total_norm for fit in fits]]


def _check_same_rows(small: Statistics, big: Statistics, both: np.ndarray) -> None:
    differs = small.count != big.count
    if not big.description.settings.get("estimates_correlation"):
        logs = [s.tables.results.summary[:, LOG_WEIGHTS:].sum(axis=1) for s in (small, big)]
        differs |= np.abs(logs[0] - logs[1]) > _SAME * small.count
    for a, b in _marks_of_rows(small, big, both):
        differs |= np.abs(a - b) > _SAME * np.maximum(np.abs(a), np.abs(b))
    if count := np.count_nonzero(differs & both):
        raise _refuse(
            f"in {count:,} of them the rows, responses, offsets or weights differ. A gap in a "
            "column that only one uses drops that row from it alone; drop such rows from both"
        )


def _check_comparable(small: Statistics, big: Statistics) -> np.ndarray:
    """Returns where both have a fit."""
    a, b = small.description, big.description
    for description in (a, b):
        description.require("compare")
        if description.cov != "classical":
            raise _refuse(
                f"the test assumes classical errors, not {description.cov}. Use big.test(...)"
            )
    if a.family != b.family:
        raise _refuse("their families or links differ")
    for name in "dispersion", "correlation":
        if bool(a.settings.get(f"estimates_{name}")) != bool(b.settings.get(f"estimates_{name}")):
            raise _refuse(f"only one of them estimates its {name}")
    if a.shape != b.shape:
        raise _refuse(f"their shapes are {a.shape} and {b.shape}")
    keys = [[plain_keys(k.values).astype(str).tolist() for k in d.varying("group")] for d in (a, b)]
    if keys[0] != keys[1]:
        raise _refuse("their groups differ")
    both = ~(small.failed | big.failed)
    _check_same_rows(small, big, both)
    if len(a.terms) >= len(b.terms):
        raise _refuse(
            f"the first must be the smaller, and has {len(a.terms)} terms against {len(b.terms)}"
        )
    return both


def _check_nested(small: Statistics, big: Statistics, both: np.ndarray) -> np.ndarray:
    wanted = both & (big.rank > small.rank)
    nested = are_nested(small, big, wanted)
    if wanted.any() and not nested.any():
        raise _refuse(_NOT_NESTED)
    if count := np.count_nonzero(wanted & ~nested):
        message = f"{count:,} of {len(both):,} comparisons are NaN: {_NOT_NESTED}."
        warnings.warn(message, FitWarning, stacklevel=user_stacklevel())
    return nested


def _test_added_terms(small: Statistics, big: Statistics, tested: np.ndarray) -> Test:
    """Fits that each estimate their errors' correlation have no sums of squares in common."""
    kept, terms = small.description.terms, big.description.terms
    if not set(kept) < set(terms):
        raise _refuse("the second must have all the first's terms, by name. Use big.test(...)")
    test = hypotheses.test(big, np.eye(len(terms))[~np.isin(terms, kept)], 0)
    tested = shaped(big, tested)
    stat = (test.stat**2 if len(terms) == len(kept) + 1 else test.stat) + 0 * tested
    gain = stat * tested * shaped(big, big.error_scale) ** 2
    return Test(gain, np.nan * gain, stat, test.pvalue + 0 * tested, tested, test.df_resid)


def _ratio(small: Statistics, big: Statistics) -> tuple[np.ndarray, np.ndarray]:
    """The gain in fit, and the same in units of the big fit's variance."""
    if big.description.family is None:
        before, after = (fit.residual_norm / big.error_scale for fit in (small, big))
        return small.rss - big.rss, np.where(big.error_scale == 0, before, before**2 - after**2)
    if big.description.settings.get("estimates_dispersion"):
        gain = 2 * (big.loglik - small.loglik)
        return gain, gain
    gain = small.deviance - big.deviance
    return gain, gain / big.error_scale**2 + 0 * small.error_scale


def _as_squares(big: Statistics, ratio: np.ndarray) -> np.ndarray:
    """Undoes the logarithm that estimating a variance puts in a likelihood ratio.

    `slack` is what the Poisson variance absorbs before the dispersion has to grow.
    """
    count, scale = big.count, big.error_scale**2
    slack = np.clip(count - scale * big.df_resid, 0, ratio)
    return (slack + count * np.expm1((ratio - slack) / count)) / scale


@np.errstate(all="ignore")
def compare(small: Statistics, big: Statistics, nested: bool = False) -> Test:
    both = _check_comparable(small, big) & ~(small.has(BOUNDARY) | big.has(BOUNDARY))
    valid = both if nested else _check_nested(small, big, both)
    tested = np.where(valid & (big.rank > small.rank), big.rank - small.rank, np.nan)
    if big.description.settings.get("estimates_correlation"):
        return _test_added_terms(small, big, tested)
    (gain, ratio), df = _ratio(small, big), big.df_test
    ratio = np.where(ratio < -_WORSE * big.count, np.nan, np.maximum(ratio, 0))
    free = big.description.settings.get("estimates_dispersion")
    squares = np.where(np.isinf(df), ratio, _as_squares(big, ratio)) if free else ratio
    pvalue = models.tails(big.runner(), squares / tested, df, tested)
    stat = ratio / tested if big.description.family is None else ratio + 0 * tested
    gain = np.where(valid | (big.rank == small.rank), gain, np.nan)
    return Test(*(shaped(big, v) for v in (gain, np.nan * gain, stat, pvalue, tested, df)))
