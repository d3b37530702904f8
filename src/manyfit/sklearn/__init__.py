"""Estimators for scikit-learn's pipelines and searches."""

import manyfit as mf

from .._extras import require

require("sklearn", "sklearn")

from ._least_squares import GroupedRegression, LinearRegression  # noqa: E402
from ._wrapped import Classifier, wrap_estimator  # noqa: E402

Censored = wrap_estimator("Censored", mf.censored)
Constrained = wrap_estimator("Constrained", mf.constrained)
GAM = wrap_estimator("GAM", mf.gam)
GLM = wrap_estimator("GLM", mf.glm)
GradientDescent = wrap_estimator("GradientDescent", mf.gradient_descent)
IntervalPredictor = wrap_estimator("IntervalPredictor", mf.interval_predictor)
Isotonic = wrap_estimator("Isotonic", mf.isotonic)
KernelRegression = wrap_estimator("KernelRegression", mf.kernel_regression)
Lars = wrap_estimator("Lars", mf.lars)
Lasso = wrap_estimator("Lasso", mf.lasso)
Multinomial = wrap_estimator("Multinomial", mf.multinomial, Classifier)
Ordered = wrap_estimator("Ordered", mf.ordered, Classifier)
PCR = wrap_estimator("PCR", mf.pcr)
PLS = wrap_estimator("PLS", mf.pls)
Quantile = wrap_estimator("Quantile", mf.quantile)
Ridge = wrap_estimator("Ridge", mf.ridge)
Robust = wrap_estimator("Robust", mf.robust)
Segmented = wrap_estimator("Segmented", mf.segmented)
Stepwise = wrap_estimator("Stepwise", mf.stepwise)
TheilSen = wrap_estimator("TheilSen", mf.theil_sen)

__all__ = [
    "GAM", "GLM", "PCR", "PLS", "Censored", "Constrained", "GradientDescent", "GroupedRegression",
    "IntervalPredictor", "Isotonic", "KernelRegression", "Lars", "Lasso", "LinearRegression",
    "Multinomial", "Ordered", "Quantile", "Ridge", "Robust", "Segmented", "Stepwise", "TheilSen",
]  # fmt: skip
