"""What the tests of repeated measures rest on, in the terms of `criterion.py`.

Σ's parameters make the strata of `strata.py`, with their exact J, and there is no residual one. A
contrast has Kenward and Roger's degrees of freedom, and a balanced design its exact t or T².

Once visits are missed, the coefficients move with the estimate of Σ. Take directions that make J
the identity, in the basis where the plug-in covariance is too. That falls short of its target by

    2·Σₖ (Σ UₓᵀDₖADₖUₓ − Eₖ²)

and the moves add as much again on average (Kenward and Roger 1997, Biometrics 53, 983–997; without
their term in Σ's second derivatives). They add more if subjects drop out because of their earlier
responses, however many there are. So that second part is taken from the observed information, as
2·Σₖ eₖeₖᵀ in directions that make the Hessian the identity (Kenward and Molenberghs 1998,
Statistical Science 13, 236–247).

Under dropout, the parts for one row of an unstructured Σ are multiples of that visit's variance
given the earlier ones. It has the degrees of freedom of that regression, which can be few. So each
row's sum is one of the `additions` of `banerjee.py`. An autoregression has a single one.
"""

from ...._jit.decorators import inlined, kernel
from ...._jit.lanes import Lanes, Mask, fma, maximum, minimum, no_lanes, splat, where
from ...._jit.views import (
    Matrix,
    Triangle,
    Vector,
    add_multiple,
    add_product,
    as_triangle,
    cells,
    copy,
    fill,
    part,
    rescale,
    triangle_at,
)
from ...linalg.triangular import add_square, factor_independent, symmetric
from ...math.elementary import INF
from ..components import set_identity
from ..strata import RESIDUAL_DF, Additions, Strata
from .criterion import add_row_products, direction_row, mix_visits
from .search import Repeated
from .structures import (
    AR1,
    HETEROGENEOUS_AR1,
    UNSTRUCTURED,
    ErrorCov,
    covariance_cell,
    variance_slope,
)
from .subjects import Subjects, at_visit, over_subjects

_LEAST_INFORMATION = 1e-7  # that a parameter has to itself. One degree of freedom is about 1
_LEAST_CHANGE = 1e-2  # of the coefficients' covariance along a parameter, if they rest on it


@inlined
def _subtract_earlier(lower: Triangle, k: int, rows: Matrix) -> None:
    for m in range(k):
        add_multiple(-lower[k, m], rows[m], rows[k], rows.width)


@kernel
def separate_parameters(fits: Repeated, observed: bool) -> tuple[Lanes, Mask]:
    """Factor J, or the Hessian, in the optimiser's region. The directions and their `changes`
    become those that make it the identity.

    Returns the number of parameters that the data measure, and where the coefficients rest on
    one that they do not.
    """
    information = fits.newton.hessian
    lower = fits.newton.region.lower
    changes = fits.sums.changes
    directions = fits.cov.directions
    count = splat(0.0)
    unmeasured = no_lanes()
    rescale(1.0 if observed else -1.0, cells(information))
    factor_independent(information, lower, lower.size, 0.0, _LEAST_INFORMATION)
    for k in range(lower.size):
        _subtract_earlier(lower, k, changes)
        _subtract_earlier(lower, k, directions)
        change = as_triangle(changes[k], fits.model.coef.size)
        for j in range(change.size):
            unmeasured |= (lower[k, k] == 0.0) & (abs(change[j, j]) > _LEAST_CHANGE)
        rescale(lower[k, k], changes[k])
        rescale(lower[k, k], directions[k])
        count += where(lower[k, k] > 0.0, 1.0, 0.0)
    return count, unmeasured


@inlined
def find_variance_df(cov: ErrorCov, df: Vector) -> None:
    """Satterthwaite's, for the variance at each visit."""
    for visit in range(df.size):
        squares = splat(0.0)
        for k in range(cov.directions.size):
            slope = variance_slope(cov, k, visit)
            squares = fma(slope, slope, squares)
        variance = covariance_cell(cov, visit, visit)
        df[visit] = variance * variance / squares


@inlined
def _spare_subjects(subjects: Subjects, a: int, b: int) -> Lanes:
    """A cell of Σ (A − B). On the diagonal it is about a visit's subjects less its terms."""
    cell = a * subjects.present.size + b
    whole = over_subjects(subjects, subjects.precision[cell])
    return whole - over_subjects(subjects, subjects.leverage[cell])


@inlined
def _find_root_df(subjects: Subjects, directions: Matrix, root_df: Vector) -> None:
    """They are Σ tr((A − B)Dₖ)."""
    visits = subjects.present.size
    fill(root_df, 0.0)
    for a in range(visits):
        for b in range(a + 1):
            cell = a * visits + b
            left = _spare_subjects(subjects, a, b)
            for k in range(directions.size):
                root_df[k] = fma(left, directions[k, cell] * (1.0 if a == b else 2.0), root_df[k])


