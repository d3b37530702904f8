"""Tests of a mixed model's contrasts, from its strata (`strata.py`).

Let stratum b have ν_b degrees of freedom, and the share s_b of a contrast's estimated variance.
Kenward and Roger's degrees of freedom for one contrast are 1/Σ(s_b²/ν_b). They give the exact test
where one stratum has all. Elsewhere they fail in the far tail: a large t comes from a mean square
that is far too small, and that one's share is then small too.

So the critical value at any level is Banerjee's (1960, Sankhyā 22, 357–358),

    t² = Σ s_b·t²(ν_b)

which in a balanced design holds its level whatever the variances are. It is the contrast's variance
once each stratum's is multiplied by its t². In other designs that variance levels off, so a factor
that would add x times the residual's t² adds x/(1 + x·flattening). The estimate then moves with the
variances too, which adds about Σ 2·s_b²·flattening·(1/ν_b + 1/ν_residual) to its own (Kackar and
Harville 1984, Journal of the American Statistical Association 79, 853–862). Each stratum is also
multiplied by its mean square over its fitted variance, which is 1 at an interior REML optimum.
Where a model knows what the plug-in variance lacks, those `additions` are further strata, whose
shares are over and above 1.

A test of q contrasts is that of the one among their combinations with the largest t² (Scheffé's),
with q·F in place of t². Where they share a matrix of mean squares, as random slopes do, Hotelling's
T² takes q − 1 from ν_b.

A level is known by its χ² on q degrees of freedom. With L = log(1 + q·F/ν), matching the two tails
gives χ² = νL + (q − 2)·log(L/(1 − exp(−L))), which for small L is Bartlett's correction. That
logarithm is within 7% of 4L/(8 + L) up to L = 30, so the inverse is the root of a quadratic.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Lanes,
    any_lane,
    fma,
    maximum,
    minimum,
    no_lanes,
    splat,
    sqrt,
    where,
)
from ..._jit.memory import load_rows, next_eight, store_rows, take_floats
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    Ints,
    Matrix,
    Table,
    Vector,
    new_matrix,
    new_vector,
    overdrawn,
    part,
    rescale,
    triangle_at,
)
from ..inference.model import bilinear
from ..math.elementary import INF, NAN, log1p
from ..math.exponential import expm1
from .strata import (
    FAR_STEP,
    RESIDUAL_BIAS,
    RESIDUAL_DF,
    RESIDUAL_STEP,
    Additions,
    Strata,
    as_additions,
    as_strata,
)

# What `judge_contrasts` finds.
FIND_DF, FIND_BIAS, TO_REFERENCE, FROM_REFERENCE = range(4)

# The rows of a contrast's table of shares. It has a column for each factor, then for each addition,
# and last the residual's.
SHARE_ROWS = 6
_SHARE, _BIAS, _MULTIPLE, _DF, _LOST, _FLATTENING = range(SHARE_ROWS)

_ROUNDING = 1e-5  # a smaller share is none
_NO_ADDITION = 1e-10  # as is this of an addition, which comes from no differences
_NEARLY_ONE = 0.99  # a count of 1, less the error of the differences
_MOST_DF = 1e15  # stands for ∞
_LARGEST_LOG = 600.0
_MOST_MOVE = 0.25  # of s²·flattening, which is s·(1 − s) for two estimates of one contrast
_TOLERANCE = 1e-13
_MOST_STEPS = 120
_FREE_SECANTS = 10  # they may then be cycling, so every other step halves the bracket


class StratifiedContrasts(NamedTuple):
    """Each table has a row for each fit. Directions are in its basis, end to end."""

    strata: Table
    additions: Table  # it may be empty
    first_cells: Ints
    terms: int
    directions: Table
    spans: Table  # for a joint test, orthonormal directions or zeros; otherwise empty
    tested: Floats  # q for a joint test; otherwise empty
    df: Table  # of the reference distribution, for each direction; empty for its own


@inlined
def _lost_df(strata: Strata, factor: int, contrast: Vector, spans: Vector, df: Lanes) -> Lanes:
    """Hotelling's loss, times the squared share.

    A matrix of mean squares varies between the contrast and each other direction by half as much as
    along the contrast. A single mean square does so only in proportion to its shares.
    """
    terms = contrast.size
    excess = splat(0.0)
    for first in range(0, spans.size, terms):
        other = part(spans, first, first + terms)
        share = splat(0.0)
        for cell in range(strata.first_cells[factor], strata.first_cells[factor + 1]):
            change = bilinear(triangle_at(strata.changes, cell, terms), contrast, other)
            share = fma(change, strata.root_df[cell], share)
            excess = fma(df * change, change, excess)
        excess -= share * share
    return 2.0 * excess


@inlined
def _hidden_noise(strata: Strata) -> Lanes:
    """Where X takes every row within the levels, the noise is often estimated at zero, and its
    share with it. It then gets the share that it lacks of one degree of freedom.
    """
    lacking = maximum(_NEARLY_ONE - strata.residual[RESIDUAL_DF], 0.0)
    return where(strata.residual[RESIDUAL_BIAS] > _NEARLY_ONE, lacking, 0.0)


@inlined
def _most_df(strata: Strata, factor: int) -> Lanes:
    """Of a factor with several effects: those that its leading direction leaves to the rest.

    They are few only if the terms crowd the rows. That direction can then turn until it fits the
    noise away, and every variance comes out too small together.
    """
    first = strata.first_cells[factor]
    stop = strata.first_cells[factor + 1]
    total = strata.residual[RESIDUAL_DF]
    leading = splat(0.0)
    for cell in range(first, stop):
        own = strata.root_df[cell] * strata.root_df[cell]
        total += own
        leading = maximum(leading, own)
    return maximum(total - leading, 1.0) if stop - first > 1 else splat(INF)


@kernel
def find_shares(strata: Strata, contrast: Vector, spans: Vector, shares: Matrix) -> Lanes:
    """Returns the degrees of freedom, which are 0 if X has taken all of a stratum that it needs.

    The contrast is scaled to a length of 1.
    """
    terms = contrast.size
    factors = strata.first_cells.size - 1
    last = shares.width - 1
    largest = splat(0.0)
    squares = splat(0.0)
    for j in range(terms):
        largest = maximum(largest, abs(contrast[j]))
    for j in range(terms):
        contrast[j] /= largest
        squares = fma(contrast[j], contrast[j], squares)
    rescale(1.0 / sqrt(squares), contrast)

    reciprocal = splat(0.0)
    unmeasured = no_lanes()
    left = splat(1.0)
    left_by_positive = splat(1.0)  # a stratum with a negative share is not scaled by itself
    for factor in range(factors):
        share = bias = step = variance = splat(0.0)
        for cell in range(strata.first_cells[factor], strata.first_cells[factor + 1]):
            change = bilinear(triangle_at(strata.changes, cell, terms), contrast, contrast)
            share = fma(change, strata.root_df[cell], share)
            bias = fma(change, strata.biases[cell], bias)
            step = fma(change, strata.steps[cell], step)
            variance = fma(change, change, variance)
            unmeasured |= (strata.root_df[cell] == 0.0) & (abs(change) > _ROUNDING)
        used = share > _ROUNDING
        variance = maximum(variance, share * share / _most_df(strata, factor))
        df = where(used, maximum(share * share / variance, 1.0), _MOST_DF)
        lost = _lost_df(strata, factor, contrast, spans, df) / (share * share)
        most_lost = minimum(df - 1.0, max(spans.size // terms - 1.0, 0.0))
        lost = where(used, minimum(maximum(lost, 0.0), most_lost), 0.0)
        reciprocal = fma(variance, df / (df - lost), reciprocal)
        left -= share
        left_by_positive -= where(used, share, 0.0)

        slope = bilinear(triangle_at(strata.slopes, factor, terms), contrast, contrast)
        chord = bilinear(triangle_at(strata.chords, factor, terms), contrast, contrast)
        flattening = (1.0 / chord - 1.0 / slope) / FAR_STEP
        shares[_SHARE, factor] = where(used, share, 0.0)
        shares[_BIAS, factor] = where(used, maximum(bias, 0.0), 0.0)
        shares[_MULTIPLE, factor] = where(used, maximum(1.0 + step / share, _ROUNDING), 1.0)
        shares[_DF, factor] = df
        shares[_LOST, factor] = lost
        shares[_FLATTENING, factor] = where(used & (flattening > 0.0), flattening, 0.0)

    df = minimum(maximum(strata.residual[RESIDUAL_DF], 1.0), _MOST_DF)
    hidden = _hidden_noise(strata)
    left += hidden
    left_by_positive += hidden
    shares[_SHARE, last] = where(abs(left_by_positive) > _ROUNDING, left_by_positive, 0.0)
    shares[_BIAS, last] = maximum(left_by_positive, 0.0) * strata.residual[RESIDUAL_BIAS]
    shares[_MULTIPLE, last] = 1.0 + strata.residual[RESIDUAL_STEP]
    shares[_DF, last] = df
    shares[_LOST, last] = 0.0
    reciprocal += where(df < _MOST_DF, left * left / df, 0.0)
    df = where(reciprocal * _MOST_DF < 1.0, INF, 1.0 / reciprocal)
    return where(unmeasured, 0.0, where(df < 1.0, 1.0, df))


@inlined
def _share_additions(additions: Additions, contrast: Vector, shares: Matrix) -> None:
    """After `find_shares`. Maximum likelihood understates them as it does the first stratum."""
    first = shares.width - 1 - additions.df.size
    for k in range(additions.df.size):
        share = bilinear(triangle_at(additions.variances, k, contrast.size), contrast, contrast)
        for row in range(SHARE_ROWS):
            shares[row, first + k] = 0.0
        shares[_SHARE, first + k] = where(share > _NO_ADDITION, share, 0.0)
        shares[_MULTIPLE, first + k] = shares[_MULTIPLE, 0]
        shares[_DF, first + k] = additions.df[k]


@kernel
def _level_of(wald: Lanes, df: Lanes, tested: Lanes) -> Lanes:
    """The χ² with the tail of this q·F."""
    logs = log1p(wald / df)
    return logs * (df + 4.0 * (tested - 2.0) / (8.0 + logs))


@kernel
def _odds_at(level: Lanes, df: Lanes, tested: Lanes) -> Lanes:
    """The inverse of `_level_of`, as q·F/ν."""
    linear = 8.0 * df + 4.0 * (tested - 2.0) - level
    root = sqrt(fma(linear, linear, 32.0 * df * level))
    logs = where(linear > 0.0, 16.0 * level / (root + linear), (root - linear) / (2.0 * df))
    return expm1(minimum(logs, _LARGEST_LOG))


@inlined
def _own_critical(shares: Matrix, stratum: int, level: Lanes, tested: Lanes) -> Lanes:
    df = shares[_DF, stratum]
    return shares[_MULTIPLE, stratum] * df * _odds_at(level, df - shares[_LOST, stratum], tested)


@kernel
def _critical(shares: Matrix, level: Lanes, tested: Lanes) -> Lanes:
    """Wald's statistic at this level."""
    factors = shares.width - 1
    residual = _own_critical(shares, factors, level, tested)
    least = residual
    total = splat(0.0)
    moves = splat(0.0)
    for factor in range(factors):
        share = shares[_SHARE, factor]
        flattening = shares[_FLATTENING, factor]
        own = _own_critical(shares, factor, level, tested)
        least = where(share > 0.0, minimum(least, own), least)
        own *= share
        added = own - share * residual
        levelled = added / fma(added / residual, flattening, 1.0)
        total += where(added > 0.0, fma(share, residual, levelled), own)
        uncertainty = 1.0 / shares[_DF, factor] + 1.0 / shares[_DF, factors]
        moves += 2.0 * minimum(share * share * flattening, _MOST_MOVE) * uncertainty
    share = shares[_SHARE, factors]
    return fma(share, where(share < 0.0, least, residual), total) * (1.0 + moves)


