"""The steps that estimators share: check their arguments, and run a solver in any layout."""

import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from .._engine.assembly import in_slabs
from .._engine.covariance import LINEAR, Covariance, add_covariance
from .._engine.data import FREQUENCY, Data
from .._engine.frequencies import as_copies, as_weights
from .._engine.panels.absorbed import FitChunk, fit_absorbing
from .._engine.runner import Runner
from .._engine.tables import Tables, fit_bytes
from .._engine.windows.neighbourhoods import on_neighbourhoods
from .._inputs.containers.arrays import as_block
from .._inputs.containers.frames import is_frame, library_of, wrap
from .._inputs.containers.shapes import broadcast, resolve
from .._inputs.containers.source import read_block
from .._inputs.keys.clusters import WAYS
from .._inputs.keys.columns import match_keys
from .._inputs.keys.effects import absorbed_of
from .._inputs.keys.groups import as_key_column, plain_keys
from .._inputs.sample import Sample
from .._kernels.inference import scores as kinds
from .._kernels.math.families import Family
from .._options import HAC, is_count

# Fits a batch. It also gets the fits' numbers in the whole call, if it is given only some.
Solve = Callable[[Data, np.ndarray | None], Tables]


def check_max_iter(max_iter: Any) -> int:
    if not is_count(max_iter, 1):
        raise ValueError(f"max_iter is {max_iter!r}; pass a positive integer.")
    return min(int(max_iter), 1 << 40)


