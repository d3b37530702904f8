"""The elastic net of one wide fit at one alpha. `elastic_net.py` and `proximal_newton.py` have the
models.

Few of many slopes are not zero. So the net is solved exactly for a *working set* of the columns. A
product with all of them then shows which others would lower the objective, and the most promising
join, until none would (Johnson and Guestrin 2015, Blitz, Proceedings of ICML 32).
"""

from typing import NamedTuple

import numpy as np

from ..._engine.runner import Runner
from ..._kernels.math.elementary import EPSILON
from ..wide.columns import Columns, Rows
from ..wide.quadratic import Optimum, solve_quadratic
from .elastic_net import PROHIBITIVE, Penalty
from .likelihood_net import VANISHED
from .proximal_newton import FINAL_TOLERANCE, PATH_TOLERANCE

_FEWEST_JOINING = 32
_FIRST_SHARE = 4  # at first one column joins for so many slopes, and after that one for each
_ROUNDING = 16 * EPSILON  # a slope with less of the sum of all is rounding
_MOST_STEPS = 200
_TINY = np.finfo(float).tiny
_MOST_HALVINGS = 60
_DEPENDENT = 1e-12  # a singular value under this share of the largest is rounding
_LEAST_VARIANCE = 1e-12  # as a share of the largest: it bounds a Newton step's working response
_LOSS_ROUNDING = 1e-12  # the objective may rise by this share of its size


