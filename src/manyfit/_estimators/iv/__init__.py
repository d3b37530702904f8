"""Instrumental variables. The model is stated in `kernel.py`, and the tests in `stages.py`."""

import functools
import math
from collections.abc import Sequence
from typing import Unpack

from ..._engine.assembly import in_slabs
from ..._engine.data import Data
from ..._engine.frequencies import as_weights, recount, uncounted
from ..._engine.runner import Runner
from ..._engine.solving.least_squares import least_squares
from ..._engine.solving.overflow import fail_overflows
from ..._engine.tables import Tables, fit_bytes
from ..._engine.windows.rolling import moving_least_squares
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._inputs.sample import Sample
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._spec import F_TEST, PREDICTS, SQUARES, WALD, Output, Spec
from ..._types import Design, PerRow, Values
from ..common import run_in_chunks, window_axis
from .results import InstrumentStatistics, anderson_rubin
from .robust import ROBUST_TESTS, fit_chunk
from .stages import add_tests, second_stage, with_instruments


class IVFit(Fit):
    """What `mf.iv` returns."""

    first_stage_f = Statistic(
        "F for the excluded instruments, for each endogenous term given the others."
    )
    first_stage_pvalue = Statistic("Its p-value.")
    sargan = Statistic("Sargan's statistic for surplus instruments, under classical errors.")
    sargan_pvalue = Statistic("Its p-value. A small one says that the instruments disagree.")
    wu_hausman = Statistic("The F statistic for the terms being exogenous after all.")
    wu_hausman_pvalue = Statistic("Its p-value.")

    anderson_rubin = anderson_rubin


SPEC = Spec(
    "iv",
    "Two-stage least squares",
    PREDICTS | WALD | F_TEST | SQUARES | {"anova"},
    (
        Output("first_stage_f", per="any", public=True, headline=True),
        Output("first_stage_pvalue", per="any", public=True),
        Output("sargan", public=True),
        Output("sargan_pvalue", public=True),
        Output("wu_hausman", public=True),
        Output("wu_hausman_pvalue", public=True),
        Output("first_stage_df", per=2),
        Output("sargan_df"),
        Output("wu_hausman_df", per=2),
        Output("first_stage_multiplier", per="any", absent=1.0),  # of F, for its p-value
        Output("wu_hausman_multiplier", absent=1.0),
        Output("sargan_df_resid", absent=math.inf),  # of Basmann's F
        Output("reduced_form", per=6),
        Output("robust_form", per="any"),
    ),
    {"endog": "regressors", "instruments": "columns"},
    without=(),
    counts=True,
    absorbs=True,
    derives=InstrumentStatistics,
    returns=IVFit,
)


def _solve(sample: Sample) -> Tables:
    endogenous = sample.source.endogenous
    if not endogenous:
        raise ValueError(
            "iv needs an endogenous regressor: pass endog= and instruments=, or write "
            "'y ~ x | price ~ cost'."
        )
    data, counts = with_instruments(sample.data, endogenous)
    if counts.excluded < endogenous:
        raise ValueError(
            f"There are {endogenous} endogenous regressors and {counts.excluded} instruments that "
            "are not regressors. Each endogenous one needs an instrument of its own."
        )
    if sample.effects or sample.options.cov != "classical":
        fit = functools.partial(fit_chunk, counts)
        return run_in_chunks(sample, fit, data, tests=ROBUST_TESTS)
    data = as_weights(data)
    runner = sample.runner
    if sample.windows is None:

        def both_stages(runner: Runner, data: Data) -> Tables:
            return add_tests(*second_stage(runner, data, counts, least_squares(runner, data)))

        return in_slabs(runner, data, both_stages, 3 * fit_bytes(data.width))
    axis = window_axis(sample)
    whole = recount(data, moving_least_squares(runner, uncounted(data), axis, sample.windows))
    return add_tests(*second_stage(runner, data, counts, whole))


@estimator(SPEC)
def iv(
    X: Design,
    y: Values | None = None,
    *,
    endog: PerRow | Sequence[PerRow] | None = None,
    instruments: PerRow | Sequence[PerRow] | None = None,
    **options: Unpack[Keywords],
) -> IVFit:
    """Instrumental variables, by two-stage least squares.

    Parameters
    ----------
    X, y, **options
        As for `ols`; `X` holds the exogenous regressors, and may have no columns. A formula is
        "y ~ x | price ~ cost", or with absorbed effects, "y ~ x | firm | price ~ cost".
    endog, instruments : (*batch, n) or (*batch, n, k) arrays, frames or column names
        The endogenous regressors, and at least as many instruments that are not in `X`.

    Returns
    -------
    IVFit
        Its terms are the exogenous and then the endogenous ones, and `predict` takes them side by
        side. It also has `first_stage_f`, `sargan`, `wu_hausman`, their p-values, and
        `anderson_rubin(level)`. With several endogenous terms `first_stage_f` is Sanderson and
        Windmeijer's conditional F. A term that the instruments do not move is `ALIASED`.
        Unless `tests="textbook"`, Sargan's p-value is that of Basmann's F, and under a robust `cov`
        the other tests and `anderson_rubin` are calibrated as the terms' are.

    References
    ----------
    Sanderson and Windmeijer (2016). A weak instrument F-test in linear IV models with multiple
    endogenous variables. Journal of Econometrics 190, 212–221.

    Examples
    --------
    >>> z = np.array([0, 0, 0, 1, 1, 1])
    >>> fit = mf.iv(np.empty((6, 0)), [1, 3, 2, 5, 4, 9], endog=[0, 2, 1, 2, 3, 4], instruments=z)
    >>> fit.coef.round(6) + 0
    array([0., 2.])
    """
    sample = read_sample(X, y, Options.of(SPEC, options, endog=endog, instruments=instruments))
    tables = fail_overflows(_solve(sample))
    if not sample.options.calibrated:
        del tables.outputs["sargan_df_resid"]
    return finish(sample, tables)
