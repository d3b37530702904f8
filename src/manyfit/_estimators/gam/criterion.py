"""−2 × the working model's restricted log-likelihood, by the penalties' logarithms.

The working model is the weighted least squares of a Newton step, with information H. Each smooth's
penalised coefficients have the ridge λ = H₀₀·exp(ρ), and S is the diagonal matrix of the ridges.
With Q the least value of the working squares plus βᵀSβ, the criterion is

    log|H + S| − log|S|₊ + Q                 for a known scale,
    log|H + S| − log|S|₊ + (n − m)·log Q     for a Gaussian with m unpenalised terms,

but for a constant. |S|₊ is the product of the ridges. Its derivative by a smooth's ρ is λ‖β‖² over
the scale, which for a Gaussian is here Q / (n − m), less the degrees of freedom of that smooth's
penalised terms.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, fma, maximum, splat, sqrt, where
from ..._jit.views import Ints, Table, Triangle, Vector, fill
from ..._kernels.linalg.triangular import eliminate, invert_row, solve_factored
from ..._kernels.math.elementary import exp, log, log_of_product, multiply_in
from ..._kernels.math.families import IDENTITY

MOST_LOG_PENALTY = 22.0  # of |ρ|: beyond it a smooth is a straight line, or is not penalised
_INDEPENDENT = 1e-12  # the share of its square that earlier terms must leave of an unpenalised one
# Q is a difference. It is kept above its rounding, and above zero for its logarithm.
_ROUNDING = 1e-15
_TINY = 1e-300


class Smooths(NamedTuple):
    owners: Ints  # each term's block of penalised terms, or −1 if it has no penalty
    blocks: int
    link: int
    max_iter: int
    origins: Table  # of each fit's regressors


class WorkingModel(NamedTuple):
    """`criterion` reads the products and the coefficients, and writes the rest."""

    products: Triangle  # H, and as a last row the score and the working squares
    lower: Triangle  # the factor L of H + S
    inverse: Triangle  # L⁻¹
    coef: Vector
    step: Vector  # to the penalised optimum
    ridges: Vector
    df: Vector  # each term's part of the hat matrix's trace
    stop: Ints


@inlined
def _fill_gradient(
    method: Smooths, model: WorkingModel, restricted_df: Lanes, squares: Lanes, gradient: Vector
) -> None:
    """And each term's degrees of freedom, 1 − λ·(H + S)⁻¹ⱼⱼ."""
    terms = model.coef.size
    fill(gradient, 0.0)
    for j in range(terms):
        variance = splat(0.0)
        for k in range(j, terms):
            variance = fma(model.inverse[k, j], model.inverse[k, j], variance)
        model.df[j] = where(model.lower[j, j] > 0.0, 1.0 - model.ridges[j] * variance, 0.0)
        if method.owners[j] >= 0:
            coef = model.coef[j] + model.step[j]
            penalty = model.ridges[j] * coef * coef
            scaled = penalty * restricted_df / squares if method.link == IDENTITY else penalty
            gradient[method.owners[j]] += scaled - model.df[j]


@kernel
def criterion(
    method: Smooths, model: WorkingModel, logs: Vector, count: Lanes, gradient: Vector
) -> tuple[Lanes, Lanes]:
    """Returns the criterion and Q, at ρ = `logs` with `count` rows."""
    products = model.products
    lower = model.lower
    terms = model.coef.size
    determinant = (splat(1.0), splat(0.0))
    squares = products[terms, terms]
    restricted_df = count
    for j in range(terms):
        if model.stop[0]:
            return squares, squares
        owner = method.owners[j]
        ridge = model.ridges[j] = products[0, 0] * exp(logs[owner]) if owner >= 0 else splat(0.0)
        square = products[j, j]
        products[j, j] = square + ridge  # row j of H + S, for this one step
        pivot = eliminate(lower, products[j], j)
        products[j, j] = square
        kept = (pivot > _INDEPENDENT * square) | (owner >= 0)
        lower[j, j] = where(kept, 1.0 / sqrt(pivot), 0.0)
        invert_row(lower, j, lower[j, j], model.inverse[j])
        model.step[j] = fma(-ridge, model.coef[j], products[terms, j])  # the penalised score
        squares = fma(ridge * model.coef[j], model.coef[j], squares)
        if owner >= 0:
            determinant = multiply_in(determinant, pivot / ridge)
        else:
            determinant = multiply_in(determinant, where(kept, pivot / square, 1.0))
            restricted_df -= where(kept, 1.0, 0.0)
    squares = maximum(squares - solve_factored(lower, model.step), _ROUNDING * squares + _TINY)
    _fill_gradient(method, model, restricted_df, squares, gradient)
    misfit = restricted_df * log(squares) if method.link == IDENTITY else squares
    return log_of_product(determinant) + misfit, squares


@inlined
def penalised_df(method: Smooths, model: WorkingModel, block: int) -> Lanes:
    """One smooth's degrees of freedom beyond its line's, after `criterion`."""
    df = splat(0.0)
    for j in range(model.coef.size):
        if method.owners[j] == block:
            df += model.df[j]
    return df
