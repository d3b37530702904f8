"""Least-squares spectra: the R² of y = m + a·cos(2π·f·t) + b·sin(2π·f·t) at each frequency f.

This is the generalised Lomb–Scargle periodogram (Zechmeister and Kürster, 2009), with harmonics.
"""

from typing import Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike

from ..._checks import check_choice, is_count
from ..._engine.data import Block, Data
from ..._engine.machine import check_memory
from ..._engine.pvalues import tails
from ..._engine.runner import Runner
from ..._engine.solving.iteration import OutputTable, for_each_resident
from ..._engine.tables import Tables, without_factors
from ..._inputs.containers.source import INTERCEPT, read_block
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._jit.lanes import WIDTH
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._results.rows.indices import Index
from ..._results.rows.prediction import Predictor
from ..._results.statistics import Statistics, derived
from ..._spec import PREDICTS, Output, Spec
from ..._types import Design, Values
from ..arguments import require_one_regressor
from ..common import run
from .kernel import MOST_TURNS, STATISTICS, Sweep, fit_spectra
from .shared_times import FORM_SIZE, sweep_shared_times

_SPECTRA = "power", "cosines", "sines"  # the outputs with a value for each frequency
_KEPT = {"peak": 0, "power": 1, "all": 3}  # how many of those
_MOST_HARMONICS = 50
_MOST_SHARED_CELLS = 1 << 22
_LEAST_SHARING = 3  # fits for each row, to repay solving the times once
_TERMS_OF_ONE_WAVE = 3


class _Peaks(Statistics):
    def public_outputs(self) -> list[Output]:
        """Without those that follow from a spectrum which was not kept."""
        sources = {"amplitude": "sines", "phase": "sines", "false_alarm": "power"}
        outputs = super().public_outputs()
        return [output for output in outputs if sources.get(output.name, "r2") in vars(self)]

    @derived
    def amplitude(self) -> np.ndarray:
        return self.runner().rowwise(np.hypot, self.cosines, self.sines)

    @derived
    def phase(self) -> np.ndarray:
        return self.runner().rowwise(np.arctan2, self.sines, self.cosines)

    @np.errstate(all="ignore")
    def _chance_of(self, power: np.ndarray) -> np.ndarray:
        """The chance that noise has a peak so high anywhere in the band.

        With p the F test's tail at one frequency, it is the lesser of Šidák's 1 − (1 − p)ᵐ over the
        m frequencies, and 1 − (1 − p)·exp(−τ), where τ is Rice's expected number of times that the
        spectrum rises through this power (Baluev, 2008).
        """
        from scipy.special import gammaln

        frequencies = self.description.settings["frequencies"]
        waves = len(self.description.terms) - 1  # two for each harmonic
        df = np.where(self.count > waves + 1, self.count - 1 - waves, np.nan)
        f_stat = power / (1 - power) * (df / waves)[:, None]
        at_one = tails(self.runner(), f_stat, df, np.full(len(df), float(waves)))
        log_below = np.log1p(-at_one)

        # How fast the waves turn as the frequency moves. The root is that of the mean of h².
        speed = 2 * np.pi * self.time_spread * np.sqrt((waves + 2) * (waves + 1) / 12)
        rate = np.ptp(frequencies) * speed / np.sqrt(np.pi)
        rate *= np.exp(gammaln((df + waves - 1) / 2) - gammaln(waves / 2) - gammaln(df / 2))
        exponent = (df[:, None] - 1) / 2
        # Below the power that is crossed most often, τ would fall while the chance rises.
        height = np.maximum(power, (waves - 1) / (waves - 1 + 2 * exponent))
        crossings = rate[:, None] * height ** ((waves - 1) / 2) * (1 - height) ** exponent
        return -np.expm1(np.maximum(log_below - crossings, len(frequencies) * log_below))

    @derived
    def false_alarm(self) -> np.ndarray:
        return self._chance_of(self.power)

    @derived
    def pvalue_peak(self) -> np.ndarray:
        return self._chance_of(self.r2[:, None])[:, 0]


