"""The rows of the calibration table."""

from . import (
    breaks,
    curves,
    glm,
    likelihoods,
    linear,
    mixed,
    resistant,
    sandwiches,
    screens,
    serial,
    shapes,
    subsets,
)

_FAMILIES = (
    linear,
    sandwiches,
    glm,
    screens,
    likelihoods,
    mixed,
    resistant,
    curves,
    shapes,
    subsets,
    serial,
    breaks,
)
NULLS = {name: null for family in _FAMILIES for name, null in family.NULLS.items()}
