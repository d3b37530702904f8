"""Fits a built likelihood to a batch: every fit from the usual starts, then retries for some."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._kernels.batch.problems import Work
from ..._kernels.batch.results import COV_UNDEFINED, FAILED, NOBS, NOT_CONVERGED, Results
from ..._kernels.inference import scores as kinds
from ..._kernels.likelihood import fitting
from ..._kernels.likelihood.influence import INFLUENCE_SUMS
from ..._kernels.likelihood.robust import Clusters
from ..._kernels.likelihood.sums import NO_COLUMN, Likelihood
from ..data import FREQUENCY, NO_INTS, NO_TABLE, Data
from ..describe import describe
from ..machine import check_memory
from ..runner import Runner, call
from ..schedule import fit_cycles, for_each
from ..solving.covariance import Covariance, errors_from_meat
from ..solving.iteration import capacity
from ..tables import Tables, allocate
from .programs import program_cost

_LEAST_ROBUST_ERROR = 1e-6  # one under this share of the model's error is only rounding


class Optimum(NamedTuple):
    """What profiling the terms starts from."""

    data: Data
    model: Likelihood
    given: np.ndarray
    parameters: np.ndarray  # (fits, parameters)
    influences: np.ndarray  # (fits, terms, sums), as in `_kernels/likelihood/influence.py`


class Maximised(NamedTuple):
    """Beside the tables, each has a row for each fit."""

    tables: Tables
    means: np.ndarray  # those that the builder was asked for
    closing: np.ndarray  # the means at the optimum
    further: np.ndarray  # the nuisance estimates, which are no terms
    deviance: np.ndarray  # the least that was reached, converged or not
    weight: np.ndarray  # the sum over the rows
    least_pivot: np.ndarray  # the least share of its information that a parameter has to itself
    optimum: Optimum | None  # if the influences were wanted


class _Run(NamedTuple):
    """What the kernel leaves."""

    results: Results
    outputs: np.ndarray
    seen: int

    def mean_weight(self) -> np.ndarray:
        return self.outputs[:, fitting.WEIGHT_SUM] / self.results.summary[:, NOBS]


def _output_widths(model: Likelihood, terms: int, wanted: fitting.Wanted) -> list[int]:
    """Of the kernel's statistics, and of each further part of its outputs."""
    return [
        fitting.OWN_OUTPUTS,
        len(model.programs.summary.outputs),
        len(model.programs.final.outputs),
        len(model.to_terms) - terms,
        len(model.parameters) if wanted.influences else 0,
        INFLUENCE_SUMS * terms if wanted.influences else 0,
        (terms + 1) * (terms + 2) // 2 if wanted.clusters.wanted else 0,
    ]


def effort_of(model: Likelihood, data: Data) -> float:
    """Roughly, a fit's time as a multiple of least squares', which sizes the threads' tasks."""
    per_draw = program_cost(model.programs.main) + len(model.summands) ** 2
    per_row = per_draw * max(len(model.draws), 1) + 50
    return per_row * 48 / (fit_cycles(8, data.width) + 50)


def in_lanes(model: Likelihood, work: Work) -> Work:
    """A simulated likelihood takes one fit at a time."""
    return work._replace(spread=work.spread or len(model.draws) > 0)


def _clusters(data: Data, covariance: Covariance | None) -> Clusters:
    if covariance is None:
        return Clusters(False, 0, 0, 0, NO_COLUMN)
    ways = covariance.columns
    places = {name: k for k, name in enumerate(data.named, data.width + 2)}
    first = places[ways[0]] if ways else 0
    return Clusters(True, first, len(ways), covariance.span, places.get(FREQUENCY, NO_COLUMN))


