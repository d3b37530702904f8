"""Functions of several fits."""

from typing import Any

from . import hypotheses
from .fit import Fit
from .hypotheses import Test


def _check_fits(*fits: Any) -> None:
    for fit in fits:
        if not isinstance(fit, Fit):
            raise TypeError(f"Expected a Fit, and got a {type(fit).__name__}.")


def compare(small: Fit, big: Fit) -> Test:
    """Test whether the terms that `big` adds to `small` matter, for each pair of fits.

    It is the F test for least squares, and the likelihood-ratio test for GLMs. The fits must be
    nested, with classical errors. Fits on different rows, responses or weights are refused.

    Returns
    -------
    Test
        `estimate` is the fall in the residual sum of squares or the deviance.
    """
    _check_fits(small, big)
    return hypotheses.compare(small._statistics, big._statistics)
