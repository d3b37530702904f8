"""Millions of small regressions, with full inference, in one call."""

from ._estimators.linregress import linregress
from ._estimators.lstsq import lstsq
from ._estimators.ols import ols
from ._estimators.polynomial import polynomial
from ._options import HAC, Cluster, Decay, Expanding, Nearest, Rolling
from ._results.fit import Fit
from ._status import FitWarning, Status

__version__ = "0.1.0"

__all__ = [
    "HAC",
    "Cluster",
    "Decay",
    "Expanding",
    "Fit",
    "FitWarning",
    "Nearest",
    "Rolling",
    "Status",
    "linregress",
    "lstsq",
    "ols",
    "polynomial",
]
