"""Reads a call's rows once, and chooses how its folds are fitted."""

import contextlib
import inspect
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


def _response(estimator: Callable, arguments: tuple, keywords: dict, sample: Sample) -> Any:
    """As it was passed, unless a formula has it."""
    if isinstance(sample.source.coding, FormulaCoding) or "y" in keywords:
        return keywords.get("y") if not getattr(sample.source.coding, "responses", ()) else None
    return inspect.signature(estimator).bind_partial(*arguments).arguments.get("y")


def validate_in_memory(estimator: Callable, arguments: tuple, keywords: dict, folds: Any) -> Scores:
    def fit(**fields: Any) -> Fit:
        holdout = Holdout(column_of(folds), **fields)
        return estimator(*arguments, **keywords, **{HOLDOUT: holdout})

    reading = Holdout(column_of(folds))
    with contextlib.suppress(RowsAreRead):
        estimator(*arguments, **keywords, **{HOLDOUT: reading})
    sample = reading.sample
    _check_sample(sample, folds)
    if has_plain_sums(sample) and not fitted_terms(sample):
        if (scores := validate_by_sums(sample, folds)) is not None:
            return scores
    with quietly():
        call = Refits(fit, sample, _response(estimator, arguments, keywords, sample))
        return validate_by_refits(call, folds)
