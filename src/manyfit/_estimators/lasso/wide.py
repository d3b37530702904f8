"""The lasso and least-angle regression of a fit with more regressors than rows.

Alpha is chosen by the rules of `elastic_net.py` and `likelihood_net.py`.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from ..._engine.machine import check_memory
from ..._engine.runner import Runner, call
from ..._engine.tables import Tables
from ..._kernels.batch.results import INVALID_DATA, NOT_CONVERGED, SEPARATED
from ..cross_products import Start
from ..wide.batch import Answer, least_squares_answer
from ..wide.columns import Rows, least_error
from ..wide.quadratic import criteria, side_by_side
from .angles import AngleMethod, follow_angles_of_rows
from .elastic_net import CANCELLED, CRITERION_TIE, ERROR_TIE, LEAST_RATIO, PENALISED, Penalty
from .proximal_newton import FINAL_TOLERANCE
from .working_set import LikelihoodNet, NormalNet, Solved

# The criteria allow half as many terms as rows. A path that has this many does not come back.
_HOPELESS_SHARE = 0.7
_LIKELY_KNOTS = 3  # for each row
_MOST_KNOTS = 256


def _path(net: NormalNet, alphas: np.ndarray, most_df: float) -> Iterator[Solved]:
    for alpha in alphas:
        solved = net.solve(alpha)
        yield solved
        if solved.optimum.df > most_df or net.runner.stop[0]:
            break


def _fold_errors(
    new_net: Callable[[Rows], NormalNet], rows: Rows, alphas: np.ndarray, folds: int
) -> np.ndarray:
    """NaN where some fold has no optimum. A fold in which that is infinite is left out."""
    errors = np.zeros(len(alphas))
    for training, held in rows.folds(folds):
        net = new_net(training)
        if not net.has_optimum():
            continue
        for k, solved in enumerate(_path(net, alphas, np.inf)):
            is_reached = solved.optimum.is_reached
            errors[k] += net.held_out_error(solved, rows, held) if is_reached else np.nan
    return errors


def _least_criterion(net: NormalNet, path: list[Solved], penalty: Penalty) -> int:
    """The terms are judged unshrunk. Of a lasso's alphas with the same terms, the last is taken."""
    rows = net.rows
    is_normal = not isinstance(net, LikelihoodNet)
    deviance, df, cost = np.array([(s.deviance, s.optimum.df, s.optimum.l1_cost) for s in path]).T
    unshrunk = deviance - cost
    if is_normal:
        unshrunk = rows.count * np.log(np.maximum(unshrunk, CANCELLED * np.maximum(cost, 1))) + cost
    scores = criteria(rows.count, len(rows.x), penalty.bayesian, unshrunk, df)
    best = 0
    for k, solved in enumerate(path):
        has_terms = net.multiples[solved.support].any()
        is_same = has_terms and set(solved.support) == set(path[best].support)
        shrinks_less = is_normal and penalty.ratio == 1 and is_same and scores[k] < np.inf
        if shrinks_less or scores[k] < scores[best] - CRITERION_TIE * is_normal:
            best = k
    return best


def _fit_net(
    kind: Callable[..., NormalNet], penalty: Penalty, folds: int, fit: int, rows: Rows
) -> tuple[NormalNet, float, int]:
    """A net at its best alpha, that alpha, and the flags."""
    new_net = functools.partial(kind, multiples=penalty.multiples[fit % len(penalty.multiples)])
    net = new_net(rows)
    if not net.has_optimum():
        return net, np.nan, SEPARATED
    alphas = penalty.alphas[fit % len(penalty.alphas)]
    if penalty.relative:
        alphas = alphas * (net.first_alpha() / max(penalty.ratio, LEAST_RATIO))
    best = 0
    is_scored = True
    if folds:
        errors = _fold_errors(new_net, rows, alphas, folds)
        best = least_error(errors, 0 if isinstance(net, LikelihoodNet) else ERROR_TIE)
        is_scored = not np.isnan(errors).any()
    elif len(alphas) > 1:
        path = list(_path(net, alphas, _HOPELESS_SHARE * rows.count))
        best = _least_criterion(net, path, penalty)
        is_scored = all(solved.optimum.is_reached for solved in path)
        net.solved = path[best]
    if isinstance(net, LikelihoodNet):
        net.tolerance = FINAL_TOLERANCE
    is_reached = net.solve(alphas[best]).optimum.is_reached
    return net, alphas[best], 0 if is_reached and is_scored else NOT_CONVERGED


