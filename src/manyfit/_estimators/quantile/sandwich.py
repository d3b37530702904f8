"""The errors that `cov=` asks for, from the kernel's sandwiches (`scores.py`), and their tests.

In a tail a few rows make up the squares of the scores, which then mostly fall short of their mean.
The default errors know that mean. So a test is widened by their ratio to the errors from the rows'
own scores, where that is over 1, and has at most their degrees of freedom.
"""

import numpy as np

from ..._engine.data import Data
from ..._engine.runner import Runner
from ..._engine.solving.covariance import DF_JOINT, Covariance, errors_from_meat
from ..._engine.tables import Tables
from ..._engine.tracing.likelihood import use_meat
from ..._spec import ERROR_FACTOR
from ..likelihoods.sandwiches import refer_sandwich


def _errors_from(runner: Runner, tables: Tables, meats: np.ndarray) -> np.ndarray:
    """The tables keep their own."""
    kept = tables.stderr.copy()
    tables.outputs["meat"] = np.ascontiguousarray(meats)
    errors = errors_from_meat(runner, tables).stderr.copy()
    tables.stderr[:] = kept
    return errors


def _intercept_df(df: np.ndarray, q: np.ndarray, design_effect: np.ndarray) -> np.ndarray:
    """A cluster that moves as one row has a score whose kurtosis exceeds the median's by
    1/q(1 − q) − 4, and Satterthwaite's rule divides the degrees of freedom by 1 plus half of that.
    It counts for the share of the variance that clustering adds. In a slope's score the tail's
    rows have both signs, and the design's degrees of freedom are enough.
    """
    shared = np.fmax(1 - 1 / design_effect, 0)
    return np.maximum(df / (1 + shared * (1 / (q * (1 - q)) - 4) / 2), np.minimum(df, 1))


@np.errstate(all="ignore")
def use_sandwich(
    runner: Runner,
    data: Data,
    tables: Tables,
    q: np.ndarray,
    covariance: Covariance,
    sandwiches: np.ndarray,
) -> None:
    """Replace the default errors. `sandwiches` is the kernel's table."""
    outputs = tables.outputs
    of_rows, asked = np.split(sandwiches[:, :-1], 2, axis=1)
    is_exact = outputs["error_scale"] == 0  # it has no density, and its errors stay 0
    asked[is_exact] = outputs["meat"][is_exact]
    density_df = outputs["df_test"]
    by_rows = _errors_from(runner, tables, of_rows)
    shortfall = np.fmax(tables.stderr / by_rows, 1)
    outputs["parameters"] = tables.rank.astype(float)
    use_meat(runner, tables, covariance, asked, sandwiches[:, -1].copy(), tables.nobs)
    del outputs["parameters"]
    if not covariance.calibrated:
        return
    if not covariance.columns:
        outputs[ERROR_FACTOR.name] = shortfall
        return

    refer_sandwich(runner, tables, covariance, [(data, range(tables.coef.shape[1]))])
    outputs[ERROR_FACTOR.name] *= shortfall
    df = outputs["df_terms"]
    if data.intercept:
        df[:, 0] = _intercept_df(df[:, 0], q, (tables.stderr[:, 0] / by_rows[:, 0]) ** 2)
    # A variance is a meat over the square of a density, so the reciprocals of their df add.
    outputs["df_terms"] = 1 / (1 / df + 1 / density_df[:, None])
    for name in DF_JOINT, "df_test":
        outputs[name] = 1 / (1 / outputs[name] + 1 / density_df)
