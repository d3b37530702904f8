"""The bias and the degrees of freedom that the design gives a sandwich variance.

A term's estimate is Σ aᵢeᵢ over the rows' errors, where Σ aᵢ² = 1. A unit is a row, a cluster, or a
window of periods. Its share of the term is d = Σ aᵢ² over its rows, which is its partial leverage.
The fit takes up a part l of that share, and the unit's residuals show only s = d·(1 − l).

If the errors are independent with one variance, the sandwich is a quadratic form in them, whose
mean is Σ s times the true variance. Tests divide by that (Young 2016, "Improved, nearly exact,
statistical inference with robust and clustered covariance matrices"), and take Satterthwaite's
degrees of freedom (Bell and McCaffrey 2002, Survey Methodology 28). With G units,

    1 / df = Σ s² / (Σ s)² + (1 − Σ s) / (G·Σ s).

The second part is for the correlation between the units' residuals, at its value in a balanced
design: summing it over all pairs would cost more than the fit. HC2 and HC3 divide each s in the
mean and in the first part by 1 − l and by (1 − l)².

Where variances differ, a unit with a large share may have a large error that its residuals hide. So
df is at most G* − 1, where G* = 1 / Σ d² is the effective number of clusters (Carter, Schnepel and
Steigerwald 2017, Review of Economics and Statistics 99). That falls to 0 as one unit takes over.

The 1 is for the term's own direction. Others may be spent on the same few units, as when an
interaction compares two small cells, whose residuals are then far more correlated than in a
balanced design. Those directions take 1 − Σ s − Σ d² of the term's variance. If they were spread
evenly over all N rows, they would take (rank − 1)·Σ d·n / N, for units of n rows. G* times any
excess is lost as well. So k small cells of m units have about k·(m − 1), as in Student's test.

A row's l is its leverage. For a cluster of n rows, let h be the sum of their leverages, and α and β
the parts of d and h that lie along the cluster's mean. Then

    d·l = d² + α·(β − α) + (d − α)·(h − β − d + α) / (n − 1),

if the other regressors' leverage is the same in each direction within the cluster. That is exact
for regressors of whole clusters, and for effects of units and periods in a balanced panel.

Correlation within clusters gives a large one more than its share. So in G*, a cluster's share is
σ²·d + τ²·n·α, where σ² and τ² are the residuals' variances within and between clusters (as in
Imbens and Kolesár 2016, Review of Economics and Statistics 98).

Windows of lags + 1 periods overlap, so each counts 1 / (lags + 1). Their squares give a pair of
periods Bartlett's weight k, where the variance of the sandwich has k². For a mean over T periods,
that correction gives about T / Σ k², the equivalent degrees of freedom of a spectral estimate.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, any_lane, fma, maximum, minimum, splat, where
from ..._jit.views import (
    Arena,
    Matrix,
    Vector,
    columns_of,
    dot,
    fill,
    new_matrix,
    new_vector,
    submatrix,
)
from ..batch.problems import BLOCK, lane_total
from .reference import ALONE, UNAFFECTED, Calibration, effective_df, first_place, joint_df

# The sums of each term: of d², s, s as the sandwich weighs it and its square, the shares that units
# have to themselves, d² over single periods, and n·α, n·α·d and (n·α)² over clusters.
_OWN, _SEEN, _MEAN, _SQUARES, _ALONE, _UNLAGGED, _BETWEEN, _CROSSED, _BETWEEN_SQUARES = range(9)
_FURTHER_ROWS = 9  # and of d·(n − 1)
# The sums of a fit: G, and (tr P)² + tr P² over the units' leverages P. Then, for clusters, the
# residuals' sum of squares, its part between the clusters, and β.
_UNITS, _WHOLE, _TOTAL_SS, _BETWEEN_SS, _BETWEEN_LEVERAGE = range(5)
# The sums of a cluster, after those of w·z and of each term's d. A window lacks the last.
_LEVERAGE, _WEIGHT, _ROWS, _RESIDUAL = range(4)


class Shares(NamedTuple):
    """There are no rows for the terms unless their tests are calibrated."""

    contrasts: Matrix  # each reported term's unit vector in the fit's basis
    sums: Matrix  # a row for each term
    whole: Vector
    along: Vector  # a term's aᵢ, for a block of units
    units: Matrix  # other values for each of them


@inlined
def new_shares(arena: Arena, terms: int, reported: int) -> Shares:
    contrasts = new_matrix(arena, reported, terms)
    sums = new_matrix(arena, reported, 10)
    whole = new_vector(arena, 5)
    return Shares(contrasts, sums, whole, new_vector(arena, BLOCK), new_matrix(arena, 5, BLOCK))


@inlined
def summed_columns(terms: int, reported: int, clustered: bool) -> int:
    """The number that `describe_rows` and `describe_residuals` write."""
    return terms + reported + _RESIDUAL + clustered if reported else 0


@inlined
def clear_shares(shares: Shares) -> None:
    fill(shares.whole, 0.0)
    for k in range(shares.sums.size):
        fill(shares.sums[k], 0.0)


@inlined
def _project(contrasts: Matrix, term: int, basis: Matrix, along: Vector) -> None:
    """The term's contrast times each column, four at a time so that their sums overlap."""
    contrast = contrasts[term]
    first = first_place(contrasts, term)
    fours = basis.width & -4
    for i in range(0, fours, 4):
        a = b = c = d = splat(0.0)
        for j in range(first, basis.size):
            a = fma(contrast[j], basis[j, i], a)
            b = fma(contrast[j], basis[j, i + 1], b)
            c = fma(contrast[j], basis[j, i + 2], c)
            d = fma(contrast[j], basis[j, i + 3], d)
        along[i], along[i + 1], along[i + 2], along[i + 3] = a, b, c, d
    for i in range(fours, basis.width):
        a = splat(0.0)
        for j in range(first, basis.size):
            a = fma(contrast[j], basis[j, i], a)
        along[i] = a