@inlined
def _find_level(shares: Matrix, wald: Lanes, df: Lanes, tested: Lanes) -> Lanes:
    """The inverse of `_critical`, by secants within a bracket.

    They are taken on the scale of the reference distribution's χ², where one stratum is a line.
    """
    target = _level_of(wald, df, tested)
    level = target
    low = last = splat(0.0)
    high = splat(INF)
    last_miss = -target
    active = (target > 0.0) & (target < INF)
    for turn in range(_MOST_STEPS):
        miss = _level_of(_critical(shares, level, tested), df, tested) - target
        low = where(miss < 0.0, level, low)
        high = where(miss < 0.0, high, level)
        active &= (abs(miss) > _TOLERANCE * target) & (high - low > _TOLERANCE * low)
        if not any_lane(active):
            break
        secant = level - miss * (level - last) / (miss - last_miss)
        middle = where(high < INF, 0.5 * (low + high), 2.0 * low)
        last = level
        last_miss = miss
        inside = (low < secant) & (secant < high) & (turn < _FREE_SECANTS or turn % 2 == 0)
        level = where(active, where(inside, secant, middle), level)
    return level


@inlined
def _bias(shares: Matrix) -> Lanes:
    """The share by which maximum likelihood understates the contrast's variance."""
    total = splat(0.0)
    for stratum in range(shares.width):
        total += shares[_BIAS, stratum]
    return total


