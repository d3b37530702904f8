"""Predictions, their intervals, and residuals."""

from typing import Any, NamedTuple

import numpy as np

from .._engine import models
from .new_rows import NewRows

RESIDUAL_KINDS = ("response", "pearson", "deviance")


class Prediction(NamedTuple):
    """What `Fit.predict_interval` returns. Each field has the shape of `Fit.predict`'s answer."""

    mean: Any
    lower: Any
    upper: Any
    stderr: Any
    leverage: Any  # of the new point; above the fitted rows' largest, it is an extrapolation


def _evaluate(rows: NewRows, wanted: list[str], interval: Any = None) -> dict[str, np.ndarray]:
    """Of the linear predictor, with the offset."""
    found = rows.evaluate(wanted, interval)
    if rows.offset is not None:
        for name in found.keys() & {"fitted", "lower", "upper"}:
            found[name] += rows.as_given(rows.offset)
    return found


def predict(rows: NewRows) -> np.ndarray:
    fitted, family = _evaluate(rows, ["fitted"])["fitted"], rows.statistics.description.family
    return (
        fitted
        if family is None
        else models.family_means(rows.statistics.runner(), family, fitted).mean
    )


def predict_interval(rows: NewRows, new_observation: bool, level: float) -> Prediction:
    statistics, names = rows.statistics, ["fitted", "lower", "upper", "stderr", "leverage"]
    found = _evaluate(
        rows, names, (statistics.error_scale, statistics.critical(level), new_observation)
    )
    mean, lower, upper, stderr, leverage = (found[name] for name in names)
    if (family := statistics.description.family) is not None:
        means = [
            models.family_means(statistics.runner(), family, eta) for eta in (mean, lower, upper)
        ]
        if (
            statistics.description.settings["link"] == "inverse"
        ):  # the bounds swap, or pass the pole
            means[1:] = (
                means[2],
                means[1]._replace(mean=np.where((lower <= 0) & (upper > 0), np.inf, means[1].mean)),
            )
        mean, lower, upper = (values.mean for values in means)
        stderr = stderr * np.abs(means[0].slope)
    return Prediction(*map(rows.label, (mean, lower, upper, stderr, leverage)))


@np.errstate(invalid="ignore")
def residuals(rows: NewRows, kind: str) -> np.ndarray:
    statistics = rows.statistics
    if (family := statistics.description.family) is None:
        values = _evaluate(rows, ["residual"])["residual"]
    else:
        y, rows.data.response = rows.as_given(rows.data.response), rows.data.constant(0.0)
        dispersion = (
            statistics.tables.extras.get("dispersion")
            if statistics.description.settings["family"] == "negative_binomial"
            else None
        )
        eta = _evaluate(rows, ["fitted"])["fitted"]
        found = models.family_means(
            statistics.runner(),
            family,
            eta,
            y,
            None if dispersion is None else rows.per_row(dispersion),
        )
        values = y - found.mean if kind == "response" else getattr(found, kind)
    return (
        values if rows.data.weights is None else values * np.sqrt(rows.as_given(rows.data.weights))
    )
