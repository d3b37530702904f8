"""Long rows of alternatives, rearranged as one wide row for each independent unit.

A unit is a case; or, in a mixed logit with a panel, a chooser with all their cases.
"""

from typing import NamedTuple

import numpy as np

from ..._engine.data import Data
from ..._engine.machine import check_memory
from ..._engine.panels.dense import Dense
from .choice_models import Choices, against_rivals, runs

_KEYS = "panel", "case", "alternative"
_COUNT, _OFFERED = -2, -1  # the cells of an alternative that follow its regressors


class Cases(NamedTuple):
    """The usable rows of cases that have a choice, sorted. None is of several successes alone."""

    fits: np.ndarray  # each row's
    rows: np.ndarray  # each one's place in its fit
    case: np.ndarray  # each row's number, through all the fits
    firsts: np.ndarray  # each case's first row
    invalid: np.ndarray  # whether each fit is


class Wide(NamedTuple):
    data: Data
    cases: int  # the most in a unit
    options: int  # the most in a case
    successes: int  # the same, where a case may have several; otherwise 1


class _Units(NamedTuple):
    of_case: np.ndarray
    fits: np.ndarray  # each unit's
    places: np.ndarray  # each unit's row in its fit


def _places(owners: np.ndarray) -> np.ndarray:
    """Each one's place among those with the same owner."""
    run, firsts = runs(owners)
    return np.arange(len(owners)) - firsts[run]


def _needed(places: np.ndarray) -> int:
    return int(places.max(initial=0)) + 1


def find_cases(model: Choices, dense: Dense) -> Cases:
    names = [name for name in _KEYS if name in dense.named]
    fits, rows = np.nonzero(dense.usable())
    keys = [fits, *(dense.named[name][fits, rows, 0] for name in names)]
    order = np.lexsort(keys[::-1])
    fits = fits[order]
    rows = rows[order]
    keys = [key[order] for key in keys]
    case, _ = runs(*(keys[:-1] if "alternative" in names else keys))

    y = dense.y[fits, rows]
    weights = dense.weights[fits, rows]
    choices = np.bincount(case, y)[case]
    bad = np.isinf(dense.X).any(axis=2)[fits, rows] | ~(weights * (y + 1) < np.inf)
    bad |= (weights < 0) | (y < 0)
    if not model.counts:
        bad |= (y != 0) & (y != 1)
    if not (model.counts or model.takes_several):
        bad |= choices > 1
    if "alternative" in names:
        bad |= _places(runs(*keys)[0]) > 0  # it is in its case twice
    invalid = np.bincount(fits, bad, len(dense.y)) > 0
    kept = (choices > 0) & ~invalid[fits]
    if model.takes_several:
        kept &= (choices == 1) | (choices < np.bincount(case)[case])
    return Cases(fits[kept], rows[kept], *runs(case[kept]), invalid)


def count_chances(dense: Dense, cases: Cases, x: np.ndarray, offered: int) -> np.ndarray:
    """The free probabilities in each probit: for each distinct case, its alternatives less one."""
    fits = cases.fits[cases.firsts]
    option = dense.named["alternative"][cases.fits, cases.rows, 0].astype(np.int64)
    designs = np.zeros((len(fits), offered, x.shape[1] + 1))
    designs[cases.case, option] = np.column_stack([x, np.ones(len(x))])
    keys = np.column_stack([fits, designs.reshape(len(fits), offered * (x.shape[1] + 1))])
    _, distinct = np.unique(keys, axis=0, return_index=True)
    return np.bincount(fits[distinct], designs[distinct, :, -1].sum(axis=1) - 1, len(dense.y))


def _find_units(model: Choices, dense: Dense, cases: Cases) -> _Units:
    fits = cases.fits[cases.firsts]
    unit = np.arange(len(fits))
    if model.varying and "panel" in dense.named:
        unit, _ = runs(fits, dense.named["panel"][fits, cases.rows[cases.firsts], 0])
    fits = fits[runs(unit)[1]]
    # Those of like sizes go together, since a few rows at a time cost as much as their longest.
    order = np.lexsort([np.bincount(unit[cases.case], minlength=len(fits)), fits])
    places = np.empty_like(order)
    places[order] = _places(fits)
    return _Units(unit, fits, places)


def _by_fewer(case: np.ndarray, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A case of mostly successes as the same choice of its failures, which takes fewer steps."""
    successes = np.bincount(case, y)
    is_turned = ((successes > 1) & (2 * successes > np.bincount(case)))[case]
    if not is_turned.any():
        return x, y
    return np.where(is_turned[:, None], -x, x), np.where(is_turned, 1 - y, y)


def _side_by_side(
    model: Choices, dense: Dense, cases: Cases, units: _Units, x: np.ndarray
) -> np.ndarray:
    """As (fits, units, cases, options, cells). The cells are x, the count, and 1 if offered."""
    fits, rows, case = cases.fits, cases.rows, cases.case
    turn = _places(units.of_case)
    if model.offered:
        option = dense.named["alternative"][fits, rows, 0].astype(np.int64)
    else:
        option = _places(case)
    shape = len(dense.y), _needed(units.places), _needed(turn), model.offered or _needed(option)
    check_memory(24 * int(np.prod(shape)) * (x.shape[1] + 2), "The cases, side by side")
    wide = np.zeros((*shape, x.shape[1] + 2))
    if not model.offered:
        wide[..., 0, _OFFERED] = 1  # so that a case that is not there has a chance of 1
    y = dense.y[fits, rows]
    if model.takes_several:
        x, y = _by_fewer(case, x, y)
    cells = np.column_stack([x, y, np.ones(len(x))])
    wide[fits, units.places[units.of_case[case]], turn[case], option] = cells
    return wide


def widen(model: Choices, dense: Dense, cases: Cases, x: np.ndarray) -> Wide:
    """The data for the model's likelihood. `x` has the regressors of the cases' rows."""
    units = _find_units(model, dense, cases)
    wide = _side_by_side(model, dense, cases, units, x)
    if model.offered:
        one = wide[:, :, 0]  # a probit's unit is one case
        chosen = one[..., _COUNT].argmax(axis=2)
        columns = against_rivals(one[..., :_COUNT], one[..., _OFFERED], chosen)
    else:
        columns = wide.reshape(*wide.shape[:2], int(np.prod(wide.shape[2:])))

    def per_unit(values: np.ndarray, absent: float) -> np.ndarray:
        table = np.full(wide.shape[:2], absent)
        table[units.fits, units.places] = values
        return table

    # A unit has the cluster and frequency of its first chosen row, and its choices' mean weight.
    unit = units.of_case[cases.case]
    y = dense.y[cases.fits, cases.rows]
    chosen = np.flatnonzero(y > 0)
    first = chosen[runs(unit[chosen])[1]]
    named = {
        name: per_unit(values[cases.fits[first], cases.rows[first], 0], 0.0)[..., None]
        for name, values in dense.named.items()
        if name not in _KEYS
    }
    count = len(units.fits)
    choices = np.bincount(unit, y, count)
    weights = np.bincount(unit, y * dense.weights[cases.fits, cases.rows], count) / choices
    # The response only marks the units that are there, and goes into the checksum.
    marks = per_unit(choices + np.bincount(unit, minlength=count), np.nan)
    data = dense.data(X=columns, y=marks, weights=per_unit(weights, 0.0), named=named)
    successes = wide[..., _COUNT].sum(axis=-1).max(initial=1) if model.takes_several else 1
    return Wide(data.replace(min_obs=1), wide.shape[2], wide.shape[3], int(successes))
