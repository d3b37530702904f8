"""Reads a Cox model's own arguments: from a formula, and again for the fit's methods."""

import re
from typing import Any

import numpy as np

from ..._engine.data import Block, as_ids
from ..._inputs.containers.labels import Label
from ..._results.rows.new_rows import NewRows
from ..._results.rows.positions import recall_argument
from .strata import cross_keys, list_keys

_R_TERMS = {
    "Surv": "Write the time as the response and pass event=, as in mf.cox('time ~ age', frame, "
    "event='died'). A start time goes to entry=",
    "strata": "Leave it out of the formula, and pass strata='site'",
    "cluster": "Leave it out of the formula, and pass cov=mf.Cluster('id')",
}


def refuse_r_terms(formula: str) -> tuple[str, dict]:
    """As `Spec.rewrites`: R's survival package has terms for what are arguments here."""
    unquoted = re.sub(r"`[^`]*`|'[^']*'|\"[^\"]*\"", "", formula)
    for name, advice in _R_TERMS.items():
        if re.search(rf"(?<![\w.]){name}\(", unquoted):
            raise ValueError(f"A formula has no {name}(). {advice}.")
    return formula, {}


def recall(rows: NewRows, name: str, value: Any) -> Any:
    """The argument, or else the column that the fit named. None if the fit had neither."""
    description = rows.statistics.description
    if name not in description.used and value is not None:
        raise ValueError(f"{name}= was passed, but the fit had none.")
    assert rows.source is not None
    return recall_argument(description, rows.source, name, value, True)


def read_strata(rows: NewRows, strata: Any) -> tuple[Label, Block] | None:
    """Their keys, and each row's number."""
    if (found := recall(rows, "strata", strata)) is None:
        return None
    assert rows.source is not None
    are_names = strata is None and isinstance(found, list)
    listed = found if are_names else list_keys(rows.source, rows.shapes, found)
    keys, block = cross_keys(rows.statistics.runner(), rows.source, rows.shapes, listed)
    numbers = as_ids(block).floats()
    return keys, Block(np.where(block.missing(), np.nan, numbers))
