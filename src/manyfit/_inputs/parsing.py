"""Reads a call's arguments into a `Sample`."""

from typing import Any

import numpy as np

from .._engine.data import FREQUENCY, Block, Data
from .._engine.runner import Runner
from .._options import HAC, Cluster
from .arranging import arrange
from .containers.labels import Label
from .containers.shapes import Shapes, fit_rows, match_response, read_numbers, read_rows
from .containers.source import Coding, Source
from .further import add_endogenous, read_frequencies, read_second, with_formula_offset
from .keys.by import key_name, read_column, read_keys
from .keys.clusters import WAYS, read_clusters, read_ids
from .keys.combinations import list_keys, read_combinations
from .keys.effects import Effect, Given, read_effects, read_factor
from .keys.groups import Groups
from .keys.periods import number_periods
from .options import Options
from .pairing import check_pairing, check_sequence
from .random_terms import read_random
from .reading import choose_coding, read_fitted
from .repeated import read_once
from .sample import Sample

_LONGEST_LAG = 10_000  # more lags than this and than the rows must be a mistake


def refuse_gaps(sample: Sample) -> None:
    """If the options ask for that."""
    for name, block in _named_blocks(sample) if sample.options.missing == "raise" else ():
        shape = block.values.shape
        axis = int(np.argmax(shape))
        step = max(shape[axis] * (1 << 20) // max(block.values.size, 1), 1)
        for start in range(0, shape[axis], step):
            gaps = block.at((*[slice(None)] * axis, slice(start, start + step))).missing()
            if gaps.any():
                row = np.unravel_index(gaps.argmax(), gaps.shape)[-2] + start * (
                    axis == len(shape) - 2
                )
                raise ValueError(
                    f"{name} has a missing value in row {row}, and missing='raise'. Fill it, or "
                    "pass missing='drop' to leave the row out of its fit."
                )


def _named_blocks(sample: Sample) -> list[tuple[str, Block]]:
    source = sample.source
    data = sample.data
    single = len(source.regressors) == len(source.names) and source.library is not None
    named = [
        (f"The column {source.names[k]!r}" if single else "X", b)
        for k, b in enumerate(data.regressors)
    ]
    named.append((source.response_name, data.response))
    named += [("weights", data.weights)] if data.weights is not None else []
    return named + list(data.named.items())


def _with_ids(sample: Sample, groups: Groups | None) -> Sample:
    runner = sample.runner
    source = sample.source
    shapes = sample.shapes
    cov = sample.options.cov
    found = read_clusters(runner, source, cov, shapes, groups) if isinstance(cov, Cluster) else {}
    for name, ids in sample.options.given("key").items():
        found[name] = read_ids(runner, source, ids, name, shapes, groups)
    if not found:
        return sample
    data = sample.data.adding({name: block for name, (block, _) in found.items()})
    spans = {name: span for name, (_, span) in found.items()}
    return sample.replace(data=data, spans=spans, clusters=data.named.get(WAYS[0]))


def _with_periods(sample: Sample, cov: HAC, groups: Groups | None) -> Sample:
    """The rows stay where they are, so that the fit is the same as under any other `cov`."""
    rows = sample.shapes.rows
    if cov.lags > max(rows, _LONGEST_LAG):
        raise ValueError(f"HAC has {cov.lags:,} lags, and there are only {rows:,} rows.")
    if cov.on is None and cov.within is None:
        return sample
    on, within = (
        None if value is None else read_column(sample.source, value, name, rows)
        for name, value in (("on", cov.on), ("within", cov.within))
    )
    periods = number_periods(sample.runner, rows, groups, on, within, int(cov.lags))
    if sample.options.missing == "raise" and (periods < 0).any():
        raise ValueError(
            f"HAC's on= or within= has a missing value in row {periods.argmin()}, and "
            "missing='raise'. Fill it, or leave the row out."
        )
    spans = {**sample.spans, "period": int(periods.max(initial=0)) + 2}  # -1 takes a place too
    return sample.with_column("period", periods).replace(spans=spans)


def _checked_coding(X: Any, y: Any, options: Options, coding: Coding | None) -> tuple:
    """As `choose_coding`, unless there is one. A lazy query must keep any order that is needed."""
    may_be_lazy = type(X) is not np.ndarray or type(y) is not np.ndarray
    if may_be_lazy:
        check_pairing(X, y, options)
    chosen = choose_coding(X, y, options) if coding is None else (coding, X, y)
    if may_be_lazy:
        check_sequence(X, y, chosen[0], options)
    return chosen


def _read_own_arguments(
    runner: Runner, source: Source, options: Options, shapes: Shapes, intercept: bool
) -> tuple[dict[str, Block], dict[str, Label]]:
    """The estimator's own that go with the rows, as named columns; and the levels of some."""
    named: dict[str, Block] = {}
    levels: dict[str, Label] = {}
    for name, value in options.own.items():
        match options.spec.arguments[name]:
            case "row":
                named[name] = read_rows(source, value, name, shapes, name in options.spec.dated)
            case "level":
                keys = Given([(key_name(value, value), value)], [])
                (levels[name],), named[name] = read_factor(runner, source, keys, shapes, name, name)
            case "combination":
                listed = list_keys(source, shapes, value, name)
                levels[name], named[name] = read_combinations(runner, source, shapes, listed, name)
            case "equation":
                named |= read_second(source, value, name, shapes, intercept)
            case "pairs":
                named["row"] = fit_rows(Block(np.arange(float(shapes.rows))), "rows", shapes)
    return named, levels


def read_columns(
    X: Any,
    y: Any,
    options: Options,
    coding: Coding | None = None,
    chunk: bool = True,
    may_be_empty: bool = False,
) -> Sample:
    """The rows as they were given, not yet arranged into groups or windows."""
    runner = Runner(options.threads, options.progress)
    design = X
    coding, X, y = _checked_coding(X, y, options, coding)
    source = read_once(design, y, lambda: read_fitted(runner, coding, X, y, options, chunk))
    shapes, response = match_response(source)
    intercept = bool(options.intercept) if source.intercept is None else source.intercept
    absorb = getattr(coding, "effects", None) or options.absorb
    absorbs = absorb is not None and not (isinstance(absorb, list | tuple) and not absorb)
    if not (intercept or source.names or absorbs or may_be_empty or options.given("regressors")):
        raise ValueError("There is nothing to fit: X has no columns, and there is no intercept.")
    weights = None
    if options.weights is not None:
        weights = read_numbers(source, options.weights, "weights")
        shapes = shapes.broadcast_with(weights)
    named = add_endogenous(source, options, shapes) if options.own or source.endogenous else {}
    effects: tuple[Effect, ...] = ()
    if absorbs:
        effects, columns = read_effects(runner, source, absorb, shapes)
        intercept = False
        named = named | columns
    elif options.spec.has_random_effects:
        effects, columns = read_random(runner, source, options, shapes)
        named |= columns
    if options.freq_weights is not None:
        named[FREQUENCY] = read_frequencies(source, options.freq_weights, shapes)
    columns, levels = _read_own_arguments(runner, source, options, shapes, intercept)
    named |= columns
    data = Data(
        [shapes.beside_responses(block) for block in source.regressors],
        shapes.rows_last(response),
        shapes.batch + shapes.responses,
        shapes.rows,
        intercept,
        None if weights is None else fit_rows(weights, "weights", shapes),
        named,
        options.min_obs,
        noise=source.noise,
    )
    keys = None if options.by is None else read_keys(source, options.by, shapes.rows)
    data = with_formula_offset(source, options, shapes, data)
    responses = len(shapes.responses)
    return Sample(
        runner, options, source, shapes, data, [], responses, keys, effects=effects, levels=levels
    )


def _read_and_group(
    X: Any, y: Any, options: Options, coding: Coding | None, may_be_empty: bool
) -> Sample:
    """A gap in a named column is a gap in its row."""
    sample = read_columns(X, y, options, coding, False, may_be_empty)
    groups = None if sample.keys is None else sample.keys.groups(sample.runner)
    if options.own or options.cov != "classical":
        sample = _with_ids(sample, groups)
    refuse_gaps(sample)
    for block in sample.data.named.values():
        if block.has_gaps():
            gaps = block.missing().any(axis=-1, keepdims=True)
            sample = sample.replace(data=sample.data.without_rows(gaps))
    if isinstance(options.cov, HAC):
        sample = _with_periods(sample, options.cov, groups)
    return sample


def read_unarranged(
    X: Any, y: Any, options: Options, coding: Coding | None = None, may_be_empty: bool = False
) -> Sample:
    """Parse and group, and leave the rows in place."""
    holdout = options.holdout
    if holdout is None:
        return _read_and_group(X, y, options, coding, may_be_empty)
    if holdout.sample is None or coding is not None:  # an estimator's own learns as it reads
        holdout.sample = _read_and_group(X, y, options, coding, may_be_empty)
    data = holdout.hide(holdout.sample.data, options.spec.with_role("equation"))
    return holdout.sample.replace(options=options, data=data)


def read_sample(
    X: Any, y: Any, options: Options, coding: Coding | None = None, may_be_empty: bool = False
) -> Sample:
    """Parse, group and arrange."""
    return arrange(read_unarranged(X, y, options, coding, may_be_empty))
