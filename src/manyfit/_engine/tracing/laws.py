"""The commonest of SciPy's distributions, and probabilities of several normals, on symbols."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .graph import UntraceableError
from .symbols import (
    FUNCTIONS,
    Symbol,
    exp,
    log,
    log1p,
    log_bivariate_ndtr,
    log_density,
    log_expit,
    log_ndtr,
    ndtri,
    node_of,
    sqrt,
    where,
)

_gammaln, _xlogy, _xlog1py = (FUNCTIONS[name] for name in ("gammaln", "xlogy", "xlog1py"))


def _student(z: Any, df: Any) -> Any:
    return (
        _gammaln((df + 1) / 2)
        - _gammaln(df / 2)
        - 0.5 * (log(math.pi * df) + (df + 1) * log1p(z * z / df))
    )


def _binomial(k: Any, n: Any, p: Any) -> Any:
    return (
        _gammaln(n + 1) - _gammaln(k + 1) - _gammaln(n - k + 1) + _xlogy(k, p) + _xlog1py(n - k, -p)
    )


def log_extreme_cdf(z: Any) -> Any:
    """log(1 − exp(−eᶻ)), of the logarithm of an exponential. It is z below −30, and 0 above 6."""
    hazard = exp(np.minimum(np.maximum(z, -30), 6))
    return where(z < -30, z, log(-np.expm1(-hazard)))


# The logarithms of the density, and of the chances of less and of more, where they are known.
LAWS: dict[str, tuple[Callable, ...]] = {
    "norm": (log_density, log_ndtr, lambda z: log_ndtr(-z)),
    "logistic": (lambda z: 2 * log_expit(z) - z, log_expit, lambda z: log_expit(-z)),
    "gumbel_l": (lambda z: z - exp(z), log_extreme_cdf, lambda z: -exp(z)),
    "cauchy": (lambda z: -log1p(z * z) - math.log(math.pi),),
    "expon": (
        lambda z: where(z < 0, -math.inf, -z),
        lambda z: where(z < 0, -math.inf, log(-np.expm1(-z))),
        lambda z: where(z < 0, 0, -z),
    ),
    "t": (_student,),
    "gamma": (lambda z, a: _xlogy(a - 1, z) - z - _gammaln(a),),
    "poisson": (lambda k, mu: _xlogy(k, mu) - mu - _gammaln(k + 1),),
    "binom": (_binomial,),
    "bernoulli": (lambda k, p: _xlogy(k, p) + _xlog1py(1 - k, -p),),
}
_DENSITY, _CDF, _SURVIVAL = range(3)
_METHODS = {"pdf": _DENSITY, "pmf": _DENSITY, "cdf": _CDF, "sf": _SURVIVAL}


def _on_numbers(law: Any, name: str) -> Any:
    """An attribute that is not traced. A method may still be called on constants."""
    plain = getattr(law, name)
    if not callable(plain):
        return plain

    def method(*arguments: Any, **options: Any) -> Any:
        if any(isinstance(value, Symbol) for value in (*arguments, *options.values())):
            tails = [own for own, parts in LAWS.items() if len(parts) > _CDF]
            raise UntraceableError(
                f"it calls scipy.stats.{law.name}.{name}, whose derivatives are not known: each "
                f"law has its density, and only {', '.join(tails)} have cdf and sf"
            )
        return plain(*arguments, **options)

    return method


class SymbolicLaw:
    """Stands for such as `scipy.stats.norm`."""

    def __init__(self, law: Any) -> None:
        self._law = law

    def __getattr__(self, name: str) -> Callable:
        law = self._law
        kind = _METHODS.get(name.removeprefix("log"))
        if kind is None or kind >= len(LAWS[law.name]):
            return _on_numbers(law, name)

        def method(x: Any, *arguments: Any, **options: Any) -> Any:
            shapes = law.shapes.split(", ") if law.shapes else []
            given = dict(zip([*shapes, "loc", "scale"], arguments, strict=False)) | options
            scale = given.get("scale", 1)
            z = (Symbol(node_of(x)) - given.get("loc", 0)) / scale
            value = LAWS[law.name][kind](z, *(Symbol(node_of(given[shape])) for shape in shapes))
            if kind == _DENSITY and "scale" in given:
                value = value - log(scale)
            return value if name.startswith("log") else exp(value)

        return method


def log_orthant(
    limits: Sequence[Any], cov: Callable[[int, int], Any], draw: Callable[[int], Any]
) -> Any:
    """log P(Z < limits) for normals with the covariances cov(j, k), for k ≤ j.

    Beyond two it is the GHK simulator's, for one set of uniform draws (Train, 2009, "Discrete
    Choice Methods with Simulation"). With Z = Lε, each εⱼ is drawn from its normal truncated so
    that Zⱼ is within its limit, and the chances of those truncations are multiplied.
    """
    if len(limits) == 2:
        a = sqrt(cov(0, 0))
        b = sqrt(cov(1, 1))
        return log_bivariate_ndtr(limits[0] / a, limits[1] / b, cov(1, 0) / (a * b))
    total: Any = 0
    factor: list[list] = []  # L, by rows
    drawn: list = []  # ε
    for j, limit in enumerate(limits):
        row: list = []
        for k, earlier in enumerate(factor):
            explained = sum(a * b for a, b in zip(row, earlier, strict=False))
            row.append((cov(j, k) - explained) / earlier[k])
        mean = sum(a * e for a, e in zip(row, drawn, strict=True))
        sd = sqrt(cov(j, j) - sum(a * a for a in row))
        factor.append([*row, sd])
        log_chance = log_ndtr((limit - mean) / sd)
        total = total + log_chance
        if j + 1 < len(limits):
            drawn.append(ndtri(draw(j) * exp(log_chance)))
    return total
