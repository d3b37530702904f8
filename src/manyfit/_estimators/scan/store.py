"""The tables that a scan fills with its pairs."""

from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import NO_INTS
from ..._engine.tables import Tables, factor_width, one_term
from ..._kernels.batch.results import LOG_WEIGHTS, Results
from .pairs import FACTORS, Pairs
from .results import SPEC

_PAIR_BYTES = 60  # of any pair, and then for each term, with its p-value
_TERM_BYTES = 24


class Hits(NamedTuple):
    predictors: np.ndarray
    responses: np.ndarray
    pairs: Pairs  # with a value for each


class Store(NamedTuple):
    terms: int
    keeps_df: bool  # or else they follow from the rows and the rank
    widths: dict[str, int]  # of the pairs' `tests`

    @property
    def pair_bytes(self) -> int:
        numbers = 2 * self.keeps_df + sum(self.widths.values())
        return _PAIR_BYTES + _TERM_BYTES * self.terms + 8 * numbers

    def _results(self, count: int) -> Results:
        if self.terms == 1:
            return one_term(count).results
        coef, stderr = (np.empty((count, self.terms)) for _ in range(2))
        factors = np.empty((count, factor_width(self.terms)))
        summary = np.zeros((count, LOG_WEIGHTS))
        return Results(coef, stderr, summary, np.empty(count, np.int32), factors, NO_INTS)

    def new_tables(self, count: int) -> Tables:
        tables = Tables(self._results(count), {})
        if self.keeps_df:
            tables.outputs |= {"df_resid": np.empty(count), "df_test": np.empty(count)}
        for name, width in self.widths.items():
            if (output := SPEC.output(name)) is not None:
                tables.outputs[name] = np.empty(count if output.per == "fit" else (count, width))
        return tables

    def put(self, tables: Tables, shape: tuple, index: Any, pairs: Pairs) -> None:
        """At an index into the tables, as if they had this shape."""
        for name, values in pairs.arrays().items():
            if (table := tables.outputs.get(name, getattr(tables, name, None))) is not None:
                table.reshape(shape)[index] = values
        targets = {"coef": tables.coef, "stderr": tables.stderr, FACTORS: tables.results.factors}
        targets |= tables.outputs
        for name, values in {"coef": pairs.coef, "stderr": pairs.stderr, **pairs.tests}.items():
            if values.shape[-1] == 1:  # an array indexes a vector several times faster
                targets[name].reshape(shape)[index] = values[..., 0]
            else:
                targets[name].reshape(*shape, values.shape[-1])[index] = values

    def tables_of(self, found: list[Hits]) -> Tables:
        """In the order given."""
        tables = self.new_tables(sum(len(hits.predictors) for hits in found))
        first = 0
        for hits in found:
            stop = first + len(hits.predictors)
            self.put(tables, (len(tables),), slice(first, stop), hits.pairs)
            first = stop
        return with_flags_seen(tables)


def with_flags_seen(tables: Tables) -> Tables:
    tables.seen = int(np.bitwise_or.reduce(tables.flags))
    return tables
