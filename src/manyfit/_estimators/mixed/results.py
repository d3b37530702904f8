"""What a fit with random effects derives: its variances and predictions."""

import dataclasses
import math
from typing import Any

import numpy as np

from ..._checks import check_flag, check_level
from ..._engine.data import Block
from ..._engine.panels.chunk import NUMBER, VALUE
from ..._inputs.containers.source import no_frame
from ..._inputs.keys.effects import absorbed_of
from ..._inputs.random_terms import by_factor, varying_terms
from ..._kernels.math.families import Family
from ..._kernels.variance.satterthwaite import LEAST_DF
from ..._results.fit import Fit, Statistic
from ..._results.rows.effects import effect_finder, match_levels
from ..._results.rows.indices import Index, Summand
from ..._results.rows.new_rows import NewRows
from ..._results.statistics import cached, derived
from ..._results.tables import build
from ..._spec import ITERATIONS, Output
from ..families.names import family_of
from ..families.prediction import FamilyPredictor
from .reference import StratifiedTests
from .solving import LINEAR_FAMILY, cell_places
from .variance_limits import chi_square_ratios, effect_limits, residual_limits

OUTPUTS = (
    Output("icc", public=True, headline=True),
    ITERATIONS,
    Output("loglik_ml"),
    Output("loglik_in_basis"),
    Output("loglik_propagated"),
    Output("effect_cov", per="any"),
    Output("variance_changes", per="any"),
    Output("variance_moves", per="any", absent=math.nan),
    Output("strata", per="any", absent=math.nan),
    Output("additions", per="any"),
    Output("variance_df", per="any"),
)
NOISE_OUTPUTS = (
    Output("dispersion", public=True, headline=True),
    Output("error_cov", per="any", public=True),
)


class VarianceStatistics(StratifiedTests):
    @cached
    def family(self) -> Family:  # type: ignore[override]
        settings = self.description.settings
        return family_of(settings) if "family" in settings else LINEAR_FAMILY

    @property
    def has_visits(self) -> bool:
        """Whether these are repeated measures, which have no effects."""
        return "residual" in self.description.settings

    @derived
    def parameters(self) -> np.ndarray:
        has_noise = self.family.free or "dispersion" in self.tables.outputs
        return self.rank + len(cell_places(self.description.effects)) + has_noise

    @derived
    def sigma(self) -> np.ndarray:
        """NaN where some mix of the other variances can take its place."""
        if self.has_visits:
            return np.sqrt(np.fmax.reduce(np.diagonal(self.error_cov, 0, 1, 2), axis=1))
        cells = len(cell_places(self.description.effects))
        width = self.variance_changes.shape[1] // cells
        shares = self.variance_changes[:, width - 1 :: width]
        arbitrary = np.isnan(self.effect_cov).all(axis=1) & (
            np.vecdot(shares, shares) > 1 / LEAST_DF
        )
        return np.where(arbitrary, np.nan, self.error_scale)

    def _rows_of_visits(self) -> tuple[dict[str, list[str]], dict[str, np.ndarray]]:
        """An autoregression lists only the covariances of neighbours, whose correlation is ρ."""
        settings = self.description.settings
        names = settings["visits"]
        each = np.arange(len(names))
        is_unstructured = settings["residual"] == "unstructured"
        earlier, later = (
            np.triu_indices(len(names), 1) if is_unstructured else (each[:-1], each[1:])
        )
        variances = self.error_cov[:, each, each]
        cov = self.error_cov[:, earlier, later]
        sd = np.sqrt(variances)
        labels = {
            "factor": ["residual"] * (len(names) + len(later)),
            "term": names + [names[k] for k in earlier],
            "other": [""] * len(names) + [names[k] for k in later],
        }
        return labels, {
            "variance": np.hstack([variances, cov]),
            "sd": np.hstack([sd, np.full_like(cov, np.nan)]),
            "correlation": np.hstack(
                [np.full_like(sd, np.nan), cov / sd[:, earlier] / sd[:, later]]
            ),
        }

    @np.errstate(all="ignore")
    def variance_rows(self) -> tuple[dict[str, list[str]], dict[str, np.ndarray]]:
        """The names of a fit's variances and then its covariances, and each fit's values."""
        if self.has_visits:
            return self._rows_of_visits()
        places = cell_places(self.description.effects)
        variance_at = {(id(e), j): cell for cell, (e, j, k) in enumerate(places) if j == k}
        paired = np.array([j != k for _, j, k in places])
        order = np.argsort(paired, kind="stable")
        places, paired = [places[cell] for cell in order], paired[order]
        names = [(e.name(), e.slopes[k], e.slopes[j] if j != k else "") for e, j, k in places]
        cov = self.effect_cov[:, order]
        row_sd = np.sqrt(self.effect_cov[:, [variance_at[id(e), j] for e, j, _ in places]])
        column_sd = np.sqrt(self.effect_cov[:, [variance_at[id(e), k] for e, _, k in places]])
        sd = np.where(paired, np.nan, row_sd)
        correlation = np.where(paired, (cov / row_sd / column_sd).clip(-1, 1), np.nan)
        if self.family.free:
            sigma = self.sigma[:, None]
            names.append(("residual", "", ""))
            cov = np.hstack([cov, sigma**2])
            sd = np.hstack([sd, sigma])
            correlation = np.hstack([correlation, np.full_like(sigma, np.nan)])
        factors, terms, others = map(list, zip(*names, strict=True))
        labels = {"factor": factors, "term": terms, "other": others}
        return labels, {"variance": cov, "sd": sd, "correlation": correlation}

    def variance_limits(self, level: float) -> np.ndarray:
        """Of `variance_rows`, as (2, fits, rows). A covariance has none, nor has a textbook fit."""
        if self.has_visits:
            variances = self._rows_of_visits()[1]["variance"]
            df = np.full(variances.shape, np.nan)
            df[:, : len(self.description.settings["visits"])] = self.variance_df
            return variances * chi_square_ratios(df, level)
        effects = self.description.effects
        places = cell_places(effects)
        variances = self.effect_cov[:, [j == k for _, j, k in places]]
        limits = np.full((2, len(variances), len(places) + self.family.free), np.nan)
        if "variance_moves" in self.tables.outputs:
            own = effect_limits(variances, self.variance_moves, self.strata, effects, level)
            limits[..., : variances.shape[1]] = own
            if self.family.free:
                limits[..., -1] = residual_limits(self.sigma**2, self.strata, level)
        return limits

    def own_tables(self) -> list[list[list]]:
        labels, values = self.variance_rows()
        columns: dict[str, list] = dict(labels)
        for name, per_fit in values.items():
            columns[name] = ["" if np.isnan(value) else value for value in per_fit[0]]
        if not any(labels["other"]):
            del columns["other"], columns["correlation"]
        return [[list(columns), *map(list, zip(*columns.values(), strict=True))]]