@inlined
def fill_strata(fits: Repeated, reml: bool, strata: Strata) -> None:
    """By J. The covariance grows with Σ and does not level off, so each chord is its slope."""
    terms = fits.model.coef.size
    _find_root_df(fits.subjects, fits.cov.directions, strata.root_df)
    for k in range(strata.root_df.size):
        change = triangle_at(strata.changes, k, terms)
        copy(part(fits.sums.changes[k], 0, cells(change).size), cells(change))
        strata.biases[k] = 0.0
        for j in range(terms):
            strata.biases[k] += change[j, j]
        strata.steps[k] = splat(0.0) if reml else strata.biases[k]
    for stratum in range(strata.first_cells.size - 1):
        set_identity(triangle_at(strata.slopes, stratum, terms))
        set_identity(triangle_at(strata.chords, stratum, terms))
    fill(strata.residual, 0.0)
    strata.residual[RESIDUAL_DF] = INF


@inlined
def _parameters_of(cov: ErrorCov, addition: int) -> tuple[int, int]:
    """The first, and the end."""
    if cov.structure != UNSTRUCTURED:
        return 0, cov.directions.size
    return addition * (addition + 1) // 2, (addition + 1) * (addition + 2) // 2


@inlined
def start_additions(fits: Repeated, additions: Additions) -> None:
    """With the coefficients' moves, by the Hessian."""
    terms = fits.model.coef.size
    fill(additions.variances, 0.0)
    for addition in range(additions.df.size):
        first, stop = _parameters_of(fits.cov, addition)
        for k in range(first, stop):
            move = as_triangle(fits.sums.changes[k], terms + 1)[terms]
            add_square(2.0, move, triangle_at(additions.variances, addition, terms))


@inlined
def _add_middle(subjects: Subjects, direction: Vector) -> None:
    """Add 2DAD to the lower triangle of `subjects.square`."""
    visits = subjects.present.size
    for a in range(visits):
        middle = at_visit(subjects.square, a, visits)
        if mix_visits(subjects, direction_row(direction, a, visits), subjects.precision):
            for d in range(a + 1):
                for c in range(visits):
                    add_multiple(
                        2.0 * direction[c * visits + d], subjects.row[c], middle[d], middle.width
                    )


@inlined
def _add_middle_products(subjects: Subjects, total: Triangle) -> None:
    """Add Σ UₓᵀMUₓ, for the M in `subjects.square`."""
    visits = subjects.present.size
    for a in range(visits):
        for j in range(total.size):
            fill(subjects.row[j], 0.0)
            for d in range(visits):
                middle = subjects.square[max(a, d) * visits + min(a, d)]
                add_product(middle, subjects.whitened[d * subjects.columns + j], subjects.row[j])
        add_row_products(subjects, a, 0, total)


@inlined
def _subtract_square(change: Triangle, total: Triangle) -> None:
    """Twice."""
    for j in range(total.size):
        for m in range(j + 1):
            for h in range(total.size):
                total[j, m] -= 2.0 * symmetric(change, j, h) * symmetric(change, h, m)


@inlined
def _addition_df(fits: Repeated, addition: int, variance_df: Vector) -> Lanes:
    """Those of a visit's variance, less one for each earlier visit that it is regressed on."""
    if fits.cov.structure == AR1:
        return variance_df[0] - 1.0
    if fits.cov.structure == HETEROGENEOUS_AR1:
        least = splat(INF)
        for visit in range(variance_df.size):
            own = _spare_subjects(fits.subjects, visit, visit)
            least = where(
                over_subjects(fits.subjects, fits.subjects.present[visit]) > 0.0,
                minimum(least, own),
                least,
            )
        return least - 1.0
    lower = fits.newton.region.lower
    first, stop = _parameters_of(fits.cov, addition)
    scale = lower[stop - 1, stop - 1]
    df = where(scale > 0.0, 1.0 / (scale * scale), 0.0)
    for k in range(first, stop - 1):
        df -= where(lower[k, k] > 0.0, 1.0, 0.0)
    return df


@inlined
def complete_additions(fits: Repeated, variance_df: Vector, additions: Additions) -> None:
    """With the plug-in covariance's shortfall and the degrees of freedom, by J."""
    subjects = fits.subjects
    terms = fits.model.coef.size
    for addition in range(additions.df.size):
        total = triangle_at(additions.variances, addition, terms)
        first, stop = _parameters_of(fits.cov, addition)
        for cell in range(subjects.square.size):
            fill(subjects.square[cell], 0.0)
        for k in range(first, stop):
            _add_middle(subjects, fits.cov.directions[k])
            _subtract_square(as_triangle(fits.sums.changes[k], terms), total)
        _add_middle_products(subjects, total)
        additions.df[addition] = maximum(splat(1.0), _addition_df(fits, addition, variance_df))
