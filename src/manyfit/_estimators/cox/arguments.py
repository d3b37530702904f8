"""Reads a Cox model's own arguments: from a formula, and again for the fit's methods."""

import re
from typing import Any

import numpy as np

from ..._engine.data import Block, as_ids
from ..._inputs.containers.labels import Label
from ..._inputs.containers.shapes import read_rows
from ..._results.rows.new_rows import NewRows
from ..._results.rows.own_arguments import recall, recall_combinations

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


def read_strata(rows: NewRows, strata: Any) -> tuple[Label, Block] | None:
    """Their keys, and each row's number."""
    if (found := recall_combinations(rows, "strata", strata)) is None:
        return None
    keys, block = found
    return keys, Block(np.where(block.missing(), np.nan, as_ids(block).floats()))


def read_own_columns(rows: NewRows, given: dict[str, Any]) -> dict[str, Block]:
    """The rows' events, and any entries and strata."""
    assert rows.source is not None
    named = {}
    for name in "event", "entry":
        if (value := recall(rows, name, given.get(name))) is not None:
            named[name] = read_rows(rows.source, value, name, rows.shapes, name == "entry")
    if (strata := read_strata(rows, given.get("strata"))) is not None:
        named["strata"] = strata[1]
    return named