@inlined
def _convert(shares: Matrix, task: int, value: Lanes, df: Lanes, tested: Lanes) -> Lanes:
    """Between Wald's statistic, as t² or q·F, and the reference distribution's of the same tail."""
    df = minimum(df, _MOST_DF)
    if task == TO_REFERENCE:
        converted = df * _odds_at(_find_level(shares, value, df, tested), df, tested)
    else:
        converted = _critical(shares, _level_of(value, df, tested), tested)
    return where((value > 0.0) & (value < INF), converted, value)


@entry
def judge_contrasts(
    arena: Arena, contrasts: StratifiedContrasts, task: int, first: int, stop: int, values: Table
) -> int:
    """`values` has a column for each direction. It holds any statistics, and takes the results."""
    terms = contrasts.terms
    row = new_vector(arena, contrasts.strata.width)
    added = new_vector(arena, contrasts.additions.width)
    additions = as_additions(added, terms)
    shares = new_matrix(arena, SHARE_ROWS, contrasts.first_cells.size + additions.df.size)
    contrast = new_vector(arena, terms)
    spans = new_vector(arena, contrasts.spans.width)
    given_df = new_vector(arena, contrasts.df.width)
    found = new_vector(arena, values.width)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    strata = as_strata(row, contrasts.first_cells, terms)
    for position in range(first, stop, WIDTH):
        fits = next_eight(position, stop)
        load_rows(contrasts.strata, fits, 0, row)
        load_rows(values, fits, 0, found)
        if added.size:
            load_rows(contrasts.additions, fits, 0, added)
        if spans.size:
            load_rows(contrasts.spans, fits, 0, spans)
        if given_df.size:
            load_rows(contrasts.df, fits, 0, given_df)
        tested = take_floats(contrasts.tested, fits) if spans.size else splat(1.0)
        for k in range(found.size):
            load_rows(contrasts.directions, fits, k * terms, contrast)
            df = find_shares(strata, contrast, spans, shares)
            _share_additions(additions, contrast, shares)
            if task == FIND_DF:
                value = df
            elif task == FIND_BIAS:
                value = _bias(shares)
            else:
                reference = given_df[k] if given_df.size else df
                value = _convert(shares, task, found[k], reference, tested)
            found[k] = where(df > 0.0, value, NAN)
        store_rows(values, fits, 0, found)
    return 0
