"""Average slopes and contrasts of a fit's predictions.

For μ = g(η), the slope by a variable v is Σₖ ∂g/∂ηₖ · ∂ηₖ/∂v, and a contrast is g(η′) − g(η).
Either is averaged over the rows, which are taken as fixed.

With one index, a slope's pivot is that average over the average of g′. If v enters through one
column whose slope keeps its sign, that is zero just when the column's term is, which then gives the
test.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._engine.tracing.programs import slopes
from ..._engine.tracing.symbols import symbol
from ..._kernels.batch.results import SEPARATED
from ..._kernels.inference.model import DEPENDENT
from ..description import key_text
from ..rows.indices import OFFSET, Index, along
from ..rows.prediction import Predictor, predictor_of
from ..statistics import Statistics
from .averages import Average, Averager, Functions
from .cells import (
    Dimension,
    check_by,
    check_terms,
    listed_names,
    name_terms,
    read_settings,
    split_rows,
    with_outcomes,
)
from .contrasts import is_identified
from .estimate import Estimate, estimate_fields
from .quantities import Quantity, quantities_of
from .scenarios import averager_of, ceiling_of, functions_of, run_scenarios
from .variables import Variables, variables_of

_UNCANCELLED = 1 - 1e-9  # the share of their sizes that slopes of one sign keep, after rounding


class _Effect(NamedTuple):
    name: str
    outcomes: list[list[Quantity]]  # each has one for each cell


class _Slope(NamedTuple):
    """By one variable."""

    name: str
    changes: dict[int, Index]  # the derivative of each index that it moves
    moves_offset: bool

    def sole_term(self) -> int | None:
        terms = {part.term for index in self.changes.values() for part in index}
        return terms.pop() if len(terms) == 1 else None

    def may_cancel(self) -> bool:
        """Whether it has just one term, and that term's column may both rise and fall."""
        parts = [part for index in self.changes.values() for part in index]
        return self.sole_term() is not None and any(np.ndim(part.values) for part in parts)


def _slope_of(variables: Variables, indices: list[Index], name: str) -> _Slope:
    direction = variables.direction(name)
    changes = {k: own for k, index in enumerate(indices) if (own := along(index, direction))}
    return _Slope(name, changes, OFFSET in direction)


def _slope_functions(predictor: Predictor, wanted: list[_Slope]) -> Functions:
    """Each variable's slope of each outcome. The contrasts are each one's change in the indices;
    and if there is one index, the size of each slope that may cancel, and then g′.
    """
    indices, prediction, means, _ = functions_of(predictor)
    indices = list(indices)
    quantities = []
    contrasts = []
    by_index = [slopes(means, symbol(k)) for k in range(len(indices))]
    for slope in wanted:
        steps = {k: symbol(len(indices) + j) for j, k in enumerate(slope.changes)}
        indices += slope.changes.values()
        for outcome in range(len(means)):
            quantities.append(sum(by_index[k][outcome] * own for k, own in steps.items()))
        contrasts.append(sum(steps.values()))
    if predictor.has_one_index:
        pairs = zip(quantities, wanted, strict=True)
        contrasts += [abs(own) if slope.may_cancel() else 0.0 for own, slope in pairs]
        contrasts += slopes(means, symbol(0))
    if not predictor.statistics.tables.seen & DEPENDENT:  # the changes show what is identified
        contrasts[: len(wanted)] = [0.0] * len(wanted)
    return Functions(indices, prediction, quantities, contrasts)


def _where_identified(statistics: Statistics, average: Average, change: Average) -> Average:
    if not statistics.tables.seen & DEPENDENT:
        return average
    identified = is_identified(statistics, change.gradient)
    # A separated fit may be a step, whose slope is zero at every row and says nothing.
    identified &= change.gradient.any(axis=2) | ~statistics.has(SEPARATED)[:, None]
    return average._replace(value=np.where(identified, average.value, np.nan))


def _through_one_index(
    variables: Variables, link: str, slope: _Slope, average: Average, contrasts: Sequence[Average]
) -> list[Quantity]:
    """The contrasts are this slope's three of `_slope_functions`."""
    statistics = variables.statistics
    change, size, steepness = contrasts
    if link == "identity":
        only_terms = all(p.term is not None for index in slope.changes.values() for p in index)
        return quantities_of(statistics, average, exact=only_terms)
    if statistics.description.tests == "textbook":
        return quantities_of(statistics, average)
    terms = steepness.gradient.shape[2]
    pivot = Average(average.value, average.gradient[..., :terms]).over(steepness)
    exact = np.zeros(average.value.shape, bool)
    if (term := slope.sole_term()) is not None:
        exact = ~(size.value * _UNCANCELLED > np.abs(average.value))
        weights = np.where(exact[..., None], np.eye(terms)[term], pivot.gradient)
        pivot = pivot._replace(gradient=weights)
    ceiling = None if exact.all() else ceiling_of(variables, slope.name).over(statistics, change)
    return quantities_of(statistics, average, pivot, exact, ceiling)