@inlined
def _squared_length(basis: Matrix, i: int) -> Lanes:
    squares = splat(0.0)
    for j in range(basis.size):
        squares = fma(basis[j, i], basis[j, i], squares)
    return squares


class WhitenedRows(NamedTuple):
    """A block in the fit's basis. An absent row is zero throughout."""

    basis: Matrix
    weights: Vector  # of all a row's copies together
    copies: Vector  # empty if each row has one


@inlined
def _copies_of(rows: WhitenedRows, i: int) -> Lanes:
    return where(rows.weights[i] != 0.0, rows.copies[i] if rows.copies.size else splat(1.0), 0.0)


@kernel
def add_rows(
    rows: WhitenedRows, effects: Vector, absorbed: Lanes, power: int, shares: Shares
) -> None:
    """Each copy of a row is a unit, whose squared residual is divided by (1 − l) to this power.

    Absorbed effects add to l their leverage for each unit of weight, or else their mean leverage.
    """
    weight, copies, kept, weighed, alone = _unit_values(shares)
    along = shares.along
    any_alone = False
    units = whole = splat(0.0)
    for i in range(rows.basis.width):
        copies[i] = _copies_of(rows, i)
        weight[i] = rows.weights[i]
        if rows.copies.size:
            weight[i] /= maximum(copies[i], 1.0)
        leverage = weight[i] * _squared_length(rows.basis, i)
        units += copies[i]
        whole = fma(copies[i] * leverage, leverage, whole)
        left = 1.0 - leverage
        if effects.size:
            left -= where(weight[i] != 0.0, weight[i] * effects[i], 0.0)
        is_alone = left < ALONE
        any_alone |= any_lane(is_alone)
        alone[i] = where(is_alone, weight[i], 0.0)
        kept[i] = maximum(left - absorbed, 0.0)
        weighed[i] = kept[i]
        if power:
            weighed[i] = where(is_alone, 0.0, 1.0 / left if power == 2 else splat(1.0))
    shares.whole[_UNITS] += units
    shares.whole[_WHOLE] += 2.0 * whole
    for k in range(shares.sums.size):
        sums = shares.sums[k]
        _project(shares.contrasts, k, rows.basis, along)
        own = seen = mean = squares = splat(0.0)
        for i in range(rows.basis.width):
            share = along[i] * along[i] * weight[i]
            of_copies = share * copies[i]
            shown = of_copies * weighed[i]
            own = fma(of_copies, share, own)
            seen = fma(of_copies, kept[i], seen)
            mean += shown
            squares = fma(shown, share * weighed[i], squares)
        _add_sums(own, seen, mean, squares, sums)
        if any_alone:
            for i in range(rows.basis.width):
                sums[_ALONE] += along[i] * along[i] * alone[i]


@inlined
def _unit_values(shares: Shares) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    units = shares.units
    return units[0], units[1], units[2], units[3], units[4]


@inlined
def _add_sums(own: Lanes, seen: Lanes, mean: Lanes, squares: Lanes, sums: Vector) -> None:
    sums[_OWN] += own
    sums[_SEEN] += seen
    sums[_MEAN] += mean
    sums[_SQUARES] += squares


