"""A response of levels: numbers, text or categories."""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import FREQUENCY, Block
from ..._engine.runner import Runner
from ..._engine.tracing.builder import LikelihoodBuilder
from ..._engine.tracing.symbols import summed
from ..._inputs.containers import frames
from ..._inputs.formula.coding import FormulaCoding
from ..._inputs.formula.expressions import is_text
from ..._inputs.formula.factors import find_levels
from ..._inputs.keys.clusters import flat_ids
from ..._inputs.keys.groups import as_key_column, key_array
from ..._inputs.options import Options
from ..._inputs.parsing import read_sample
from ..._inputs.sample import Sample
from ..._pipelines.dispatch import is_lazy
from ..._results.finish import in_part

_MOST_LEVELS = 200
_FIRST_LOOK = 1024  # so many values usually show all the levels, and the rest need no sorting
_SLICE = 1 << 16
_NO_AND_YES = ("no", "yes"), ("false", "true"), ("n", "y"), ("0", "1")


class Outcome(NamedTuple):
    labels: tuple[str, ...]
    values: tuple[float, ...]  # that stand for them in the response; NaN for one that never comes
    null: float = math.nan  # the number that stands for a missing label

    def indicators(self, builder: LikelihoodBuilder, column: Any) -> list:
        """1 where the column has each level. Any other value makes its fit invalid."""
        found = [column == value for value in self.values]
        if not math.isnan(self.null):
            builder.usable = builder.usable * (column != self.null)
        builder.invalid = builder.invalid + (1 - summed(found))
        return found


class Labels(NamedTuple):
    """What a column of text or categories had, before it was replaced by numbers."""

    levels: np.ndarray
    ordered: bool


def _is_ordered(column: Any) -> bool:
    native = getattr(column, "to_native", lambda: None)()
    if frames.library_of(native) == "polars":
        return column.dtype == frames.narwhals().Enum
    return native is not None and frames.narwhals().is_ordered_categorical(column)


def as_numbers(y: Any, name: str) -> tuple[Any, Labels | None]:
    """Text and categories become their levels' numbers, and a null the next one."""
    library = frames.library_of(y)
    if y is None or isinstance(y, str) or is_lazy(y):
        return y, None
    if library == "pandas" and not hasattr(y, "iloc"):  # such as a Categorical
        y = sys.modules["pandas"].Series(y)
    if frames.is_tabular(y):
        if frames.is_frame(column := frames.wrap(y, name)) or not is_text(column):
            return y, None
        shape = tuple(column.shape)
        column = as_key_column(y, name)
    else:
        if getattr(getattr(y, "dtype", None), "kind", "O") in "fiub":
            return y, None
        column, shape = flat_ids(y.values if library == "xarray" else y, name)
        if key_array(column, exact=False)[0].dtype.kind in "fiub":
            return y, None
    levels, groups = find_levels(Runner(), column)
    codes = groups.codes().reshape(shape).astype(float)
    if library == "pandas":
        codes = type(y)(codes, y.index, name=y.name)
    elif library == "polars":
        codes = type(y)(y.name, codes)
    elif library == "xarray":
        codes = y.copy(data=codes)
    return codes, Labels(levels, _is_ordered(column))


def distinct_values(runner: Runner, block: Block) -> np.ndarray:
    """The finite ones. It stops once they are too many."""
    if block.mask is None:
        values = block.values.ravel("K")
    else:
        values = block.values[~np.broadcast_to(block.mask, block.values.shape)]
    known = np.unique(values[:_FIRST_LOOK])

    def others(first: int) -> np.ndarray:
        some = values[first : first + _SLICE]
        return np.unique(some[~np.logical_or.reduce([some == value for value in known])])

    if len(known) <= _MOST_LEVELS and len(values):
        new = runner.map(others, range(0, len(values), _SLICE))
        known = np.unique(np.concatenate([known, *new]))
    return known[np.isfinite(known)]


def _in_use(sample: Sample, block: Block, known: np.ndarray, numeric: bool) -> list:
    """The known levels, without those that only rows with a gap or no weight have."""
    data = sample.data
    lost = [
        column.missing().any(axis=-1, keepdims=True)
        for column in data.regressors
        if column.has_gaps()
    ]
    weights = filter(None, [data.weights, data.named.get(FREQUENCY)])
    lost += [~(column.floats() > 0) for column in weights]
    if not lost or in_part.get() or len(known) > _MOST_LEVELS:
        return known.tolist()
    kept = data.replace(response=block).without_rows(functools.reduce(np.logical_or, lost))
    numbers = known if numeric else np.arange(len(known))
    return known[np.isin(numbers, distinct_values(sample.runner, kept.response))].tolist()


def spell_level(level: Any) -> str:
    """A number that single precision holds exactly is given only that many digits."""
    if not isinstance(level, float):
        return str(level)
    is_single = abs(level) < 1e6 and float(np.float32(level)) == level
    return f"{level:.7g}" if is_single else f"{level:.15g}"


