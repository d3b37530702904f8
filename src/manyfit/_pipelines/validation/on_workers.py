"""Scores on Dask and Spark, where each task has whole groups and returns their table."""

import math
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from ..._checks import is_number
from ..._inputs.folds import column_of, is_leave_one_out
from ..._kernels.validation.scores import SCORE_COLUMNS
from ..._options import Forward
from ..._results.fit import Fit
from ..._results.series import window_series
from ..._results.validation.scores import Scores
from ..._warnings import quietly
from ..parts import Call, as_task, has_windows
from .in_memory import validate_in_memory

_DOT = re.compile(r"[~+]\s*\.\s*($|[-+|*:])")  # which stands for all other columns


def no_scores(trial: Fit) -> Any:
    """A table of scores with the columns that these fits' have, and no rows."""
    description = trial._statistics.description
    if has_windows(trial):
        if not description.varying("group"):
            raise ValueError("Lazy scores of windows need by=; for one series, call compute().")
        description = window_series(description).description
    count = math.prod(description.shape)
    table = np.zeros((count, SCORE_COLUMNS))
    nothing = np.zeros(count)
    return Scores._of(description, table, nothing, nothing, predictions=None, _loss=None).tidy()[:0]


def check_lazy_folds(trial: Fit, folds: Any, columns: Collection) -> None:
    description = trial._statistics.description
    column = column_of(folds)
    has_no_times = isinstance(folds, Forward) and folds.on is None
    if column is None and not (is_number(folds) or is_leave_one_out(folds) or has_no_times):
        raise TypeError(
            "Beside a lazy frame, the folds' keys or times must name one of its columns."
        )
    if column is not None and column not in columns:
        raise ValueError(f"folds names the column {column!r}, which the frame lacks.")
    if column is not None and _DOT.search(getattr(description.coding, "formula", "")):
        raise ValueError(
            f"On a lazy frame a dot would take in {column!r}; list the formula's terms."
        )
    if "by" not in description.used:
        raise ValueError(
            "A lazy cross-validation needs by=, since a task must hold all of a fit's rows. For "
            "one fit, collect the frame."
        )


def with_scores(options: dict, fit: Fit, frame: Any) -> Any:
    """A task's warning would speak of its part alone."""
    with quietly():
        return fit.score(frame, **options).tidy()


@as_task()
def validate_part(folds: Any, call: Call, _rows: Any = None) -> Any:
    arguments = call.arguments | {"progress": False}
    return validate_in_memory(call.estimator, (), arguments, folds).tidy()