@kernel
def describe_rows(rows: WhitenedRows, shares: Shares, columns: Matrix) -> None:
    """Write what is summed over each cluster: w·z, each term's d, h, w, and the copies."""
    basis = rows.basis
    weights = rows.weights
    along = shares.along
    last = basis.size + shares.sums.size
    for i in range(basis.width):
        columns[last + _LEVERAGE, i] = weights[i] * _squared_length(basis, i)
        columns[last + _WEIGHT, i] = weights[i]
        columns[last + _ROWS, i] = _copies_of(rows, i)
    for j in range(basis.size):
        for i in range(basis.width):
            columns[j, i] = weights[i] * basis[j, i]
    for k in range(shares.sums.size):
        _project(shares.contrasts, k, basis, along)
        for i in range(basis.width):
            columns[basis.size + k, i] = along[i] * along[i] * weights[i]


@inlined
def describe_residuals(
    weights: Vector, residuals: Vector, scale: Lanes, shares: Shares, columns: Matrix
) -> None:
    """For clusters, write the last column: w·residual, in units of the scale."""
    weighted = columns[columns.size - 1]
    reciprocal = where(scale > 0.0, 1.0 / scale, 0.0)
    squares = splat(0.0)
    for i in range(columns.width):
        residual = where(weights[i] != 0.0, residuals[i] * reciprocal, 0.0)
        weighted[i] = weights[i] * residual
        squares = fma(weighted[i], residual, squares)
    shares.whole[_TOTAL_SS] += squares


@kernel
def add_periods(columns: Matrix, shares: Shares) -> None:
    """From the sums of `describe_rows` over each period, before those are summed over windows."""
    for k in range(shares.sums.size):
        share = columns[shares.contrasts.width + k]
        shares.sums[k, _UNLAGGED] += dot(share, share, share.size)


@inlined
def _add_between(shares_of_term: Vector, of_means: Vector, rows: Vector, sums: Vector) -> None:
    between = crossed = squares = splat(0.0)
    for i in range(rows.size):
        share = rows[i] * of_means[i]
        between += share
        crossed = fma(share, shares_of_term[i], crossed)
        squares = fma(share, share, squares)
    sums[_BETWEEN] += between
    sums[_CROSSED] += crossed
    sums[_BETWEEN_SQUARES] += squares


@inlined
def _add_block(columns: Matrix, absorbed: Lanes, rank: Lanes, shares: Shares) -> None:
    terms = shares.contrasts.width
    last = terms + shares.sums.size
    means = submatrix(columns, 0, terms, columns.width)
    per_weight, per_direction, between, within, present = _unit_values(shares)
    along = shares.along
    per_term = 1.0 / rank
    clustered = columns.size > last + _RESIDUAL
    any_alone = False
    units = whole = splat(0.0)
    for i in range(columns.width):
        rows = columns[last + _ROWS, i]
        weight = columns[last + _WEIGHT, i]
        is_present = (rows > 0.0) & (weight > 0.0)
        present[i] = where(is_present, 1.0, 0.0)
        per_weight[i] = where(is_present, 1.0 / weight, 0.0)
        per_direction[i] = where(rows > 1.0, 1.0 / (rows - 1.0), 0.0)
        leverage = columns[last + _LEVERAGE, i] * present[i]
        between[i] = _squared_length(means, i) * per_weight[i]
        within[i] = leverage - between[i]
        any_alone |= any_lane(between[i] > 1.0 - ALONE)
        units += present[i]
        of_within = within[i] * within[i] * maximum(per_direction[i], per_term)
        whole += fma(leverage, leverage, fma(between[i], between[i], of_within))
    shares.whole[_UNITS] += units
    shares.whole[_WHOLE] += whole
    if clustered:
        residuals = columns[last + _RESIDUAL]
        for i in range(columns.width):
            shares.whole[_BETWEEN_SS] += residuals[i] * per_weight[i] * residuals[i]
            shares.whole[_BETWEEN_LEVERAGE] += between[i]
    for k in range(shares.sums.size):
        sums = shares.sums[k]
        _project(shares.contrasts, k, means, along)
        own = seen = squares = further_rows = splat(0.0)
        for i in range(columns.width):
            share = columns[terms + k, i] * present[i]
            of_mean = along[i] = along[i] * along[i] * per_weight[i]
            of_rest = share - of_mean
            taken = fma(share, share + absorbed, of_mean * (between[i] - of_mean))
            taken = fma(of_rest * per_direction[i], within[i] - of_rest, taken)
            shown = maximum(share - taken, 0.0)
            own = fma(share, share, own)
            seen += shown
            squares = fma(shown, shown, squares)
            further_rows = fma(share, columns[last + _ROWS, i] - 1.0, further_rows)
        sums[_FURTHER_ROWS] += further_rows
        _add_sums(own, seen, seen, squares, sums)
        if clustered:
            _add_between(columns[terms + k], along, columns[last + _ROWS], sums)
        if any_alone:
            for i in range(columns.width):
                sums[_ALONE] += where(between[i] > 1.0 - ALONE, along[i], 0.0)