def _shrink(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return values - np.clip(values, -thresholds, thresholds)


def _solve_dual(
    z: np.ndarray, y: np.ndarray, start: np.ndarray, l1: np.ndarray, l2: np.ndarray
) -> Optimum:
    """For a net that keeps more slopes than there are rows, by Newton's method in the residuals.

    They decide the slopes, as b(r) = shrink(Zᵀr, l1) / l2, and solve r + Z·b(r) = y. That is the
    gradient of a convex function, and is linear until a slope changes its sign (Li, Sun and Toh
    2018, SIAM Journal on Optimization 28).
    """
    residuals = y - z @ start
    is_reached = False
    for _ in range(_MOST_STEPS):
        products = residuals @ z
        signs = np.sign(_shrink(products, l1))
        free = signs != 0
        scaled = z[:, free] / np.sqrt(l2[free])
        pull = (signs * l1)[free] / np.sqrt(l2[free])
        inverse = np.linalg.inv(np.eye(len(y)) + scaled @ scaled.T)
        step = inverse @ (y - residuals - z @ (_shrink(products, l1) / l2))
        change = step @ z
        if is_reached:  # one more step has refined it
            residuals += step
            break
        is_reached = np.array_equal(np.sign(_shrink(products + change, l1)), signs)
        length = 1.0
        for _ in range(0 if is_reached else _MOST_HALVINGS):
            point = _shrink(products + length * change, l1) / l2
            if step @ (residuals + length * step - y) + change @ point <= 0:
                break
            length /= 2
        residuals += length * step
    pulled = scaled @ pull
    cost = pull @ pull - pulled @ inverse @ pulled
    return Optimum(_shrink(residuals @ z, l1) / l2, is_reached, len(y) - np.trace(inverse), cost)


def _solve_dual_beside_kept(
    z: np.ndarray, y: np.ndarray, start: np.ndarray, l1: np.ndarray, l2: np.ndarray
) -> Optimum:
    """The dual needs an L2 penalty, so the columns with none are first taken out of the rest."""
    kept = l2 == 0
    if not kept.any():
        return _solve_dual(z, y, start, l1, l2)
    others = np.column_stack([z[:, ~kept], y])
    slopes, _, rank, _ = np.linalg.lstsq(z[:, kept], others, _DEPENDENT)
    left = others - z[:, kept] @ slopes
    found = _solve_dual(left[:, :-1], left[:, -1], start[~kept], l1[~kept], l2[~kept])
    point = np.empty(len(start))
    point[~kept] = found.point
    point[kept] = slopes[:, -1] - slopes[:, :-1] @ found.point
    return found._replace(point=point, df=found.df + rank)


class Solved(NamedTuple):
    """A net at one alpha. Its slopes are those of the standardised columns."""

    level: float  # the linear predictor at the columns' means
    support: np.ndarray  # the columns whose slopes are not zero
    optimum: Optimum  # with the point of those alone
    deviance: float  # as a share of y's squares, or for a likelihood less a constant


class NormalNet:
    """Each alpha is solved from the answer to the last."""

    def __init__(self, runner: Runner, rows: Rows, multiples: np.ndarray, penalty: Penalty) -> None:
        self.runner = runner
        self.multiples = multiples
        self.kept = np.flatnonzero(multiples == 0)
        self.barred = np.flatnonzero(multiples == np.inf)
        self.rows = rows
        self.y = rows.response()
        root_weight = np.sqrt(rows.x.total_weight)
        factors = np.ones(len(rows.x)) if penalty.standardised else root_weight / rows.x.units
        self.factors = np.minimum(factors, PROHIBITIVE)
        self.ratio = penalty.ratio
        self.l1_unit = root_weight / rows.y.units[0]
        self._start()

    def _start(self) -> None:
        nothing = np.empty(0, np.int64)
        self.solved = Solved(0.0, nothing, Optimum(np.empty(0), True, 0, 0), 1.0)
        self._take_gradient(self.y)
        if len(self.kept):
            self._fit_kept_terms()

    def _fit_kept_terms(self) -> None:
        zeros = np.zeros(len(self.kept))
        self.solved, residuals = self._solve_set(self.kept, zeros, zeros, zeros)
        self._take_gradient(residuals)

    def has_optimum(self) -> bool:
        """Before any alpha is solved: whether the level and the kept terms are finite."""
        return bool(np.isfinite(self.solved.level))

    def _take_gradient(self, residuals: np.ndarray) -> None:
        self.gradient = np.abs(self.rows.x.products(residuals))
        self.rounding = self.rows.x.noise * np.linalg.norm(residuals)

    def first_alpha(self) -> float:
        """Before any is solved: the least at which a lasso has only its kept terms."""
        alphas = self.gradient / self.factors / self.multiples
        alphas[self.kept] = 0
        return alphas.max() / self.l1_unit

    def _solve_columns(
        self,
        z: np.ndarray,
        y: np.ndarray,
        noise: np.ndarray,
        start: np.ndarray,
        *penalties: np.ndarray,
    ) -> Optimum:
        l1, l2 = (np.minimum(penalty, PROHIBITIVE) for penalty in penalties)
        keeps_many = np.count_nonzero(start) > len(y) or not l1.any()
        if keeps_many and l2.any() and not l1[l2 == 0].any():
            return _solve_dual_beside_kept(z, y, start, l1, l2)
        found = solve_quadratic(self.runner.stop, z, y, noise, start, (l1, l2))
        # After a tie, a slope may be free at what should be exactly zero.
        sizes = np.abs(found.point)
        tied = (sizes > 0) & (sizes * (1 + l2) < _ROUNDING * sizes.sum()) & (l1 > 0)
        return found._replace(point=np.where(tied, 0, found.point), df=found.df - tied.sum())

    def _solve_set(
        self, chosen: np.ndarray, start: np.ndarray, l1: np.ndarray, l2: np.ndarray
    ) -> tuple[Solved, np.ndarray]:
        """For these columns. Also gives the residuals whose products with Z are the gradient."""
        z = self.rows.x.standard(chosen)
        found = self._solve_columns(z, self.y, self.rows.x.noise[chosen], start, l1, l2)
        residuals = self.y - z @ found.point
        return Solved(0.0, chosen, found, residuals @ residuals), residuals

    def solve(self, alpha: float) -> Solved:
        l1 = alpha * self.ratio * self.l1_unit * self.factors * self.multiples
        l1[self.barred] = np.inf
        chosen = self.solved.support
        start = self.solved.optimum.point
        excess = self.gradient - l1
        share = _FIRST_SHARE
        while True:
            excess[chosen] = -np.inf
            count = max(int(np.count_nonzero(start)) // share, _FEWEST_JOINING)
            count = min(count, len(l1) - len(self.barred) - len(chosen))
            # More columns cost the dual little.
            if len(chosen) > self.rows.count and self.ratio < 1:
                count = max(count, int(np.count_nonzero(excess > 0)))
            joining = np.argpartition(excess, -count)[-count:] if count else chosen[:0]
            chosen = np.append(chosen, np.sort(joining))
            l2 = alpha * (1 - self.ratio) * self.factors[chosen] ** 2 * self.multiples[chosen]
            start = np.append(start, np.zeros(count))
            self.solved, residuals = self._solve_set(chosen, start, l1[chosen], l2)
            start = self.solved.optimum.point
            share = 1
            self._take_gradient(residuals)
            excess = self.gradient - l1
            excess[chosen] = -np.inf
            if not self.solved.optimum.is_reached or not (excess > self.rounding).any():
                break
        optimum = self.solved.optimum._replace(point=start[start != 0])
        self.solved = self.solved._replace(support=chosen[start != 0], optimum=optimum)
        return self.solved

    def point(self, solved: Solved) -> np.ndarray:
        point = np.zeros(len(self.rows.x))
        point[solved.support] = solved.optimum.point
        return point

    def linear_predictor(self, solved: Solved, given: np.ndarray) -> np.ndarray:
        """For other rows of X."""
        x = self.rows.x
        centred = (given[:, solved.support] - x.means[solved.support]) / x.units[solved.support]
        return solved.level + centred @ solved.optimum.point

    def held_out_error(self, solved: Solved, whole: Rows, held: np.ndarray) -> float:
        y = self.rows.y
        predicted = y.means[0] + y.units[0] * self.linear_predictor(solved, whole.x.given[held])
        return float(whole.held_out_error(held, predicted))


class LikelihoodNet(NormalNet):
    """Its loss is w·(cumulant(η) − y·η), and each of its Newton steps is a normal net."""

    def __init__(
        self, runner: Runner, rows: Rows, multiples: np.ndarray, penalty: Penalty, is_logit: bool
    ) -> None:
        self.is_logit = is_logit
        self.tolerance = PATH_TOLERANCE
        super().__init__(runner, rows, multiples, penalty)
        self.l1_unit = np.sqrt(rows.x.total_weight)

    def _start(self) -> None:
        self.y = self.rows.y.given[:, 0]
        weights = self.rows.y.weights
        level = 0.0
        if self.rows.x.intercept and self.is_logit:
            level = np.log(weights @ self.y / (weights @ (1 - self.y)))
            level -= np.average(self.rows.offset, weights=weights)
        elif self.rows.x.intercept:
            top = self.rows.offset.max()
            level = np.log(weights @ self.y / (weights @ np.exp(self.rows.offset - top))) - top
        nothing = np.empty(0)
        self.solved = Solved(level, np.empty(0, np.int64), Optimum(nothing, True, 0, 0), np.nan)
        if np.isfinite(level):
            self.tolerance = FINAL_TOLERANCE if len(self.kept) else PATH_TOLERANCE
            self._fit_kept_terms()
            self.tolerance = PATH_TOLERANCE

    def has_optimum(self) -> bool:
        """It has none if some direction rests only on rows that are fitted at their limits."""
        has_level = super().has_optimum()
        if not has_level or not len(self.kept):
            return has_level
        x = self.rows.x
        eta = self.rows.offset + self.linear_predictor(self.solved, x.given)
        usual = 1 if self.is_logit else np.average(self.y, weights=x.weights)
        counts = self._moments(eta)[1] >= VANISHED * usual
        design = np.column_stack([x.roots * x.intercept, x.standard(self.kept)])
        ranks = [np.linalg.matrix_rank(own, rtol=_DEPENDENT) for own in (design[counts], design)]
        return bool(ranks[0] == ranks[1])

    def _losses(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (np.logaddexp(0, eta) if self.is_logit else np.exp(eta)) - y * eta

    def _moments(self, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means and variances."""
        from scipy.special import expit

        mean = expit(eta) if self.is_logit else np.exp(eta)
        return mean, mean * expit(-eta) if self.is_logit else mean

    def _newton_step(
        self, x: np.ndarray, eta: np.ndarray, start: np.ndarray, l1: np.ndarray, l2: np.ndarray
    ) -> tuple[float, Optimum]:
        """The change of level, and the slopes, at the least of the penalised quadratic."""
        mean, variance = self._moments(eta)
        variance = np.maximum(variance, _LEAST_VARIANCE * variance.max())
        columns = Columns(x, self.rows.x.weights * variance, self.rows.x.intercept)
        working = (self.y - mean) / variance
        shift = np.average(working, weights=columns.weights) if columns.intercept else 0.0
        z = columns.standard()
        units = columns.units
        target = z @ (start * units) + columns.roots * (working - shift)
        found = self._solve_columns(
            z, target, columns.noise, start * units, l1 / units, l2 / units**2
        )
        point = found.point / units
        return shift - columns.means @ (point - start), found._replace(point=point)

    def _solve_set(
        self, chosen: np.ndarray, start: np.ndarray, l1: np.ndarray, l2: np.ndarray
    ) -> tuple[Solved, np.ndarray]:
        x = self.rows.x.centred(chosen)
        weights = self.rows.x.weights
        level = self.solved.level

        def objective(eta: np.ndarray, point: np.ndarray) -> float:
            used = point != 0
            sizes = np.abs(point[used])
            return weights @ self._losses(eta, self.y) + sizes @ (l1[used] + l2[used] * sizes / 2)

        eta = self.rows.offset + level + x @ start
        for _ in range(_MOST_STEPS):
            shift, found = self._newton_step(x, eta, start, l1, l2)
            change = shift + x @ (found.point - start)
            before = objective(eta, start)
            allowed = before + _LOSS_ROUNDING * (abs(before) + weights.sum())
            length = 1.0
            point = found.point
            while not objective(eta + length * change, point) <= allowed and length > EPSILON:
                length /= 2
                point = (point + start) / 2
            start = point
            level += length * shift
            eta = self.rows.offset + level + x @ start
            mean, variance = self._moments(eta)
            has_settled = (
                np.average(change**2, weights=weights * (variance + _TINY)) <= self.tolerance
            )
            if has_settled or not found.is_reached:
                break
        found = found._replace(point=start, is_reached=found.is_reached and has_settled)
        deviance = 2 * weights @ self._losses(eta, self.y)
        return Solved(level, chosen, found, deviance), self.rows.x.roots * (self.y - mean)

    def held_out_error(self, solved: Solved, whole: Rows, held: np.ndarray) -> float:
        eta = whole.offset[held] + self.linear_predictor(solved, whole.x.given[held])
        return np.average(self._losses(eta, whole.y.given[held, 0]), weights=whole.y.weights[held])