def check_positive(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < np.inf:
        raise ValueError(f"{name} is {value!r}; pass a positive number.")
    return float(value)


def check_choice(value: Any, name: str, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} is {value!r:.60}; pass one of {', '.join(allowed)}.")
    return value


def read_penalties(alpha: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, bool]:
    """And whether they are a grid, as a list is, and any 1-D array that is not one for each fit."""
    values = np.array(as_block(alpha, "alpha").floats())
    if not ((values >= 0) & (values < np.inf)).all():
        raise ValueError(f"alpha is {alpha!r:.40}; a penalty must be finite and 0 or more.")
    listed = isinstance(alpha, list | tuple) or (
        values.shape != shape and not hasattr(alpha, "loc")
    )
    if values.ndim == 1 and listed and not values.size:
        raise ValueError("The grid of penalties is empty.")
    return values, values.ndim == 1 and listed


def in_order_of_fits(sample: Sample, value: Any, name: str) -> Any:
    """A value for each fit is matched by its labels, if it has any."""
    groups = [label for label in sample.labels if label.role == "group"]
    if library_of(value) == "xarray":
        for label in sample.labels:
            if label.name in value.indexes and label.values is not None:
                value = value.sel({label.name: plain_keys(label.values)})
        return value.transpose(*[k.name for k in sample.labels if k.name in value.dims], ...)
    if library_of(value) != "pandas" or type(getattr(value, "index", None)).__name__ in (
        "RangeIndex",
        "NoneType",
    ):
        return value
    if sample.windows is not None:
        return resolve(sample.source, value, name)
    if not groups or len(groups) != value.index.nlevels:
        return value
    levels = [as_key_column(value.index.get_level_values(k), name) for k in range(len(groups))]
    places = match_keys(sample.runner, levels, [k.values for k in groups], [k.name for k in groups])
    if (places < 0).any():
        raise ValueError(f"The index of {name} lacks {np.sum(places < 0):,} of the groups' keys.")
    return value.iloc[places]


def in_order_of_terms(value: Any, terms: tuple[str, ...], name: str, default: Any = None) -> Any:
    """A value for each term is matched by its labels, if they are text. They are its last axis."""
    if library_of(value) == "xarray" and value.ndim and value.dims[-1] in value.indexes:
        labels, pick = list(value.indexes[value.dims[-1]]), lambda k: value[..., k]
    elif isinstance(value, Mapping):
        labels, pick = list(value), lambda k: np.array(list(value.values()), float)[k]
    elif library_of(value) == "pandas" and hasattr(value, "iloc"):
        labels, pick = list(value.axes[-1]), lambda k: value.iloc[..., k]
    elif library_of(value) in ("polars", "pyarrow") and is_frame(table := wrap(value, name)):
        labels, pick = table.columns, lambda k: table[:, k].to_native()
    else:
        return value
    if not all(isinstance(label, str) for label in labels):
        return value
    if default is not None and set(labels) < set(terms):
        given = dict(zip(labels, np.asarray(pick(list(range(len(labels))))), strict=True))
        return np.array([given.get(term, default) for term in terms])
    if sorted(labels) != sorted(terms):
        raise ValueError(
            f"{name} is labelled {', '.join(labels[:20])}, and the terms are "
            f"{', '.join(terms[:20])}. Use their names, or pass an array in their order."
        )
    return pick([labels.index(term) for term in terms])


def read_bounds(bounds: Any, names: tuple[str, ...], may_meet: bool = False) -> np.ndarray:
    """As (2, names). None is no bound."""
    pair = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    sides = (-np.inf, np.inf) if pair is None else pair
    if isinstance(sides, tuple | list) and len(sides) == 2:
        ends = zip(sides, (-np.inf, np.inf), strict=True)
        sides = [
            in_order_of_terms(free if side is None else side, names, "A bound", free)
            for side, free in ends
        ]
    try:
        lower, upper = table = np.array(
            [np.broadcast_to(np.asarray(s, float), len(names)) for s in sides]
        )
    except (TypeError, ValueError):
        raise ValueError(
            f"bounds must be (lower, upper), each a number or one for each of {', '.join(names)}."
        ) from None
    if not (proper := (lower < upper) | (may_meet & (lower == upper) & np.isfinite(lower))).all():
        raise ValueError(
            f"The lower bound of {names[proper.argmin()]} must be less than its upper bound."
        )
    return table


def semidefinite_root(matrix: np.ndarray, name: str) -> np.ndarray:
    """Independent rows R with RᵀR the matrix."""
    if matrix.shape[0] == matrix.shape[1] and np.allclose(matrix, matrix.T, 1e-10, 0):
        lengths = np.sqrt(np.abs(np.diagonal(matrix)))
        unit = np.where(lengths > 0, lengths, 1)
        values, vectors = np.linalg.eigh(matrix / unit / unit[:, None])
        if values.min(initial=0) > -1e-13:
            return (vectors * np.sqrt(values.clip(0))).T[values > 1e-13] * lengths
    raise ValueError(f"{name} must be a symmetric, positive semi-definite matrix.")


def per_fit(sample: Sample, value: Any, name: str) -> np.ndarray:
    """A number for all fits, or one for each, as a new flat array."""
    values = read_block(in_order_of_fits(sample, value, name), name, "D").floats()
    axes = sample.data.axes
    if values.ndim and (values.ndim != len(axes) or broadcast(values.shape, axes) != axes):
        raise ValueError(
            f"{name} has shape {values.shape}; pass one number, or one for each fit: {axes}."
        )
    return np.broadcast_to(values, axes).flatten()


def require_one_regressor(sample: Sample, with_intercept: bool = False) -> None:
    name = sample.options.spec.name
    if (count := len(sample.source.names)) != 1:
        raise ValueError(f"mf.{name} takes one regressor, and got {count}.")
    if with_intercept and not sample.data.intercept:
        raise ValueError(f"mf.{name} always has an intercept; leave '- 1' out of the formula.")


def unpenalised(data: Data) -> Data:
    """The least squares that a penalty or a prior is added to, for which one row is enough."""
    return data.replace(min_obs=1 if data.min_obs is None else data.min_obs)


def window_axis(sample: Sample) -> int:
    return len(sample.data.axes) - sample.response_axes - 1


def covariance_of(sample: Sample) -> Covariance | None:
    cov, spans = sample.options.cov, sample.spans
    if isinstance(cov, str):
        return None if cov == "classical" else Covariance(getattr(kinds, cov))
    if isinstance(cov, HAC):
        if "period" not in spans:
            return Covariance(kinds.LAGS, int(cov.lags))
        return Covariance(kinds.PERIODS, int(cov.lags), spans["period"], ("period",))
    ways = tuple(way for way in WAYS if way in spans)
    kind = kinds.CLUSTER if cov.kind == "CR1" else getattr(kinds, cov.kind)
    return Covariance(kind, 0, max(1, *map(spans.__getitem__, ways)), ways)


def counted(sample: Sample, data: Data) -> Data:
    """With any frequencies in the form that the estimator takes. Lags need real copies."""
    if FREQUENCY not in data.named:
        return data
    lagged = isinstance(sample.options.cov, HAC) and "period" not in sample.spans
    spec = sample.options.spec
    if spec.counts and not lagged:
        return as_weights(data)
    return as_copies(data, in_time=lagged)


def run_in_chunks(
    sample: Sample, fit: FitChunk, data: Data | None = None, **options: Any
) -> Tables:
    """For fits of copied rows. The options are `Absorbed`'s `bounds`, and `fit_absorbing`'s."""
    if sample.has_kernel:
        raise ValueError("Absorbed effects take a Rolling or an Expanding window only.")
    absorbed = absorbed_of(sample.effects)
    absorbed = absorbed._replace(bounds=options.pop("bounds", absorbed.bounds))
    data = counted(sample, sample.data if data is None else data)
    return fit_absorbing(sample.runner, data, absorbed, covariance_of(sample), fit, **options)


def run_in_slabs(sample: Sample, solve: Callable[[Runner, Data], Tables], passes: int) -> Tables:
    """For a solver that holds about so many least-squares results for each fit on its way."""
    working = passes * fit_bytes(sample.data.width)
    return run(sample, lambda data, _: in_slabs(sample.runner, data, solve, working))


def run(
    sample: Sample,
    solve: Solve,
    family: Family = LINEAR,
    chosen: np.ndarray | None = None,
    alike: bool = True,
) -> Tables:
    """Solve, and add the covariance. Windows are refitted from their rows.

    The fits are `alike` if no argument has a value for each.
    """
    covariances = [covariance_of(sample)]
    if sample.has_kernel and "stderr" in sample.options.spec.statistics:
        covariances.insert(0, Covariance(kinds.KERNEL, columns=("kernel",)))

    def solve_fully(data: Data, fits: np.ndarray | None) -> Tables:
        data = counted(sample, data)
        tables = solve(data, fits)
        for covariance in filter(None, covariances):
            add_covariance(sample.runner, data, tables, covariance, family)
        return tables

    if sample.windows is None or not sample.has_kernel:
        return solve_fully(sample.data, None)
    return on_neighbourhoods(
        sample.data, window_axis(sample), sample.windows, solve_fully, chosen, alike
    )