def labels_of(sample: Sample) -> Labels | None:
    """Of a formula's response, if it is text or categories."""
    source = sample.source
    if source.levels is None:
        return None
    name = source.response_name
    if name in source.frame.columns:
        return Labels(source.levels, _is_ordered(source.frame[name]))
    return Labels(source.levels, "levels" in name or name.startswith("C("))


def among_levels(settings: Mapping[str, Any]) -> tuple[Callable, str]:
    """The cause of an invalid fit whose values are all finite."""
    return np.isfinite, "{} has a value that is not among levels="


def _check_levels(levels: Any) -> list:
    if isinstance(levels, str | bytes | Mapping | set | frozenset) or not np.iterable(levels):
        raise ValueError(f"levels is {levels!r:.60}; pass a list of the values, in their order.")
    listed = list(levels)
    if any(level is None or np.ndim(level) or level != level for level in listed):
        raise ValueError("Each of levels must be one value, and none may be missing.")
    if len(set(listed)) < max(len(listed), 2):
        raise ValueError("levels must list two or more distinct values, in their order.")
    return listed


def _check_inferable(sample: Sample, labels: Labels | None, ordered: bool, name: str) -> None:
    """That the data can say what the levels are, for a caller who has not."""
    if in_part.get() and sample.source.levels is None:
        raise ValueError(
            f"Each part of a lazy or sparse call sees only some of {name}'s values; pass levels=."
        )
    if ordered and labels and not labels.ordered and labels.levels.dtype.kind not in "fiub":
        raise ValueError(
            f"{name} is text with no order. Pass levels= from lowest to highest, or an ordered "
            f"categorical. It has {', '.join(map(str, labels.levels[:12]))}."
        )


def read_outcome(
    sample: Sample, block: Block, labels: Labels | None, levels: Any, ordered: bool, name: str = "y"
) -> Outcome:
    """`levels` is the caller's list of them, if any."""
    if levels is None:
        _check_inferable(sample, labels, ordered, name)
    else:
        levels = _check_levels(levels)
    known = distinct_values(sample.runner, block) if labels is None else labels.levels
    if levels is not None and labels is None and known.dtype.kind == "f":
        # Rounded as the data are, so that a float32 0.1 is the level 0.1.
        levels = [k if isinstance(k, str) else known.dtype.type(k).item() for k in levels]
    listed = _in_use(sample, block, known, labels is None) if levels is None else levels
    if len(listed) > _MOST_LEVELS:
        raise ValueError(
            f"{name} has more than {_MOST_LEVELS} levels. If it is a measurement, use mf.ols."
        )
    if levels and len(known) and not in_part.get() and {*levels}.isdisjoint(known.tolist()):
        raise ValueError(
            f"None of {name}'s values, such as {known.tolist()[0]!r}, is among levels."
        )
    if labels is None and any(isinstance(level, str) for level in listed) and not in_part.get():
        raise ValueError(f"levels has text, and {name} holds numbers.")
    listed += [f"other {k + 1}" for k in range(2 - len(listed))]  # so that its fits get a status
    spelt = tuple(map(spell_level, listed))
    if labels is None:
        return Outcome(spelt, tuple(math.nan if isinstance(k, str) else float(k) for k in listed))
    places = {level: float(k) for k, level in enumerate(known.tolist())}
    return Outcome(spelt, tuple(places.get(k, math.nan) for k in listed), float(len(known)))


def response_numbers(X: Any, y: Any, options: Options) -> tuple[Any, Any]:
    """As `as_numbers`, unless y is a formula's frame."""
    in_formula = isinstance(X, str | FormulaCoding) and options.dim is None
    return (y, None) if in_formula else as_numbers(y, "y")


def read_levels(
    X: Any, y: Any, options: Options, levels: Sequence | None, ordered: bool
) -> tuple[Sample, Outcome]:
    y, labels = response_numbers(X, y, options)
    sample = read_sample(X, y, options, may_be_empty=ordered)
    name = sample.source.response_name
    labels = labels or labels_of(sample)
    return sample, read_outcome(sample, sample.data.response, labels, levels, ordered, name)


def recoded(codes: np.ndarray, meanings: Sequence[float]) -> np.ndarray:
    """The meaning of each code, which is its place among them. NaN stays NaN."""
    return np.array([*meanings, np.nan])[np.nan_to_num(codes, nan=-1).astype(np.int64)]


def as_yes_or_no(block: Block, levels: np.ndarray | None, name: str) -> Block:
    """From the numbers of levels that are words for those."""
    if levels is None:
        return block
    spelt = [str(level).lower() for level in levels]
    if not any({*spelt} <= {no, yes} for no, yes in _NO_AND_YES):
        raise ValueError(
            f"{name} has the levels {', '.join(map(str, levels[:6]))}. Say which is yes, as in "
            f"I({name} == {str(levels[-1])!r})."
        )
    meanings = [float(word in dict(_NO_AND_YES).values()) for word in spelt]
    return Block(recoded(block.floats(), meanings))
