"""`mf.cross_validate`."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, Literal

from ..._inputs.containers.frames import library_of
from ..._inputs.containers.lazy_tables import collected, has_no_order, is_lazy_table
from ..._inputs.folds import check_folds, follows_rows
from ..._inputs.formula.coding import FormulaCoding
from ..._inputs.holdout import HOLDOUT, Holdout, RowsAreRead
from ..._inputs.sample import Sample
from ..._options import Forward, Nearest
from ..._results.fit import Fit
from ..._results.trouble import warn_of_trouble
from ..._results.validation.scores import Scores
from ..._spec import Spec
from ..._types import PerRow
from ..._warnings import quietly
from ..dispatch import is_lazy
from .by_refits import Refits, fitted_terms, validate_by_refits
from .by_sums import has_plain_sums, validate_by_sums


def _check_estimator(estimator: Any) -> None:
    spec = getattr(estimator, "spec", None)
    if not isinstance(spec, Spec):
        raise TypeError(
            "Pass the estimator itself and then its arguments, as in mf.cross_validate(mf.ols, "
            f"'y ~ x', frame). {getattr(estimator, '__name__', type(estimator).__name__)} is no "
            "estimator that returns a Fit."
        )
    if "predict" not in spec.statistics:
        raise ValueError(f"mf.{spec.name} does not predict, so it cannot be cross-validated.")


def _check_sample(sample: Sample, folds: Any) -> None:
    """Refuse what would let a fold see the rows that it tests."""
    window = sample.options.window
    if isinstance(window, Nearest):
        raise ValueError("A neighbourhood's fit is of its own row, and predicts no held-out ones.")
    if window is not None and not isinstance(folds, Forward):
        raise ValueError("Windows are tested on later rows; pass folds=mf.Forward(...).")
    coding = sample.source.coding
    if not isinstance(coding, FormulaCoding):
        return
    if whole := [factor.text for factor in coding.factors if factor.digest is not None]:
        raise ValueError(
            f"{whole[0]} depends on all the rows, the held-out ones too. Use center(x) or "
            "scale(x), which learn from the training rows, or compute it as a column."
        )
    if coding.reader is not None and (learned := fitted_terms(sample)):
        raise ValueError(
            f"On a Dataset, {learned[0]} would see the held-out rows. Use a fixed transform, such "
            "as I(x - 10), or compute it as a variable."
        )


def _response(estimator: Callable, arguments: tuple, keywords: dict, sample: Sample) -> Any:
    """As it was passed, unless a formula has it."""
    if isinstance(sample.source.coding, FormulaCoding) or "y" in keywords:
        return keywords.get("y") if not getattr(sample.source.coding, "responses", ()) else None
    return inspect.signature(estimator).bind_partial(*arguments).arguments.get("y")


def validate_in_memory(estimator: Callable, arguments: tuple, keywords: dict, folds: Any) -> Scores:
    def fit(holdout: Holdout) -> Fit:
        return estimator(*arguments, **keywords, **{HOLDOUT: holdout})

    reading = Holdout()
    with contextlib.suppress(RowsAreRead):
        fit(reading)
    sample = reading.sample
    _check_sample(sample, folds)
    if has_plain_sums(sample) and not fitted_terms(sample):
        if (scores := validate_by_sums(sample, folds)) is not None:
            return scores
    with quietly():
        call = Refits(fit, sample, _response(estimator, arguments, keywords, sample))
        return validate_by_refits(call, folds)


def _in_memory(value: Any, folds: Any, is_paired: bool) -> Any:
    """A query is run once, and not for each fold. It `is_paired` if other rows go with it."""
    if not is_lazy_table(value):
        return value
    if has_no_order(value) and (follows_rows(folds) or is_paired):
        raise ValueError(
            "This query keeps no order of its rows, as after a join or an aggregate. Name all its "
            "columns, with a column's name or mf.Forward(on=) as folds, or collect it once."
        )
    return collected(value)


def cross_validate(
    estimator: Callable,
    /,
    *arguments: Any,
    folds: int | Literal["loo"] | PerRow | Forward = 5,
    **keywords: Any,
) -> Any:
    """Score each fit on rows that it was not fitted to.

    Each fold is held out in turn, and predicted by a fit of the others. That fit learns nothing
    from it: transforms and penalties are chosen anew, and a training row whose lag reaches into it
    is dropped. A held-out row's own lags are the values that were observed, so `lag(y)` is scored
    one step ahead, and `lag(y, 4)` four.

    Parameters
    ----------
    estimator : function
        Any that predicts, such as `mf.glm`.
    *arguments, **keywords
        Its own. An estimator's own `folds` stays at its default.
    folds : int, "loo", keys, a column's name, or Forward
        That many contiguous runs of each fit's complete rows, the longer ones first; each row on
        its own; a fold for each key, where a row with a null one is absent; or a backtest. Only a
        backtest takes a `window`, and predicts with the last one of each fold's training rows.

    Returns
    -------
    Scores
        Of all the held-out rows together, whose `predictions` it has. A fit's `status` has the bits
        of all its folds, and one that is too short for them is `TOO_FEW_ROWS`. For a Dask or Spark
        frame with `by`, the table of `Scores.tidy` as a lazy frame.

    References
    ----------
    Stone (1974). Cross-validatory choice and assessment of statistical predictions. Journal of the
    Royal Statistical Society B 36, 111–147.

    Examples
    --------
    >>> x, y = [0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]
    >>> scores = mf.cross_validate(mf.ols, x, y, folds="loo")
    >>> print(f"{scores.rmse:.3f}", scores.predictions.round(1))
    1.296 [1.2 1.8 3.4 4.  5.7 5.4]
    """
    _check_estimator(estimator)
    check_folds(folds)
    given = [*arguments, *keywords.values()]
    if any(is_lazy(value) or library_of(value) == "pyspark" for value in given):
        return estimator(*arguments, **keywords)._cross_validate(folds)
    is_paired = sum(is_lazy_table(value) or hasattr(value, "shape") for value in given) > 1
    arguments = tuple(_in_memory(value, folds, is_paired) for value in arguments)
    keywords = {name: _in_memory(value, folds, is_paired) for name, value in keywords.items()}
    scores = validate_in_memory(estimator, arguments, keywords, folds)
    warn_of_trouble(scores._description, scores.status.ravel(), "See scores.status.")
    return scores
