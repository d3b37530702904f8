"""The cross-validation of plain least squares, whose folds are merged sums."""

from typing import Any

import numpy as np

from ..._checks import is_number
from ..._engine.data import Block
from ..._engine.validation.least_squares import (
    MOST_SEGMENTS,
    SEGMENT,
    Validated,
    leave_one_out,
    validate,
)
from ..._engine.validation.scores import areas
from ..._engine.validation.segments import FoldPlan
from ..._inputs.arranging import arrange
from ..._inputs.folds import is_leave_one_out, read_folds
from ..._inputs.sample import Sample
from ..._results.finish import describe_sample
from ..._results.rows.prediction import SQUARED_ERROR
from ..._results.validation.kept_rows import KeptRows, RowLayout
from ..._results.validation.scores import Scores
from ..._spec import LEAST_SQUARES

_ROW = "row"  # a column of the rows' own numbers, for groups that are copied together


def has_plain_sums(sample: Sample) -> bool:
    options = sample.options
    is_plain = not sample.data.named and sample.source.offset is None and options.window is None
    return options.spec is LEAST_SQUARES and is_plain and options.cov == "classical"


def _in_given_order(sample: Sample, found: Validated) -> np.ndarray:
    """The predictions as `Fit.predict` has them."""
    axis = len(sample.shapes.batch)
    values = found.predictions
    if sample.keys is not None:
        values = values.squeeze(axis)
    if _ROW in sample.data.named:
        arranged = values
        values = np.empty_like(arranged)
        values[..., sample.data.named[_ROW].values.ravel()] = arranged
    return np.moveaxis(values, -1, axis)


def validate_by_sums(sample: Sample, folds: Any) -> Scores | None:
    """For a sample that `has_plain_sums`. None if the folds are too many."""
    data = sample.data
    plan = FoldPlan.each_in_turn(int(folds) if is_number(folds) else 0)
    if not (is_number(folds) or is_leave_one_out(folds)):
        split = read_folds(sample, folds)
        plan = split.plan
        data = data.adding({SEGMENT: split.column()})
    if plan.edges[-1] > MOST_SEGMENTS:
        return None
    groups = None if sample.keys is None else sample.keys.groups(sample.runner)
    layout = RowLayout(sample.shapes, data.weights, None, None)
    observed = data.response
    if groups is not None and groups.if_scattered():
        numbers = np.arange(data.rows).reshape(*[1] * len(data.axes), -1, 1)
        data = data.adding({_ROW: Block(numbers)})
    sample = arrange(sample.replace(data=data))

    runner = sample.runner
    data = sample.data.using(SEGMENT)
    axis = None if sample.keys is None else len(sample.shapes.batch)
    if is_leave_one_out(folds):
        found = leave_one_out(runner, data, axis)
    else:
        found = validate(runner, data, plan, axis)
    predicted = data.replace(regressors=[Block(found.predictions[..., None])], named={})
    predictions = _in_given_order(sample, found)
    wrap = sample.source.wrap_rows
    return Scores._of(
        describe_sample(sample),
        found.table,
        areas(runner, predicted, found.table),
        found.status,
        predictions=predictions if wrap is None else wrap(predictions),
        _loss=SQUARED_ERROR,
        _rows=KeptRows(layout, observed, predictions, groups=groups),
    )
