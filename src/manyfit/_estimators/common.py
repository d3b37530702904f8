"""The steps that estimators share: running a solver in any layout."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._engine.assembly import in_slabs
from .._engine.data import FREQUENCY, Data
from .._engine.frequencies import as_copies, as_weights
from .._engine.panels.absorbed import FitChunk, fit_absorbing
from .._engine.runner import Runner
from .._engine.solving.covariance import LINEAR, Covariance, add_covariance
from .._engine.solving.least_squares import least_squares
from .._engine.tables import Tables, fit_bytes
from .._engine.windows.neighbourhoods import on_neighbourhoods
from .._inputs.keys.clusters import WAYS
from .._inputs.keys.effects import absorbed_of
from .._inputs.sample import Sample
from .._kernels.inference import scores as kinds
from .._kernels.math.families import Family
from .._options import HAC

# Fits a batch. It also gets the fits' numbers in the whole call, if it is given only some.
Solve = Callable[[Data, np.ndarray | None], Tables]


def unpenalised(data: Data) -> Data:
    """The least squares that a penalty or a prior is added to, for which one row is enough."""
    return data.replace(min_obs=1 if data.min_obs is None else data.min_obs)


def merged_squares(sample: Sample) -> Callable[[Data], Tables] | None:
    """In a cross-validation: the least squares of the sample's own rows, from merged sums."""
    holdout = sample.options.holdout
    return None if holdout is None else holdout.squares


def first_squares(sample: Sample, data: Data) -> Tables:
    """The least squares of the sample's own rows, for an estimator that goes on from there."""
    merge = merged_squares(sample)
    return least_squares(sample.runner, data) if merge is None else merge(data)


def window_axis(sample: Sample) -> int:
    return len(sample.data.axes) - sample.response_axes - 1


def _named_covariance(sample: Sample) -> Covariance | None:
    cov = sample.options.cov
    spans = sample.spans
    if isinstance(cov, str):
        return None if cov == "classical" else Covariance(getattr(kinds, cov))
    if isinstance(cov, HAC):
        if "period" not in spans:
            return Covariance(kinds.LAGS, int(cov.lags))
        return Covariance(kinds.PERIODS, int(cov.lags), spans["period"], ("period",))
    ways = tuple(way for way in WAYS if way in spans)
    kind = kinds.CLUSTER if cov.kind == "CR1" else getattr(kinds, cov.kind)
    return Covariance(kind, 0, max(1, *map(spans.__getitem__, ways)), ways)


def covariance_of(sample: Sample) -> Covariance | None:
    covariance = _named_covariance(sample)
    return covariance and covariance._replace(calibrated=sample.options.calibrated)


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
