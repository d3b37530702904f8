"""Brings what an earlier release saved up to date, so that it answers as it did then."""

from typing import Any

import numpy as np


def _from_1(state: dict[str, Any]) -> None:
    if "tables" not in state:  # an accumulator
        return
    tables, flags = state["tables"], state["tables"].results.flags
    # Eight status bits, a bit for a spanned constant and the rank, at bits 0, 8 and 12.
    flags[:] = flags & 255 | (flags >> 8 & 1) << 10 | flags >> 12 << 14
    tables.seen = -1
    if state["description"].estimator in ("glm", "robust"):  # their tests were z tests
        tables.extras["df_test"] = np.full(len(flags), np.inf)


_STEPS = {1: _from_1}


def migrate(state: dict[str, Any], version: int) -> dict[str, Any]:
    for step in range(version, len(_STEPS) + 1):
        _STEPS[step](state)
    return state