class RandomEffectsFit(Fit):
    """What `mf.mixed_curve` returns, and all that `MixedFit` shares with it."""

    icc = Statistic("The effects' share of the variance about the fixed part.")
    iterations = Statistic("The steps taken.")

    def _variance_table(self, more: dict[str, np.ndarray]) -> Any:
        statistics = self._statistics
        labels, values = statistics.variance_rows()
        count, size = values["sd"].shape
        codes = np.tile(np.arange(size), count)
        columns: dict[str, Any] = {
            name: (np.array(texts, object), codes) for name, texts in labels.items()
        }
        columns |= {name: numbers.ravel() for name, numbers in (values | more).items()}
        return build(statistics.description, columns, fits=np.repeat(np.arange(count), size))

    @property
    def variances(self) -> Any:
        """A table with a row for each variance, each covariance (`term` with `other`) and σ²."""
        return self._variance_table({})

    def variance_intervals(self, level: float = 0.95) -> Any:
        """`variances`, with confidence limits.

        Parameters
        ----------
        level : float
            The confidence level.

        Returns
        -------
        frame
            Its "lower" and "upper" bound the variance, and their roots bound `sd`. A covariance
            has none. Nor has a fit with `tests="textbook"`, or one that was saved by version 0.2.

        References
        ----------
        Graybill and Wang (1980). Confidence intervals on nonnegative linear combinations of
        variances. Journal of the American Statistical Association 75, 869–873.

        Examples
        --------
        >>> frame = {"y": [1, 2, 5, 7, 3, 3, 9, 8], "id": list("aabbccdd")}
        >>> found = mf.mixed("y ~ 1 + (1 | id)", frame).variance_intervals()
        >>> found[["factor", "variance", "lower", "upper"]].round(2)
             factor  variance  lower   upper
        0        id      9.38   2.22  135.17
        1  residual      0.75   0.27    6.19
        """
        lower, upper = self._statistics.variance_limits(check_level(level))
        return self._variance_table({"lower": lower, "upper": upper})


