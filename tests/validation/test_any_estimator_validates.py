"""`score` and `cross_validate` of every estimator that predicts, against fits made by hand."""

import inspect

import numpy as np
import pytest
from examples import EXAMPLES
from support import close, quiet
from test_conformance import BATCHED, ROWS, own_arguments, rows

import manyfit as mf
from manyfit._results.rows.prediction import Predictor

pytestmark = quiet
NAMES = "nobs", "rmse", "mae", "r2", "deviance", "coverage", "auc"


SCORED = [s for s in BATCHED if "predict" in s.statistics]


@pytest.fixture(params=SCORED, ids=lambda s: s.name)
def spec(request):
    return request.param


def arguments(spec, x, y, own=None):
    """`own` are those of other rows, which these take the place of."""
    example = EXAMPLES[spec.name]
    y = example.y(y)
    own = own_arguments(spec, x, y) if own is None else own
    name = "x" if "x" in inspect.signature(getattr(mf, spec.name)).parameters else "X"
    return {name: x if spec.vector else x[..., None], "y": y, **own}


def some(spec, given, chosen):
    with_rows = {"x", "X", "y", *spec.row_arguments()}
    return {name: value[chosen] if name in with_rows else value for name, value in given.items()}


def score(spec, fit, given):
    predictor = spec.predictor or Predictor
    wanted = {"offset", *predictor.keywords, *predictor.score_keywords} & given.keys()
    X = given.get("x", given.get("X"))
    X = X if spec.vector else np.column_stack([X, *map(given.get, spec.with_role("regressors"))])
    return fit.score(X, given["y"], **{name: given[name] for name in wanted})


def keys_of_folds(spec, given):
    return given[spec.unit] % 3 if spec.unit else np.arange(ROWS) % 3


def test_each_fold_is_predicted_by_a_fit_of_the_others(spec):
    function = getattr(mf, spec.name)
    given = arguments(spec, *rows(0))
    folds = keys_of_folds(spec, given)
    found = mf.cross_validate(function, **given, folds=folds)
    parts = []
    for fold in range(3):
        training = some(spec, given, folds != fold)
        tested = some(spec, given, folds == fold)
        if spec.name in ("gls", "breaks"):  # a row that is held out keeps its place in time
            training["on"], tested["on"] = (
                np.flatnonzero(folds != fold),
                np.flatnonzero(folds == fold),
            )
        parts.append(score(spec, function(**training), tested))
        close(found.predictions[folds == fold], parts[-1].predictions, 1e-5, 1e-7)
    assert found.nobs == sum(part.nobs for part in parts) > 0
    close(found.deviance * found.nobs, sum(part.deviance * part.nobs for part in parts), 1e-5)
    close(found.mae * found.nobs, sum(part.mae * part.nobs for part in parts), 1e-5)
    bounded = [part for part in parts if not np.isnan(part.coverage)]
    covered = [part.coverage for part in bounded] or [np.nan]
    close(found.coverage, np.average(covered, weights=[part.nobs for part in bounded] or None))


def test_poisoned_rows_that_are_held_out_change_no_prediction(spec):
    function = getattr(mf, spec.name)
    x, y = rows(0)
    given = arguments(spec, x, y)
    folds = keys_of_folds(spec, given)
    held = folds == 2
    clean = mf.cross_validate(function, **given, folds=folds).predictions

    moved = held & (given[spec.unit] == 2 if spec.unit else np.arange(ROWS) < 20)
    own = {name: given[name] for name in EXAMPLES[spec.name].keywords}
    poisoned = arguments(spec, np.where(moved, 50 * x, x), np.where(held, 1e6 - y, y), own)
    found = mf.cross_validate(function, **poisoned, folds=folds).predictions
    assert np.isfinite(clean[held & ~moved]).all()
    close(found[held & ~moved], clean[held & ~moved], 1e-7)


def test_stacks_responses_and_groups_are_validated_as_each_alone(spec):
    function = getattr(mf, spec.name)
    x, y = rows(1, 2)
    y[1, 7] = np.nan
    whole = arguments(spec, x, y)
    alone = [mf.cross_validate(function, **some(spec, whole, k), folds=3) for k in range(2)]
    order = np.arange(2 * ROWS).reshape(2, ROWS).T.ravel()  # the groups take turns
    flat = some(spec, whole, np.unravel_index(order, x.shape))
    layouts = [mf.cross_validate(function, **flat, by=order // ROWS, folds=3)]
    if not spec.unit:
        layouts.append(mf.cross_validate(function, **whole, folds=3))
        close(layouts[1].predictions[1], alone[1].predictions, 1e-5, 1e-7)
    close(layouts[0].predictions[1::2], alone[1].predictions, 1e-5, 1e-7)
    for found in layouts:
        for name in (*NAMES, "status"):
            close(getattr(found, name), [getattr(own, name) for own in alone], 1e-5, 1e-7)
