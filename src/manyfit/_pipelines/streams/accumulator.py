"""Least squares on rows that come a chunk at a time."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, Literal, TypedDict, Unpack

import numpy as np

from ..._engine import streams
from ..._engine.data import FREQUENCY, Data
from ..._engine.frequencies import as_weights
from ..._engine.runner import Runner
from ..._inputs.formula.coding import FormulaCoding
from ..._inputs.formula.transforms import require_same_in_chunks
from ..._inputs.keys.groups import take
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_columns, refuse_gaps
from ..._inputs.reading import parse_formula
from ..._inputs.sample import Sample
from ..._results.combine import check_alike
from ..._results.finish import finish_tables
from ..._results.fit import Fit
from ..._results.saving import storage
from ..._spec import LEAST_SQUARES, SPECS
from ..._types import TimeUnit
from .backlog import Backlog, layout_of
from .stream import Stream, Summed, add_chunk, key_names, outline_of, unite_keys, with_rounding_of


class _Keywords(TypedDict, total=False):
    intercept: bool
    weights: str | None
    freq_weights: str | None
    missing: Literal["drop", "raise"]
    min_obs: int | None
    tests: Literal["calibrated", "textbook"]
    dim: Hashable | None
    time_unit: TimeUnit
    threads: int | None


class Accumulator:
    """Least squares for more rows than memory holds: feed it chunks in any order, then `fit`.

    Its memory depends on the groups and terms, not on the rows. It has classical errors only, since
    the others need the rows again. Give each thread its own, and merge them.

    Parameters
    ----------
    formula : str, optional
        A factor's levels are those in the first chunk, unless its dtype declares them or they are
        given as ``C(x, levels=[...])``. Transforms that learn from the data or read other rows are
        refused.
    by, weights, freq_weights : column names, optional
        For chunks that are frames. Otherwise pass them to `update`.
    **options
        Also `intercept`, `missing`, `min_obs`, `tests`, `dim`, `time_unit` and `threads`, as for
        `ols`.

    Examples
    --------
    >>> stream = mf.Accumulator()
    >>> for x, y in ([5, 15, 25], [5, 20, 14]), ([35, 45, 55], [32, 22, 38]):
    ...     stream = stream.update(x, y)
    >>> stream.fit().coef.round(4)
    array([5.6333, 0.54  ])
    """

    _backlog_rows = 16  # for each group: about twice the memory of its totals
    _backlog_cells = 1 << 22  # however few the groups, so that there is work for the threads

    def __init__(
        self,
        formula: str | FormulaCoding | None = None,
        by: str | Sequence[str] | None = None,
        **options: Unpack[_Keywords],
    ) -> None:
        if not isinstance(formula, str | FormulaCoding | None):
            raise TypeError("formula must be text such as 'y ~ x', or None. Pass data to update().")
        for name, value in ("by", by), *((k, options.get(k)) for k in ("weights", FREQUENCY)):
            names = value if name == "by" and isinstance(value, list | tuple) else [value]
            if value is not None and not (names and all(isinstance(item, str) for item in names)):
                raise TypeError(
                    f"{name} must name columns here. Pass a chunk's own {name}= to update()."
                )
        given: dict[str, Any] = {
            "intercept": True,
            "min_obs": None,
            "threads": None,
            "by": by,
            **options,
        }
        if unknown := options.keys() - _Keywords.__annotations__.keys():
            raise TypeError(f"An Accumulator takes no {unknown.pop()}=.")
        # Making these checks the options now, and not at the first chunk.
        Options(**given)
        Runner(given["threads"])
        if formula is not None and not given["intercept"]:
            raise ValueError("A formula decides on its own intercept; add '- 1' to it instead.")
        self.__setstate__({"formula": formula, "options": given, "stream": None})

    def __getstate__(self) -> dict[str, Any]:
        stream = self._current()
        return {
            "formula": self._formula,
            "options": self._options,
            "stream": stream and stream.state(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._formula = state["formula"]
        self._options = state["options"]
        self._stream: Stream | None = state["stream"] and Stream.from_state(state["stream"])
        self._backlog: Backlog | None = None

    def _runner(self) -> Runner:
        return Runner(self._options["threads"])

    def _current(self) -> Stream | None:
        if self._stream is not None and self._backlog is not None and self._backlog.rows:
            self._stream = add_chunk(self._runner(), self._stream, *self._backlog.contents())
            self._backlog.rows = 0
        return self._stream

    def _read(self, X: Any, y: Any, given: dict[str, Any]) -> Sample:
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            own = self._options.get(name)
            if own is not None and not (isinstance(value, str | list | tuple) and value == own):
                raise TypeError(f"This accumulator has {name}={own!r}; do not pass another here.")
        options = Options(**self._options | given)
        if self._formula is not None and y is not None:
            raise TypeError("This accumulator has a formula; pass one frame, with no separate y.")
        if self._stream is not None and self._stream.table is not None:
            sample = read_columns(X, y, options, self._stream.description.coding)
        elif self._formula is None:
            sample = read_columns(X, y, options)
        else:
            coding = parse_formula(self._formula, X, options)
            require_same_in_chunks(coding)
            if isinstance(self._formula, str):
                for factor in coding.factors:
                    factor.awaits_levels = True
            sample = read_columns(X, None, options, coding)
        if sample.effects:
            raise ValueError("Absorbed effects need all the rows at once; use mf.ols.")
        if sample.source.unseen is not None and sample.source.unseen.any():
            raise ValueError(
                f"Row {sample.source.unseen.argmax()} has a factor level that the first chunk "
                "lacked, or that levels= leaves out. List them all, as in C(x, levels=[...])."
            )
        refuse_gaps(sample)
        return sample

    def _check(self, more: Stream) -> None:
        if self._stream is None or self._stream.table is None:
            return
        own = self._stream.description
        other = more.description
        if own.shape != other.shape or own.response_axes != other.response_axes:
            raise ValueError(
                f"These rows are for fits of shape {other.shape}, and the earlier ones for "
                f"{own.shape}."
            )
        check_alike(own, other, "These rows cannot join the earlier ones")
        names = *own.terms[own.intercept :], own.response_name
        for name, before, now in zip(names, self._stream.dated, more.dated, strict=True):
            if before != now:
                raise TypeError(f"{name} holds dates in some chunks and numbers in others.")

    def update(
        self,
        X: Any,
        y: Any = None,
        *,
        by: Any = None,
        weights: Any = None,
        freq_weights: Any = None,
    ) -> "Accumulator":
        """Add a chunk of rows. If it raises, nothing changes.

        Parameters
        ----------
        X, y
            As for `ols`. If the accumulator has a formula, `X` is the frame and there is no `y`.
        by, weights, freq_weights : optional
            This chunk's, as for `ols`, unless the accumulator names their columns.

        Returns
        -------
        Accumulator
            This one.

        Examples
        --------
        >>> stream = mf.Accumulator("y ~ x").update({"x": [0, 1], "y": [1, 3]})
        >>> stream.update({"x": [2, 3], "y": [2, 5]}).fit().coef.round(2)
        array([1.1, 1.1])
        """
        sample = self._read(X, y, {"by": by, "weights": weights, FREQUENCY: freq_weights})
        sample = sample.replace(data=as_weights(sample.data))
        data = sample.data
        keys = sample.keys.columns if sample.keys else []
        outline = outline_of(sample)
        self._check(outline)
        if not data.rows and self._stream is not None:
            return self
        self._add_chunk(sample, outline, keys)
        assert self._stream is not None
        self._stream = self._stream.with_seen(sample.source.seen)
        return self

    def _add_chunk(self, sample: Sample, outline: Stream, keys: list[Any]) -> None:
        data = sample.data
        backlog = self._backlog
        layout = layout_of(data, keys)
        if backlog is not None and backlog.layout == layout and 2 * data.rows <= backlog.capacity:
            if backlog.rows + data.rows > backlog.capacity:
                self._current()
                backlog = self._backlog_for(data, keys, layout)
            backlog.append(sample.runner, data, keys)
            if data.noise is not None and self._stream is not None:  # the backlog forgets it
                self._stream = with_rounding_of(sample.runner, self._stream, data)
            return
        stream = self._current()
        if stream is None or stream.table is None:
            stream = outline._replace(keys=[take(key, np.arange(0)) for key in keys])
        self._stream = add_chunk(sample.runner, stream, data, keys) if data.rows else stream
        if data.rows:
            self._backlog_for(data, keys, layout)

    def _backlog_for(self, like: Data, keys: list[Any], layout: list) -> Backlog:
        assert self._stream is not None
        capacity = self._backlog_rows * self._stream.axes()[self._stream.axis]
        if keys and not like.axes:
            capacity = max(capacity, self._backlog_cells // (like.width + 2))
        if (
            self._backlog is None
            or self._backlog.layout != layout
            or self._backlog.capacity < 0.9 * capacity
        ):
            self._backlog = Backlog(like, keys, layout, capacity)
        return self._backlog

    def _adopt(self, other: "Accumulator", stream: Stream) -> None:
        models = [
            (
                "".join(str(getattr(a._formula, "formula", a._formula)).split()),
                a._options["intercept"],
            )
            for a in (self, other)
        ]
        if models[0] != models[1]:
            raise ValueError(
                f"The formula and intercept must agree, and are {models[0]} and {models[1]}."
            )
        self._stream = stream

    def _check_options(self, other: "Accumulator") -> None:
        """Those that say what the rows mean, which an accumulator with no rows yet cannot show."""
        for name, default in ("time_unit", Options().time_unit), ("dim", None):
            own, theirs = (side._options.get(name, default) for side in (self, other))
            if own != theirs:
                raise ValueError(f"The {name} must agree, and is {own!r} and {theirs!r}.")
        stream = other._current()
        by = self._options["by"]
        if by is not None and stream is not None:
            names = key_names(stream.description)
            if names != ([by] if isinstance(by, str) else list(by)):
                raise ValueError(f"The keys must agree, and are {by!r} and {names}.")

    def merge(self, other: "Accumulator") -> "Accumulator":
        """Add the rows of another accumulator.

        Parameters
        ----------
        other : Accumulator
            Of the same model. It stays as it is.

        Returns
        -------
        Accumulator
            This one.

        Examples
        --------
        >>> first = mf.Accumulator().update([0, 1], [1, 3])
        >>> first.merge(mf.Accumulator().update([2, 3], [2, 5])).fit().coef.round(2)
        array([1.1, 1.1])
        """
        if not isinstance(other, Accumulator):
            raise TypeError(f"merge takes an Accumulator, and got a {type(other).__name__}.")
        own = self._current()
        theirs = other._current()
        runner = self._runner()
        if own is None or own.table is None or theirs is None or theirs.table is None:
            if theirs is not None and (own is None or own.table is None):
                self._check_options(other)
                self._adopt(other, theirs)
            return self
        self._check(theirs)
        keys, places = unite_keys(runner, own.keys, theirs.keys, key_names(own.description))
        sides = (own.table, places[0]), (theirs.table, places[1])
        table = streams.merge_tables(runner, len(own.precision) - 2, own.axis, *sides)
        whole = own._replace(keys=keys, table=table).with_seen(theirs.seen or own.seen)
        self._stream = whole.with_rounding(theirs.precision, theirs.floor)
        self._backlog = None
        return self

    def fit(self, estimator: Any = None, **own: Any) -> Fit:
        """The fit of all the rows so far, as one call on them would give it. More rows may follow.

        Parameters
        ----------
        estimator : function, optional
            One that needs only the rows' sums of products, such as `mf.lasso`. By default `ols`.
        **own
            That estimator's own arguments. Shared options go to the `Accumulator`.

        Returns
        -------
        Fit

        Examples
        --------
        >>> stream = mf.Accumulator().update([0, 1, 2, 3], [1, 3, 2, 5])
        >>> stream.fit().coef.round(2)
        array([1.1, 1.1])
        >>> stream.fit(mf.lasso, alpha=0.5).coef.round(2)
        array([1.7, 0.7])
        """
        spec = LEAST_SQUARES if estimator is None else getattr(estimator, "spec", None)
        if spec is None or spec.streams is None:
            able = ", ".join(name for name, known in SPECS.items() if known.streams)
            raise TypeError(f"An accumulator has only the rows' sums, which are enough for {able}.")
        if wrong := [k for k in own if spec is LEAST_SQUARES or k in Keywords.__annotations__]:
            raise TypeError(f"fit takes no {wrong[0]}=; shared options go to the Accumulator.")
        stream = self._current()
        if stream is None:
            raise ValueError("This accumulator has had no chunk; call update() first.")
        stream = stream.narrowed()
        description = stream.description
        keys = iter(stream.keys)
        labels = [
            dataclasses.replace(k, values=next(keys)) if k.role == "group" else k
            for k in description.labels
        ]
        description = description.replace(
            shape=stream.axes() if stream.keys else description.shape, labels=labels
        )
        table = (
            streams.empty_table(stream.axes(), len(stream.precision) - 2)
            if stream.table is None
            else stream.table
        )
        runner = self._runner()
        least = self._options["min_obs"]
        solve = functools.partial(
            streams.solve_totals, runner, table, stream.precision, floor=stream.floor
        )
        if spec is LEAST_SQUARES:
            return finish_tables(solve(description.intercept, least), description, runner.asked)
        with_level = functools.partial(solve, True, 1 if least is None else least)
        return estimator(Summed(runner, description, with_level), **own)

    def save(self, path: Any) -> None:
        """Write a checkpoint for `mf.load`, atomically.

        Parameters
        ----------
        path : str or Path
            A file that is there already is replaced.

        Examples
        --------
        >>> mf.Accumulator().update([0, 1], [1, 3]).save("checkpoint.mf")
        >>> mf.load("checkpoint.mf").update([2, 3], [2, 5]).fit().coef.round(2)
        array([1.1, 1.1])
        """
        storage.write(path, "Accumulator", self.__getstate__())

    def __repr__(self) -> str:
        if self._stream is None:
            return "<Accumulator: empty>"
        return f"<Accumulator: terms [{', '.join(self._stream.description.terms[:8])}]>"
