"""Millions of small regressions, with full inference, in one call."""

import importlib
from typing import TYPE_CHECKING, Any

from ._estimators.bayes import BayesFit, bayes
from ._estimators.bayes.priors import MatrixNormalInverseWishart, NormalInverseGamma
from ._estimators.breaks import BreaksFit, breaks
from ._estimators.components import ComponentsFit, pcr, pls
from ._estimators.constrained import constrained, nnls
from ._estimators.cox import CoxFit, cox
from ._estimators.curve_fit import CurveFit, curve_fit
from ._estimators.fama_macbeth import fama_macbeth
from ._estimators.gam import GAMFit, gam
from ._estimators.gee import GEEFit, gee
from ._estimators.glm import GLMFit, glm
from ._estimators.gls import GLSFit, gls
from ._estimators.gradient_descent import DescentFit, gradient_descent
from ._estimators.interval_predictor import IntervalFit, interval_predictor
from ._estimators.isotonic import IsotonicFit, isotonic
from ._estimators.iv import IVFit, iv
from ._estimators.kernel_regression import KernelFit, kernel_regression
from ._estimators.lasso import LARSFit, LassoFit, lars, lasso
from ._estimators.likelihoods.censored import CensoredFit, censored
from ._estimators.likelihoods.choice import ChoiceFit, choice
from ._estimators.likelihoods.heckman import HeckmanFit, heckman
from ._estimators.likelihoods.mle import MLEFit, mle
from ._estimators.likelihoods.multinomial import LevelsFit, multinomial
from ._estimators.likelihoods.ordered import ordered
from ._estimators.likelihoods.polychoric import PolychoricFit, polychoric
from ._estimators.likelihoods.polyserial import PolyserialFit, polyserial
from ._estimators.likelihoods.probits import ProbitsFit, multivariate_probit
from ._estimators.linregress import linregress
from ._estimators.loess import loess
from ._estimators.lstsq import lstsq
from ._estimators.mixed import mixed
from ._estimators.mixed.curve import mixed_curve
from ._estimators.mixed.results import MixedFit, RandomEffectsFit
from ._estimators.necessity import NecessityFit, necessity
from ._estimators.ols import ols
from ._estimators.polynomial import polynomial
from ._estimators.quantile import QuantileFit, quantile
from ._estimators.ridge import RidgeFit, ridge
from ._estimators.robust import RobustFit, robust
from ._estimators.scan import ScanFit, scan
from ._estimators.segmented import SegmentedFit, segmented
from ._estimators.series.autoregression import autoregression
from ._estimators.series.forecasts import SeriesFit
from ._estimators.series.var import VARFit, var
from ._estimators.specifications import SpecificationsFit, specifications
from ._estimators.spectrum import SpectrumFit, spectrum
from ._estimators.stepwise import StepwiseFit, stepwise
from ._estimators.theil_sen import TheilSenFit, theil_sen
from ._estimators.tls import tls
from ._estimators.unit_roots import CointegrationFit, UnitRootFit, cointegration, unit_root
from ._options import HAC, Cluster, Decay, Expanding, Forward, Nearest, Rolling
from ._pipelines.lazy import LazyFit
from ._pipelines.loading import load
from ._pipelines.streams.accumulator import Accumulator
from ._pipelines.validation.cross_validation import cross_validate
from ._pipelines.warmup import warmup
from ._results.choosing.best import Best, best
from ._results.combine import compare, concat
from ._results.estimates.estimate import Estimate
from ._results.fit import Fit
from ._results.inference.multiple import adjust_pvalues
from ._results.inference.power import power, sample_size
from ._results.side_by_side import table
from ._results.validation.scores import Scores
from ._status import FitWarning, Status

if TYPE_CHECKING:
    from manyfit import curves as curves
    from manyfit import plot as plot
    from manyfit import sklearn as sklearn

__version__ = "0.3.0"

__all__ = [
    "HAC",
    "Accumulator",
    "BayesFit",
    "Best",
    "BreaksFit",
    "CensoredFit",
    "ChoiceFit",
    "Cluster",
    "CointegrationFit",
    "ComponentsFit",
    "CoxFit",
    "CurveFit",
    "Decay",
    "DescentFit",
    "Estimate",
    "Expanding",
    "Fit",
    "FitWarning",
    "Forward",
    "GAMFit",
    "GEEFit",
    "GLMFit",
    "GLSFit",
    "HeckmanFit",
    "IVFit",
    "IntervalFit",
    "IsotonicFit",
    "KernelFit",
    "LARSFit",
    "LassoFit",
    "LazyFit",
    "LevelsFit",
    "MLEFit",
    "MatrixNormalInverseWishart",
    "MixedFit",
    "Nearest",
    "NecessityFit",
    "NormalInverseGamma",
    "PolychoricFit",
    "PolyserialFit",
    "ProbitsFit",
    "QuantileFit",
    "RandomEffectsFit",
    "RidgeFit",
    "RobustFit",
    "Rolling",
    "ScanFit",
    "Scores",
    "SegmentedFit",
    "SeriesFit",
    "SpecificationsFit",
    "SpectrumFit",
    "Status",
    "StepwiseFit",
    "TheilSenFit",
    "UnitRootFit",
    "VARFit",
    "adjust_pvalues",
    "autoregression",
    "bayes",
    "best",
    "breaks",
    "censored",
    "choice",
    "cointegration",
    "compare",
    "concat",
    "constrained",
    "cox",
    "cross_validate",
    "curve_fit",
    "fama_macbeth",
    "gam",
    "gee",
    "glm",
    "gls",
    "gradient_descent",
    "heckman",
    "interval_predictor",
    "isotonic",
    "iv",
    "kernel_regression",
    "lars",
    "lasso",
    "linregress",
    "load",
    "loess",
    "lstsq",
    "mixed",
    "mixed_curve",
    "mle",
    "multinomial",
    "multivariate_probit",
    "necessity",
    "nnls",
    "ols",
    "ordered",
    "pcr",
    "pls",
    "polychoric",
    "polynomial",
    "polyserial",
    "power",
    "quantile",
    "ridge",
    "robust",
    "sample_size",
    "scan",
    "segmented",
    "specifications",
    "spectrum",
    "stepwise",
    "table",
    "theil_sen",
    "tls",
    "unit_root",
    "var",
    "warmup",
]


def __getattr__(name: str) -> Any:
    """These modules are slow to import, or need an extra, so they are imported on first use."""
    if name not in ("curves", "plot", "sklearn"):
        raise AttributeError(f"module 'manyfit' has no attribute {name!r}")
    return importlib.import_module(f".{name}", __name__)