class MixedFit(RandomEffectsFit):
    """What `mf.mixed` returns."""

    dispersion = Statistic("A negative binomial's: given the effects, the variance is μ + this·μ².")
    error_cov = Statistic("With `residual`, the errors' covariance, with two axes over `visits`.")

    def _has(self, name: str) -> bool:
        return self._statistics.has_visits if name == "visits" else super()._has(name)

    @property
    def visits(self) -> tuple[str, ...]:
        """With `residual`, their names, in order."""
        if not self._statistics.has_visits:
            raise self._statistics.description.unavailable("visits")
        return tuple(self._statistics.description.settings["visits"])


def _new_random_terms(rows: NewRows) -> Any:
    """The new rows' levels and columns of Z, for each of the fit's factors."""
    description = rows.statistics.description
    source = rows.source
    assert source is not None
    groups = rows.own.get("groups", description.used.get("groups"))
    slopes = rows.own.get("slopes", description.used.get("slopes"))
    if not source.random and (
        groups is None or (source.resolve is no_frame and "groups" not in rows.own)
    ):
        raise ValueError(
            "Pass each row's groups=, or effects=False for the population's prediction."
        )
    fitted = description.effects
    if "slopes" in description.used and set(fitted[0].slopes[1:]) <= set(source.names):
        slopes = rows.own.get("slopes", list(fitted[0].slopes[1:]))
    elif "slopes" in description.used and slopes is None:
        raise ValueError("The fit used slopes=, and this answer needs it too.")
    factors = by_factor(varying_terms(source, groups, slopes, rows.shapes))
    if len(factors) != len(fitted):
        raise ValueError(f"groups has {len(factors)} factors, and the fit has {len(fitted)}.")
    return factors


def effects_at(rows: NewRows) -> list[tuple[str, np.ndarray, Block | None]]:
    """Each column of Z: its name, its effect at each row, and its values. A new level has none."""
    if not check_flag(rows.own.get("effects", True), "effects"):
        if any(rows.own.get(name) is not None for name in ("groups", "slopes")):
            raise ValueError("groups= and slopes= do nothing beside effects=False; drop them.")
        return []
    description = rows.statistics.description
    fitted = description.effects
    if not fitted:  # repeated measures predict the same for every subject
        if rows.own.get("slopes") is not None:
            raise ValueError("A fit with residual= has no effects; drop slopes=.")
        return []
    source = rows.source
    assert source is not None
    factors = _new_random_terms(rows)
    found = []
    firsts = iter(absorbed_of(fitted).numbers()[len(fitted) :])
    find = effect_finder(rows)[1]
    for effect, (given, columns, _) in zip(fitted, factors, strict=True):
        if "slopes" not in description.spec.arguments:
            columns = dict.fromkeys(effect.slopes)
        if len(columns) != len(effect.slopes):
            raise ValueError(
                f"slopes has {len(columns) - 1} columns, and the fit's has "
                f"{len(effect.slopes) - 1}."
            )
        levels = match_levels(
            rows.statistics.runner(), source, effect, given, rows.shapes, "groups"
        )
        for name, column in zip(effect.slopes, columns.values(), strict=True):
            stored = find(next(firsts) + levels)
            values = np.where(np.isnan(stored[..., NUMBER]), 0.0, stored[..., VALUE])
            found.append((name, values, column))
    return found


class EffectsPredictor(FamilyPredictor):
    keywords = "effects", "groups", "slopes"

    @np.errstate(all="ignore")
    def __init__(self, rows: NewRows) -> None:
        offset = rows.offset
        self._slopes = []
        for name, effect, column in effects_at(rows):
            if column is not None:
                self._slopes.append(Summand(0.0, None, name, rows.as_given(Block(effect))))
                column = column.at((None,) * (len(rows.shapes.batch) + 2 - column.values.ndim))
                effect = effect * rows.shapes.beside_responses(column).floats()
            offset = Block(effect if offset is None else offset.floats() + effect)
        super().__init__(dataclasses.replace(rows, offset=offset))

    def offset(self) -> Index:
        """It holds the effects, and changes with a column by that column's random slope."""
        return super().offset() + self._slopes