def fit_normal_nets(start: Start, penalty: Penalty, folds: int) -> Tables:
    new_net = functools.partial(NormalNet, start.runner, penalty=penalty)

    def solve(fit: int, rows: Rows) -> Answer:
        net, alpha, flags = _fit_net(new_net, penalty, folds, fit, rows)
        df = net.solved.optimum.df + rows.x.intercept
        return least_squares_answer(rows, net.point(net.solved), [alpha, df], flags)

    return start.run_wide(solve, PENALISED)


def fit_family_nets(start: Start, penalty: Penalty, is_logit: bool, folds: int) -> Tables:
    new_net = functools.partial(LikelihoodNet, start.runner, penalty=penalty, is_logit=is_logit)

    def solve(fit: int, rows: Rows) -> Answer | int:
        if rows.y.given.min() < 0 or (is_logit and rows.y.given.max() > 1):
            return INVALID_DATA
        net, alpha, flags = _fit_net(new_net, penalty, folds, fit, rows)
        if flags == SEPARATED:
            return flags
        slopes = net.point(net.solved) / rows.x.units
        level = net.solved.level - slopes @ rows.x.means
        df = net.solved.optimum.df + rows.x.intercept
        return Answer(level, slopes, np.nan, [alpha, df], flags)

    return start.run_wide(solve, PENALISED[1:])


def _follow(runner: Runner, rows: Rows, method: AngleMethod) -> tuple[np.ndarray, bool]:
    """The knots, each as alpha and the terms; and whether they reach the end."""
    x = rows.x
    y = rows.y
    columns = side_by_side(x.standard(), rows.response())
    scales = np.hstack([[x.means, x.units, x.noise], [y.means, y.units, y.noise]])
    width = len(x) + x.intercept + 1
    capacity = _LIKELY_KNOTS * (rows.count + 2)
    while True:
        check_memory(8 * capacity * width, "The room for that many steps", "Raise alpha.")
        trace = np.empty((1, capacity * width))
        arguments = columns, scales, x.total_weight, x.intercept, runner.stop, trace, method
        knots, has_ended = divmod(call(follow_angles_of_rows, *arguments), 2)
        if has_ended or knots < capacity or capacity > _MOST_KNOTS * rows.count:
            return trace.reshape(capacity, width)[:knots], bool(has_ended)
        capacity *= 4


def follow_paths(start: Start, method: AngleMethod) -> tuple[Tables, np.ndarray]:
    """The paths are (fits, knots, alpha and the terms), padded with NaN."""
    found: dict[int, np.ndarray] = {}

    def solve(fit: int, rows: Rows) -> Answer | int:
        knots, has_ended = _follow(start.runner, rows, method)
        if not len(knots):
            return NOT_CONVERGED
        found[fit] = knots
        size = 2 * knots.nbytes * int(np.prod(start.description.shape))
        check_memory(size, "The paths of all fits")
        point = knots[-1, -len(rows.x) :] * (rows.x.units / rows.y.units[0])
        answer = least_squares_answer(rows, point, [], 0 if has_ended else NOT_CONVERGED)
        level = knots[-1, 1] if rows.x.intercept else 0.0
        return answer._replace(level=level, slopes=knots[-1, -len(rows.x) :])

    tables = start.run_wide(solve, ["r2"])
    longest = max(map(len, found.values()), default=0)
    paths = np.full((len(tables), longest, tables.coef.shape[1] + 1), np.nan)
    for fit, knots in found.items():
        paths[fit, : len(knots)] = knots
    return tables, paths