@kernel
def add_clusters(columns: Matrix, absorbed: Lanes, rank: Lanes, shares: Shares) -> None:
    """From the sums of `describe_rows` over each cluster or window."""
    for first in range(0, columns.width, BLOCK):
        _add_block(
            columns_of(columns, first, min(first + BLOCK, columns.width)), absorbed, rank, shares
        )


@inlined
def _correlation(whole: Vector, rows: Lanes, rank: Lanes) -> Lanes:
    """τ² / (σ² + τ²), by the analysis of variance. 0 where that gives nothing positive."""
    df_between = whole[_UNITS] - whole[_BETWEEN_LEVERAGE]
    df_within = rows - rank - df_between
    within = maximum(whole[_TOTAL_SS] - whole[_BETWEEN_SS], 0.0) / df_within
    between = (whole[_BETWEEN_SS] / df_between - within) * whole[_UNITS] / rows
    is_known = (between > 0.0) & (df_between > ALONE) & (df_within > 0.5)
    return where(is_known, between / (between + within), 0.0)


@inlined
def _own_if_correlated(sums: Vector, correlation: Lanes) -> Lanes:
    """1 / G*, or 0 if the term's variance is then nothing."""
    rest = 1.0 - correlation
    total = fma(correlation, sums[_BETWEEN], rest)
    crossed = fma(correlation, sums[_BETWEEN_SQUARES], 2.0 * rest * sums[_CROSSED])
    squares = fma(correlation, crossed, rest * rest * sums[_OWN])
    return where(total > ALONE, squares / (total * total), 0.0)


@inlined
def _excess_leverage(sums: Vector, rank: Lanes, rows: Lanes) -> Lanes:
    """What the other terms take of this one's variance, beyond an even spread."""
    taken = 1.0 - sums[_SEEN] - sums[_OWN]
    if_even = (rank - 1.0) * (1.0 + sums[_FURTHER_ROWS]) / rows
    return maximum(taken - if_even, 0.0)


@inlined
def _total_lanes(spread: bool, sums: Vector) -> None:
    if spread:
        for j in range(sums.size):
            sums[j] = lane_total(spread, sums[j])


@kernel
def close_shares(
    spread: bool,
    lags: int,
    factor: Lanes,
    rows: Lanes,
    rank: Lanes,
    df_resid: Lanes,
    shares: Shares,
    calibration: Calibration,
) -> None:
    """For a sandwich that is this multiple of its sum. Of two ways, each term keeps the lesser."""
    count = 1.0 / (lags + 1)  # of each window
    squared = (2.0 * lags + 1.0) * count / 3.0  # Σ k² / Σ k, over the lags from 1 on
    _total_lanes(spread, shares.whole)
    correlation = _correlation(shares.whole, rows, rank)
    units = count * shares.whole[_UNITS]
    whole = count * shares.whole[_WHOLE] * (squared + (1.0 - squared) * count)
    calibration.df_joint[0] = minimum(joint_df(whole, rank, units), calibration.df_joint[0])
    for k in range(shares.sums.size):
        sums = shares.sums[k]
        _total_lanes(spread, sums)
        own = count * sums[_OWN]
        if any_lane(correlation > 0.0):
            own = where(correlation > 0.0, maximum(own, _own_if_correlated(sums, correlation)), own)
        seen = count * sums[_SEEN]
        mean = sums[_MEAN]
        variation = sums[_SQUARES] / (count * mean * mean) + (1.0 - seen) / (units * seen)
        if lags:
            correction = squared + (1.0 - squared) * sums[_UNLAGGED] / own
            variation *= correction
            own *= correction
        most = effective_df(own)
        if not lags:
            excess = _excess_leverage(sums, rows - df_resid, rows)
            most = minimum(most, effective_df(sums[_OWN]) - excess / sums[_OWN])
        df = minimum(maximum(1.0 / variation, 1.0), most)
        sees = (sums[_ALONE] <= UNAFFECTED) & (seen > ALONE)
        calibration.df[k] = minimum(df, calibration.df[k])
        calibration.bias[k] = minimum(where(sees, factor * mean, 0.0), calibration.bias[k])
