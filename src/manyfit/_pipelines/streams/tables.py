"""A call on a lazy table, a batch at a time where the estimator streams."""

from typing import Any

from ..._inputs.containers.lazy_tables import as_lazy_table
from ..._inputs.formula.transforms import learning_terms, unknown_terms
from ..._results.fit import Fit
from ..parts import Call, examples_of, learn_from
from .accumulator import Accumulator


class _Frugal(Accumulator):
    _backlog_rows = 8  # the engine has buffers of its own, and reading hides the extra passes


def fit_table(call: Call, frame: Any) -> Fit | None:
    """None if it needs all the rows at once."""
    formula = isinstance(call.arguments[call.design], str) and call.arguments["y"] is frame
    if (
        not (formula and call.accumulates and call.names_its_rows())
        or (table := as_lazy_table(frame)) is None
    ):
        return None
    coding, used = call.parse(table.empty())
    if learning_terms(coding) or unknown_terms(coding) or coding.calls("lag"):
        return None
    names = table.among(used)
    empty: Any = table.empty().select(names)
    learned = learn_from(coding, empty)
    if learned.needs_examples:
        if not table.repeats:
            return None
        learned = learn_from(
            coding, empty, *(examples_of(coding, batch) for batch in table.batches(names))
        )
    stream = _Frugal(learned, **call.shared()).update(empty)
    for batch in table.batches(names):
        stream.update(batch)
    return stream.fit(call.estimator, **call.own())
