"""Terms whose meaning differs between the groups, since a transform was learned in each."""

from typing import Any

import numpy as np

from ...._inputs.formula import expressions
from ...._inputs.formula.factors import Factor
from ...description import Description
from ...selection import learned_by

_SHIFTS = {"center", "noise", "grouped", "constants"}  # a state of these alone changes no unit


def _divisors(factor: Factor) -> np.ndarray | None:
    """What each group has divided the factor's columns by, as (groups, columns), if anything."""
    states = [s for s in factor.states if s["grouped"] and s.keys() - _SHIFTS]
    if not states:
        return None
    name = expressions.called(factor.tree())
    if len(states) == 1 and states[0] is factor.states[-1]:  # the outermost is learned last
        if name in ("scale", "standardize") and "scale" in states[0]:
            return states[0]["scale"][:, None]
        if name == "poly" and "norms2" in states[0]:
            return np.sqrt(states[0]["norms2"][:, 1:])
    raise ValueError(
        f"The term {factor.text} was learned in each group, so its coefficients mean different "
        "things and cannot be pooled. Give it the same knots, bounds or scale for all groups, or "
        "compute it as a column first."
    )


def term_units(description: Description) -> np.ndarray:
    """For each fit and term, its coefficient as a multiple of that in the units of the data."""
    shape = description.shape
    units = np.ones((np.prod(shape), len(description.terms)))
    if (owners := learned_by(description)) is None:
        return units
    owners = np.broadcast_to(owners, shape).ravel()
    coding: Any = description.coding
    divisors = list(map(_divisors, coding.factors))
    columns = {column.name: column for column in coding.columns}
    for term, name in enumerate(description.terms):
        for factor, _, k in columns[name].parts if name in columns else ():
            if (own := divisors[factor]) is not None:
                units[:, term] *= own[owners, k]
    return np.where(np.isfinite(units) & (units > 0), units, 1)