def _slopes(averager: Averager, variables: Variables, names: list[str]) -> dict[str, list[_Effect]]:
    """All in one pass over the rows."""
    if not names:
        return {}
    predictor = predictor_of(variables.rows)
    statistics = predictor.statistics
    indices = predictor.indices()
    wanted = [_slope_of(variables, indices, name) for name in names]
    functions = _slope_functions(predictor, wanted)
    ((averages, contrasts),) = averager.averages([functions], variables.settings)
    outcomes = len(averages) // len(names)
    effects = {}
    for k, (name, slope) in enumerate(zip(names, wanted, strict=True)):
        own = averages[k * outcomes : (k + 1) * outcomes]
        if slope.moves_offset and averager.hides_error_of(name):
            own = [average.without_error() for average in own]
        own = [_where_identified(statistics, average, contrasts[k]) for average in own]
        if not predictor.has_delta_method:
            found = [quantities_of(statistics, each.without_error()) for each in own]
        elif predictor.has_one_index:
            three = contrasts[k], contrasts[len(names) + k], contrasts[-1]
            found = [_through_one_index(variables, predictor.link, slope, own[0], three)]
        else:
            ceiling = ceiling_of(variables, name).over(statistics, None)
            found = [quantities_of(statistics, each, ceiling=ceiling) for each in own]
        effects[name] = [_Effect(name, found)]
    return effects


def _differences(
    averager: Averager, variables: Variables, name: str, levels: list | None, fixed: list[str]
) -> list[_Effect]:
    """Of each level from the first; or of 1 from 0, for a number."""
    settings = [{name: level} for level in levels or (0, 1)]
    additive = variables.is_additive(name, fixed)
    if predictor_of(variables.rows).link == "identity" and not averager.hides_error_of(name):
        averager = averager.holding_effects()
    found = run_scenarios(averager, variables, settings, additive)
    first, *others = map(key_text, levels or (0, 1))
    outcomes = range(len(found.each[0].means))
    return [
        _Effect(
            f"{name}[{level} - {first}]" if levels else name,
            [found.difference(0, k, outcome) for outcome in outcomes],
        )
        for k, level in enumerate(others, 1)
    ]


def _chosen(variables: Sequence[str] | str | None, names: list[str]) -> list[str]:
    listed = names if variables is None else variables
    listed = [listed] if isinstance(listed, str) else listed
    if not isinstance(listed, list | tuple) or not listed or any(k not in names for k in listed):
        raise ValueError(
            f"variables is {variables!r:.60}; pass some of the model's: {', '.join(names[:20])}."
        )
    return list(listed)


@np.errstate(all="ignore")
def marginal_effects(
    statistics: Statistics,
    X: Any,
    variables: Sequence[str] | str | None,
    weights: Any,
    within: Sequence[str] | str | None,
    at: Mapping[str, Any] | None,
    **keywords: Any,
) -> Estimate:
    given = variables_of(statistics, X, keywords)
    check_by(statistics, given.data, keywords.get("by"))
    split_by = listed_names(within, "within")
    settings, at_cells = read_settings(given, at, split_by)
    base = given.with_values(settings[0])
    indices = predictor_of(base.rows).indices()
    chosen = _chosen(variables, base.names({part.column for own in indices for part in own}))
    levels = {name: base.levels(name) for name in chosen}
    steps = [name for name in chosen if levels[name] is not None]
    steps += [k for k in chosen if k not in {*steps, *settings[0]} and base.is_switch(k)]
    if set_too := [name for name in steps if name in settings[0]]:
        if variables is not None or len(set_too) == len(chosen):
            raise ValueError(f"{set_too[0]}'s effect sets its levels itself; leave it out of at=.")
        chosen = [name for name in chosen if name not in set_too]
        steps = [name for name in steps if name not in set_too]
    cell, cells = split_rows(base, split_by)
    check_terms(len(chosen) * len(cells.texts) * len(settings))
    averager = averager_of(base, weights, cell, len(cells.texts), [*steps, *settings[0]])

    quantities: list[Quantity] = []
    for setting in settings:
        known = base if setting is settings[0] else base.with_values(setting)
        found = _slopes(averager, known, [name for name in chosen if name not in steps])
        for name in steps:
            found[name] = _differences(averager, known, name, levels[name], [*split_by, *setting])
        effects = [effect for name in chosen for effect in found[name]]
        for k in range(len(cells.texts)):
            quantities += [outcome[k] for effect in effects for outcome in effect.outcomes]
    names = Dimension([effect.name for effect in effects], {})
    own = with_outcomes(statistics, names, len(effects[0].outcomes), outcomes_first=True)
    terms, columns = name_terms(own, cells, at_cells)
    return Estimate(**estimate_fields(statistics, quantities, terms), _cells=columns)