def small_sample_factor(kind: int, nobs: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Of a sandwich, as for a GLM: 1 for HC0, n/(n − p) for HC1 and (n − 1)/(n − p) for CR1."""
    df = nobs - parameters
    return {kinds.HC0: df, kinds.HC1: nobs}.get(kind, nobs - 1) / df


@np.errstate(all="ignore")
def use_meat(
    runner: Runner,
    tables: Tables,
    covariance: Covariance,
    meat: np.ndarray,
    clusters: np.ndarray,
    weight_sums: np.ndarray,
) -> None:
    """Replace the model's errors by the sandwich's."""
    outputs = tables.outputs
    factor = small_sample_factor(covariance.kind, tables.nobs, outputs["parameters"])
    defined = (tables.nobs > outputs["parameters"]) & (clusters > 1)
    outputs["meat"] = meat * np.where(defined, factor, np.nan)[:, None]
    if covariance.columns:
        outputs |= {"clusters": clusters, "df_test": np.where(clusters > 1, clusters - 1, np.nan)}

    mean_weight = weight_sums / tables.nobs
    classical = tables.stderr * np.sqrt(mean_weight)[:, None]
    errors_from_meat(runner, tables)
    tables.stderr[np.isnan(classical) | (tables.stderr < _LEAST_ROBUST_ERROR * classical)] = np.nan
    undefined = (np.isnan(tables.stderr) & ~np.isnan(classical)).any(axis=1)
    if undefined.any():
        tables.flags[undefined] |= COV_UNDEFINED
        tables.seen |= COV_UNDEFINED


def _split_starts(model: Likelihood) -> tuple[Likelihood, Likelihood]:
    """The model with only the starts that every fit gets, and with only the retries."""
    start = model.programs.start
    split = len(start.outputs) - model.retries * len(model.parameters)
    usual, retried = (
        model._replace(programs=model.programs._replace(start=start._replace(outputs=outputs)))
        for outputs in np.split(start.outputs, [split])
    )
    return usual._replace(held_first=NO_INTS, retries=0), retried


def _keep_improved(fits: np.ndarray, first: _Run, retry: _Run) -> _Run:
    fits = fits[retry.outputs[fits, fitting.IMPROVED] > 0]
    for name in ("coef", "stderr", "summary", "flags", "factors"):
        getattr(first.results, name)[fits] = getattr(retry.results, name)[fits]
    first.outputs[fits] = retry.outputs[fits]
    return first._replace(seen=int(np.bitwise_or.reduce(first.results.flags)))


def _tables(run: _Run, statistics: np.ndarray, checksum: np.ndarray) -> Tables:
    converged = run.results.flags & (FAILED | NOT_CONVERGED) == 0
    outputs = {
        "loglik": np.where(converged, -0.5 * statistics[:, fitting.DEVIANCE], np.nan),
        "error_scale": np.where(converged, 1.0, np.nan),
        "iterations": np.nan_to_num(statistics[:, fitting.ITERATIONS]).astype(np.int64),
        "parameters": statistics[:, fitting.FREE],
        "response_checksum": checksum,
        "df_test": np.full(len(converged), np.inf),
    }
    return Tables(run.results, outputs, run.seen)


def fit_likelihood(
    runner: Runner,
    data: Data,
    model: Likelihood,
    terms: int,
    max_iter: int,
    covariance: Covariance | None = None,
    given: np.ndarray = NO_TABLE,
    fits: np.ndarray | None = None,
    in_doubt: Callable[[Tables], np.ndarray] | None = None,
    influences: bool = False,
) -> Maximised:
    """The data's named columns must be the builder's. Only the listed `fits` get results.

    `given` has the starts that the model left as None, in one row or in a row for each fit.
    `in_doubt` marks the fits that may be at a lower peak, which get the model's retries. Its
    tables have one output, "closing", and the errors of weights whose mean is 1.
    With `influences`, the result has an `optimum`.
    """
    problems = describe(data, runner.stop)
    wanted = fitting.Wanted(_clusters(data, covariance), influences)
    widths = _output_widths(model, terms, wanted)
    check_memory(8 * data.count * sum(widths), f"The results of {data.count:,} fits")
    given = np.ascontiguousarray(given)

    def run_kernel(model: Likelihood, fits: np.ndarray | None, outputs: np.ndarray) -> _Run:
        results = allocate(data.count, terms, False, data.weights is not None)
        arguments = model, wanted, given, results, outputs

        def work_on(work: Work) -> int:
            work = in_lanes(model, work)
            return call(fitting.fit_likelihoods, problems, work, capacity(data, work), *arguments)

        return _Run(results, outputs, for_each(runner, data, work_on, fits, effort_of(model, data)))

    usual, retried = _split_starts(model._replace(max_iter=max_iter))
    run = run_kernel(usual, fits, np.empty((data.count, sum(widths))))
    # These are views, so a better retry changes them too.
    parts = np.split(run.outputs, np.cumsum(widths[:-1]), 1)
    statistics, means, closing, nuisances, parameters, sums, meat = parts
    if in_doubt is not None and model.retries:
        with np.errstate(all="ignore"):
            stderr = run.results.stderr * np.sqrt(run.mean_weight())[:, None]
            doubtful = in_doubt(Tables(run.results._replace(stderr=stderr), {"closing": closing}))
        again = np.flatnonzero(doubtful & (run.results.flags & FAILED == 0))
        if len(again):
            run = _keep_improved(again, run, run_kernel(retried, again, run.outputs.copy()))
    tables = _tables(run, statistics, means[:, -1])
    if covariance is not None:
        clusters = statistics[:, fitting.CLUSTER_COUNT]
        use_meat(runner, tables, covariance, meat, clusters, statistics[:, fitting.WEIGHT_SUM])
    optimum = None
    if influences:
        sums = sums.reshape(data.count, terms, INFLUENCE_SUMS)
        optimum = Optimum(data, usual, given, parameters, sums)
    return Maximised(
        tables,
        means[:, :-1],
        closing,
        nuisances,
        statistics[:, fitting.DEVIANCE],
        statistics[:, fitting.WEIGHT_SUM],
        statistics[:, fitting.LEAST_PIVOT],
        optimum,
    )
