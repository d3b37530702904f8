"""Total least squares. `kernel.py` has the model and its formulas."""

from typing import Unpack

from ..._checks import check_positive
from ..._engine.data import Data
from ..._engine.describe import describe
from ..._engine.runner import Runner, all_flags, call
from ..._engine.solving.iteration import OutputTable, first_pass, new_meats
from ..._engine.solving.overflow import fail_overflows
from ..._engine.tables import Tables
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit
from ..._spec import F_TEST, PREDICTS, WALD, Output, Spec
from ..._types import Design, Values
from ..common import run
from . import kernel as kernels
from .angles import AngleStatistics


def _fit(runner: Runner, data: Data, ratio: float) -> Tables:
    tables = first_pass(runner, data)
    problems = describe(data, runner.stop)
    output_table = OutputTable(SPEC, kernels.STATISTICS, tables)
    meats = tables.outputs["meat"] = new_meats(data)

    def solve(first: int, stop: int) -> int:
        return call(
            kernels.fit_tls,
            problems,
            ratio,
            first,
            stop,
            tables.results,
            output_table.values,
            meats,
        )

    cycles = 200 + 8 * data.width**3
    seen = all_flags(runner.split(solve, data.count, cycles))
    return fail_overflows(output_table.close(seen))


SPEC = Spec(
    "tls",
    "Errors-in-variables regression",
    PREDICTS | WALD | F_TEST | {"rss", "sigma"},
    (Output("tilt", per="term", absent=0.0), Output("turn", per="term", absent=0.0)),
    derives=AngleStatistics,
)


@estimator(SPEC)
def tls(
    X: Design, y: Values | None = None, error_ratio: float = 1, **options: Unpack[Keywords]
) -> Fit:
    """Total least squares and Deming regression: every regressor is measured with error.

    Parameters
    ----------
    X, y, **options
        As for `ols`, without `cov`. A weight is the precision of all of a row's errors.
    error_ratio : float
        The variance of y's error over that of each regressor's.

    Returns
    -------
    Fit
        With Fuller's standard errors for normal errors. Tests and intervals are Creasy's, of the
        plane's angle, and are unbounded where a regressor's spread may be all noise;
        `tests="textbook"` gives Wald's t. `rss` and `sigma` are of the vertical residuals. If no
        one plane is best, or the best is vertical, it is `NOT_CONVERGED`.

    References
    ----------
    Fuller (1987). Measurement Error Models. Wiley.

    Creasy (1956). Confidence limits for the gradient in the linear functional relationship. Journal
    of the Royal Statistical Society B 18, 65–69.

    Examples
    --------
    >>> mf.tls([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).coef.round(4)
    array([0.729 , 1.1751])
    """
    ratio = check_positive(error_ratio, "error_ratio")
    sample = read_sample(X, y, Options.of(SPEC, options))
    tables = run(sample, lambda data, _: _fit(sample.runner, data, ratio))
    if not sample.options.calibrated:
        del tables.outputs["tilt"], tables.outputs["turn"]
    return finish(sample, tables)
