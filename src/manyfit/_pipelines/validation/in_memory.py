"""Reads a call's rows once, and chooses how its folds are fitted."""

from collections.abc import Callable
from typing import Any

from ..._inputs.folds import column_of
from ..._inputs.formula.coding import FormulaCoding
from ..._inputs.holdout import HOLDOUT, Holdout, RowsAreRead
from ..._inputs.sample import Sample
from ..._options import Forward, Nearest
from ..._results.fit import Fit
from ..._results.validation.scores import Scores
from ..._warnings import quietly
from .by_refits import Refits, fitted_terms, validate_by_refits
from .by_sums import has_plain_sums, validate_by_sums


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


def _response(arguments: tuple, keywords: dict, sample: Sample) -> Any:
    """As it was passed, if a formula lacks it or it may be labels."""
    coding = sample.source.coding
    if isinstance(coding, FormulaCoding):
        return None if coding.responses else keywords.get("y")
    return keywords.get("y", arguments[1] if len(arguments) > 1 else None)


def _read(estimator: Callable, arguments: tuple, keywords: dict, folds: Any) -> Sample:
    reading = Holdout(column_of(folds))
    try:
        estimator(*arguments, **keywords, **{HOLDOUT: reading})
    except RowsAreRead:
        return reading.sample
    except TypeError as error:
        if HOLDOUT not in str(error):
            raise
    raise TypeError(
        f"{getattr(estimator, '__name__', 'This')} cannot be cross-validated. Pass an estimator "
        "that returns a Fit, or a function that hands all its **keywords to one."
    )


def validate_in_memory(estimator: Callable, arguments: tuple, keywords: dict, folds: Any) -> Scores:
    def fit(**fields: Any) -> Fit:
        holdout = Holdout(column_of(folds), **fields)
        return estimator(*arguments, **keywords, **{HOLDOUT: holdout})

    sample = _read(estimator, arguments, keywords, folds)
    _check_sample(sample, folds)
    if hasattr(estimator, "spec") and has_plain_sums(sample) and not fitted_terms(sample):
        if (scores := validate_by_sums(sample, folds)) is not None:
            return scores
    with quietly():
        call = Refits(fit, sample, _response(arguments, keywords, sample))
        return validate_by_refits(call, folds)
