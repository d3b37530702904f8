"""The rows of the calibration table, by name."""

from . import (
    curves,
    glm,
    likelihoods,
    linear,
    mixed,
    resistant,
    sandwiches,
    screens,
    shapes,
    subsets,
)

_FAMILIES = linear, sandwiches, glm, screens, likelihoods, mixed, resistant, curves, shapes, subsets
NULLS = {name: null for family in _FAMILIES for name, null in family.NULLS.items()}
