"""`mf.cross_validate`."""

from collections.abc import Callable
from typing import Any, Literal

from ..._inputs.containers.frames import library_of
from ..._inputs.containers.lazy_tables import collected, has_no_order, is_lazy_table
from ..._inputs.folds import check_folds, column_of
from ..._options import Forward
from ..._results.trouble import warn_of_trouble
from ..._types import PerRow
from ..dispatch import is_lazy
from .in_memory import validate_in_memory


def _check_estimator(estimator: Any, keywords: dict) -> None:
    if not callable(estimator):
        raise TypeError(
            "Pass the estimator itself and then its arguments, as in mf.cross_validate(mf.ols, "
            f"'y ~ x', frame). This is a {type(estimator).__name__}."
        )
    spec = getattr(estimator, "spec", None)
    if spec is not None and "predict" not in spec.statistics:
        raise ValueError(f"mf.{spec.name} does not predict, so it cannot be cross-validated.")
    if "cv" in keywords:
        raise TypeError("cross_validate takes no cv=; pass folds=.")


def _in_memory(value: Any, folds: Any, is_paired: bool) -> Any:
    """A query is run once, and not for each fold. It `is_paired` if other rows go with it."""
    if not is_lazy_table(value):
        return value
    if has_no_order(value) and (column_of(folds) is None or is_paired):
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
    one step ahead, and `lag(y, 4)` four. Responses with other gaps have other folds, so under such
    a formula each of those costs a call; keys as `folds` give all responses the same ones.

    Parameters
    ----------
    estimator : function
        Any that predicts, such as `mf.glm`. Or your own, which hands all its keywords to one and
        returns a `Fit`, such as ``lambda *a, **k: mf.ols(*a, **k).pool()``.
    *arguments, **keywords
        Its own. An estimator's own `folds` stays at its default.
    folds : int, "loo", keys, a column's name, or Forward
        That many contiguous runs of each fit's complete rows, the longer ones first; each row on
        its own; a fold for each key, where a row with a null one is absent; or a backtest. Only a
        backtest takes a `window`, and predicts with the last one of each fold's training rows.
        A row's copies under `freq_weights` are held out together.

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
    _check_estimator(estimator, keywords)
    check_folds(folds)
    given = [*arguments, *keywords.values()]
    if any(is_lazy(value) or library_of(value) == "pyspark" for value in given):
        if not hasattr(estimator, "spec"):
            raise TypeError("On a lazy frame, pass one of manyfit's estimators itself.")
        return estimator(*arguments, **keywords)._cross_validate(folds)
    is_paired = sum(is_lazy_table(value) or hasattr(value, "shape") for value in given) > 1
    arguments = tuple(_in_memory(value, folds, is_paired) for value in arguments)
    keywords = {name: _in_memory(value, folds, is_paired) for name, value in keywords.items()}
    scores = validate_in_memory(estimator, arguments, keywords, folds)
    warn_of_trouble(scores._description, scores.status.ravel(), "See scores.status.")
    return scores
