"""The rows of the calibration table, by name."""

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
    series,
    shapes,
    smooths,
    subsets,
    survival,
    unit_roots,
    variants,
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
    series,
    unit_roots,
    smooths,
    survival,
    variants,
)
NULLS = {name: null for family in _FAMILIES for name, null in family.NULLS.items()}