class _Waves(Predictor):
    def predict(self) -> np.ndarray:
        return self._sum(self.statistics.coef.T)

    def indices(self) -> list[Index]:
        """The derivative of a·cos ωt + b·sin ωt is ωb·cos ωt − ωa·sin ωt."""
        terms = self.statistics.coef.T
        omega = 2 * np.pi * np.outer(np.arange(len(terms) // 2) + 1, self.statistics.frequency)
        derivative = np.zeros_like(terms)
        derivative[1::2] = omega * terms[2::2]
        derivative[2::2] = -omega * terms[1::2]
        return [self.tangent([self._sum(derivative)])]

    def _sum(self, terms: np.ndarray) -> np.ndarray:
        frequency = self.statistics.frequency

        def waves(fits: np.ndarray, times: np.ndarray) -> np.ndarray:
            turns = times * frequency[fits]
            angles = 2 * np.pi * (turns - np.rint(turns))
            value, *coef = terms[:, fits]
            for harmonic, (a, b) in enumerate(zip(coef[::2], coef[1::2], strict=True), 1):
                value = value + a * np.cos(harmonic * angles) + b * np.sin(harmonic * angles)
            return value

        return self.rows.pointwise(waves)


class SpectrumFit(Fit):
    """What `mf.spectrum` returns."""

    frequency = Statistic("That of the highest peak.")
    pvalue_peak = Statistic("Its false alarm probability.")
    power = Statistic("The share of the variance that each frequency explains.")
    amplitude = Statistic("Of each frequency's first harmonic.")
    phase = Statistic("In radians: that is amplitude·cos(2π·f·t − phase).")
    false_alarm = Statistic("The chance that noise has a peak so high, at any frequency.")

    @property
    def frequencies(self) -> np.ndarray:
        """Those at which the spectra were taken."""
        return np.array(self._statistics.description.settings["frequencies"])


SPEC = Spec(
    "spectrum",
    "Least-squares spectrum",
    PREDICTS | {"rss", "r2"},
    (
        Output("frequency", public=True, headline=True),
        Output("pvalue_peak", public=True, headline=True),
        Output("power", per="any", public=True),
        Output("amplitude", per="any", public=True),
        Output("phase", per="any", public=True),
        Output("false_alarm", per="any", public=True),
        Output("cosines", per="any"),
        Output("sines", per="any"),
        Output("time_spread"),
    ),
    without=("intercept", "cov"),
    vector=True,
    derives=_Peaks,
    predictor=_Waves,
    returns=SpectrumFit,
)


def _shared_solvers(runner: Runner, data: Data, frequencies: np.ndarray) -> np.ndarray:
    """The table of `sweep_shared_times`. αᵢ and βᵢ are the fit of a series that is 1 at time i."""
    rows = data.rows
    times = data.regressors[0].map(lambda a: a.reshape(1, -1, 1))
    impulses = Data([times], Block(np.eye(rows)[..., None]), (rows,), rows)
    fitted = solve_spectra(runner, impulses, frequencies, 1, _KEPT["all"]).outputs
    solvers = np.stack([fitted["cosines"].T, fitted["sines"].T], axis=2)  # (frequencies, rows, 2)
    # SᵀS = (XᵀX)⁻¹ for the centred waves X, and (a, b) explains its quadratic form in XᵀX.
    products = np.linalg.pinv(np.nan_to_num(solvers.mT @ solvers), hermitian=True)
    forms = np.column_stack([products[:, 0, 0], 2 * products[:, 0, 1], products[:, 1, 1]])

    size = len(frequencies)
    table = np.pad(np.hstack([solvers.reshape(size, -1), forms]), [(0, -size % WIDTH), (0, 0)])
    table[size:, -FORM_SIZE:] = np.nan  # so that the padding is never a peak
    blocks = table.reshape(-1, WIDTH, table.shape[1]).mT
    return np.ascontiguousarray(blocks).reshape(len(blocks), -1)


def _can_share_times(data: Data, sweep: Sweep, harmonics: int) -> bool:
    """Whether `sweep_shared_times` applies, and repays its table."""
    times = data.regressors[0]
    return (
        harmonics == 1
        and data.weights is None
        and data.starts is None
        and times.values.size == data.rows
        and data.rows > _TERMS_OF_ONE_WAVE
        and data.count > _LEAST_SHARING * data.rows
        and data.rows * max(len(sweep.frequencies), data.rows) < _MOST_SHARED_CELLS
        and float(np.abs(times.floats()).max()) * sweep.fastest <= MOST_TURNS
    )


def _new_sweep(frequencies: np.ndarray, count: int, kept: int) -> Sweep:
    size = len(frequencies)
    check_memory(8 * count * size * kept, f"The spectra of {count:,} fits (keep='peak' has none)")
    evenly_spaced = np.linspace(frequencies[0], frequencies[-1], size)
    step = 0.0
    if np.allclose(frequencies, evenly_spaced, rtol=1e-15, atol=0):
        step = float(frequencies[-1] - frequencies[0]) / max(size - 1, 1)
    power, cosines, sines = (np.empty((count, size if k < kept else 0)) for k in range(3))
    peaks = np.full(count, np.nan)
    return Sweep(frequencies, step, float(frequencies.max()), power, cosines, sines, peaks)


def solve_spectra(
    runner: Runner, data: Data, frequencies: np.ndarray, harmonics: int, kept: int
) -> Tables:
    """The fits at the peaks, with the first `kept` of "power", "cosines" and "sines"."""
    size = len(frequencies)
    sweep = _new_sweep(frequencies, data.count, kept)
    output_table = OutputTable(SPEC, STATISTICS, without_factors(data.count, 2 * harmonics, True))

    def fit(peaks_known: bool, fits: np.ndarray | None = None) -> int:
        arguments = (sweep, peaks_known, output_table.tables.results, output_table.values)
        effort = 5 if peaks_known else size * harmonics**2
        return for_each_resident(
            runner, data, fit_spectra, *arguments, effort=effort, spreads=False, fits=fits
        )

    shares = _can_share_times(data, sweep, harmonics)
    if shares:
        solvers = _shared_solvers(runner, data, frequencies)
        for_each_resident(
            runner, data, sweep_shared_times, sweep, solvers, effort=size / 20, spreads=False
        )
        fit(peaks_known=False, fits=np.flatnonzero(np.isnan(sweep.peaks)))
    tables = output_table.close(fit(peaks_known=shares))
    tables.outputs |= {name: getattr(sweep, name) for name in _SPECTRA[:kept]}
    return tables


def _read_frequencies(frequencies: ArrayLike | None) -> np.ndarray:
    given = read_block([] if frequencies is None else frequencies, "frequencies", "D")
    grid = np.array(given.floats(), ndmin=1)
    if grid.ndim != 1 or not grid.size or not ((grid >= 0) & (grid < np.inf)).all():
        raise ValueError("Pass frequencies=, in cycles for a unit of x: finite, and 0 or more.")
    return grid


@estimator(SPEC)
def spectrum(
    x: Design,
    y: Values | None = None,
    frequencies: ArrayLike | None = None,
    harmonics: int = 1,
    *,
    keep: Literal["all", "power", "peak"] = "all",
    **options: Unpack[Keywords],
) -> SpectrumFit:
    """Least-squares spectral analysis: a mean and a sinusoid, fitted at each frequency.

    Parameters
    ----------
    x : (*batch, n) array or column, in any order; or a formula of one regressor
        The times. They may be uneven, and differ between the fits.
    y : (*batch, n, *responses) array
        After a formula, the frame.
    frequencies : 1-D array
        In cycles for each unit of x; for dates, each `time_unit`.
    harmonics : int
        With more than one, each frequency's multiples are fitted together with it.
    keep : {"all", "power", "peak"}
        Whether to keep each frequency's power, amplitude and phase, only its power, or nothing but
        the peak. They take 24, 8 and 0 bytes for each fit and frequency.
    **options
        Those of `ols`, without `intercept` and `cov`.

    Returns
    -------
    SpectrumFit
        `power`, `amplitude`, `phase` and `false_alarm` have a last axis over `frequencies`. The
        terms, `r2`, `predict`, `frequency` and `pvalue_peak` are of the highest peak. A sinusoid
        that the times cannot show, such as the sine at Nyquist's frequency, counts as zero.

    References
    ----------
    Zechmeister and Kürster (2009). The generalised Lomb-Scargle periodogram. Astronomy &
    Astrophysics 496, 577–584.

    Baluev (2008). Assessing the statistical significance of periodogram peaks. Monthly Notices of
    the Royal Astronomical Society 385, 1279–1285.

    Examples
    --------
    >>> t = np.array([0, 0.7, 1.1, 2.6, 3, 4.4, 5.2])
    >>> mf.spectrum(t, 2 * np.cos(np.pi * t), [0.25, 0.5, 0.75]).frequency
    np.float64(0.5)
    """
    grid = _read_frequencies(frequencies)
    if not is_count(harmonics, 1) or harmonics > _MOST_HARMONICS:
        raise ValueError(f"harmonics is {harmonics!r}; pass a number from 1 to {_MOST_HARMONICS}.")
    kept = _KEPT[check_choice(keep, "keep", _KEPT)]
    sample = read_sample(x, y, Options.of(SPEC, options))
    require_one_regressor(sample, with_intercept=True)
    tables = run(
        sample, lambda data, _: solve_spectra(sample.runner, data, grid, int(harmonics), kept)
    )
    terms = [f"{wave}{k + 1}" for k in range(harmonics) for wave in ("cos", "sin")]
    return finish(sample, tables, (INTERCEPT, *terms), frequencies=grid.tolist())
