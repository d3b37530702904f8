"""Least squares over the shared parameters φ, with each curve's own solved for at every point.

Given φ the curves are separate, and the usual solver fits them. With its own parameters first, a
curve's triangle of [J r] is

    [A    ]
    [B C  ]
    [a c ·]

and the Gauss–Newton step of φ solves (Σ CCᵀ)·δ = Σ Cc, over a set's curves. A step is halved until
the sum of squares falls. This is variable projection with Kaufman's Jacobian, for parameters that
are not linear: Ruhe and Wedin (1980), Algorithms for separable nonlinear least squares problems,
SIAM Review 22, 318–337.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...._engine.runner import Runner
from ...._engine.solving.iteration import for_each_resident
from ...._engine.tables import Tables, unpack
from ...._kernels.batch.results import NOT_CONVERGED
from ...._spec import Spec
from ..driver import Method, fit_curves
from ..marquardt import NOISE, NOISE_ALLOWANCE
from ..triangles import factor_curves
from .models import Forms
from .sets import Sets

_OWN_STEPS = 20  # of a curve, for each step of φ. One that is slow goes on at the next
_STALLED_GAIN = 1e-4  # in variances. With less on offer φ is within a hundredth of its errors
_UNSEEN_RISE = 1e-12  # the share of a sum of squares that may be rounding
_TRIALS_PER_STEP = 2  # on average, so that a descent which only halves soon ends
_LEAST_SHARE = 2.0**-12  # of a step
_MOST_STRETCH = 4.0  # of a step, or of its reciprocal
_RIDGE = 1e-14  # of columns of length 1, which only keeps the step finite
# A curve without an optimum has derivatives that hold for no useful distance. So a move of a
# nonlinear parameter by ten times its size costs as much as one row's residual.
_TRUST = 0.1
_FACTOR_EFFORT = 10  # for each parameter, in least-squares fits


class Point(NamedTuple):
    shared: np.ndarray  # a row for each set
    own: np.ndarray  # a row for each curve

    def take(self, sets: np.ndarray, curves: np.ndarray) -> "Point":
        return Point(self.shared[sets], self.own[curves])


class Linearised(NamedTuple):
    """Each array has a row for each curve."""

    lower: np.ndarray  # the triangle above
    lengths: np.ndarray  # of J's columns
    own: int

    @property
    def rss(self) -> np.ndarray:
        return self.lower[:, -1, -1]

    def are_controls(self) -> np.ndarray:
        """The curves that their own parameters do not move, as at a dose of zero."""
        return self.lengths[:, : self.own].sum(axis=1) == 0

    def without(self, curves: np.ndarray) -> "Linearised":
        """As if those in this mask said nothing of the shared parameters."""
        lower = self.lower.copy()
        lower[curves, self.own :, self.own : -1] = 0
        return self._replace(lower=lower)

    def products(self) -> tuple[np.ndarray, np.ndarray]:
        """CCᵀ and Cc."""
        corner = self.lower[:, self.own : -1, self.own : -1]
        return corner @ corner.mT, np.vecdot(corner, self.lower[:, -1:, self.own : -1])


class Normal(NamedTuple):
    """Each set's equations for φ, in units that give its columns of J the length 1.

    A parameter that is held has the identity's row, and no pull.
    """

    information: np.ndarray
    pull: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, sets: Sets, found: Linearised) -> "Normal":
        information, pull = map(sets.total, found.products())
        lengths = np.sqrt(sets.total(found.lengths[:, found.own :] ** 2))
        lengths = np.where(lengths > 0, lengths, 1)
        information = information / lengths[:, None] / lengths[..., None]
        usable = np.isfinite(information).all(axis=(1, 2), keepdims=True)
        return cls(np.where(usable, information, 0), pull / lengths, lengths)

    def holding(self, held: np.ndarray) -> "Normal":
        is_held = held[:, None] | held[..., None]
        information = np.where(is_held, np.eye(held.shape[1]), self.information)
        return Normal(information, np.where(held, 0, self.pull), self.lengths)

    def step(self) -> tuple[np.ndarray, np.ndarray]:
        """δ, and the fall in the sum of squares that it promises."""
        information = self.information + _RIDGE * np.eye(self.pull.shape[1])
        step = np.linalg.solve(information, self.pull[..., None])[..., 0]
        return step / self.lengths, np.vecdot(step, self.pull)


class Descended(NamedTuple):
    """Each array but the point's has a value for each set."""

    point: Point
    rss: np.ndarray
    converged: np.ndarray
    steps: np.ndarray

    def take(self, sets: np.ndarray, curves: np.ndarray) -> "Descended":
        return Descended(self.point.take(sets, curves), *(own[sets] for own in self[1:]))

    def put(self, sets: np.ndarray, curves: np.ndarray, other: "Descended") -> None:
        """Its steps are added."""
        self.point.shared[sets] = other.point.shared
        self.point.own[curves] = other.point.own
        self.rss[sets] = other.rss
        self.converged[sets] = other.converged
        self.steps[sets] += other.steps


@dataclasses.dataclass
class Solver:
    runner: Runner
    spec: Spec
    forms: Forms

    def fit_own(self, sets: Sets, point: Point, max_iter: int, trusted: bool = True) -> Tables:
        """Each curve's own parameters, given the shared ones."""
        form = self.forms.conditional
        method = Method(form.prepared(), form.bounds, point.own, trusted, max_iter)
        return fit_curves(self.runner, self.spec, sets.given(point.shared), method)

    def _penalties(self, own: Tables) -> np.ndarray:
        """Of the own parameters, for `factor_curves`."""
        form = self.forms.conditional
        noise = np.abs(own.residual_norm) / np.sqrt(own.nobs)
        doubtful = own.has(NOT_CONVERGED)[:, None] & (form.curve().linear == 0)
        penalties = np.where(doubtful, _TRUST * noise[:, None] / np.abs(own.coef), 0)
        on_bound = (own.coef <= form.bounds[0]) | (own.coef >= form.bounds[1])
        return np.where(on_bound, np.inf, penalties)

    def linearise(self, sets: Sets, shared: np.ndarray, own: Tables) -> Linearised:
        coef = np.hstack([own.coef, sets.each_curve(shared)])
        count, size = coef.shape
        penalties = np.zeros(coef.shape)
        penalties[:, : self.forms.own] = self._penalties(own)
        lowers = np.empty((count, (size + 1) * (size + 2) // 2))
        lengths = np.empty(coef.shape)
        arguments = factor_curves, self.forms.whole.curve(), coef, penalties, lowers, lengths
        effort = _FACTOR_EFFORT * size
        for_each_resident(self.runner, sets.data, *arguments, effort=effort, spreads=False)
        return Linearised(unpack(lowers, size + 1), lengths, self.forms.own)

    def _propose(
        self, normal: Normal, shared: np.ndarray, held: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`Normal.step`, also holding the parameters that it would take past their bounds."""
        lower, upper = self.forms.shared_bounds

        def pressing(direction: np.ndarray) -> np.ndarray:
            return ((shared <= lower) & (direction <= 0)) | ((shared >= upper) & (direction >= 0))

        held = held | pressing(normal.pull)
        step, gain = normal.holding(held).step()
        if (further := pressing(step) & ~held).any():
            step, gain = normal.holding(held | further).step()
        return step, gain

    def descend(
        self, sets: Sets, start: Point, held: np.ndarray, enough: np.ndarray, max_steps: int
    ) -> Descended:
        """A set has converged once the gain on offer is under `enough` of its residuals' mean
        square. `held` has a row for each set.
        """
        count = len(sets.sizes)
        best = Point(start.shared.copy(), start.own.copy())
        rss = np.full(count, np.inf)
        gain = np.full(count, np.inf)
        step = np.zeros(best.shared.shape)
        share = np.ones(count)
        steps = np.zeros(count, np.int64)
        rows = sets.total(sets.data.lengths())
        converged = np.zeros(count, bool)
        going = np.arange(count)
        for _ in range(1 + _TRIALS_PER_STEP * max_steps):
            if not len(going):
                break
            some, curves = sets.take(going)
            shared = best.shared[going] + share[going, None] * step[going]
            shared = shared.clip(*self.forms.shared_bounds)
            own = self.fit_own(some, Point(shared, best.own[curves]), _OWN_STEPS)
            found = self.linearise(some, shared, own)
            normal = Normal.of(some, found)
            proposal, offer = self._propose(normal, shared, held[going])

            trial = some.total(found.rss)
            floor = NOISE_ALLOWANCE * NOISE**2 * some.total(own.outputs["response_norm"] ** 2)
            better = (trial <= rss[going] * (1 + _UNSEEN_RISE) + floor) & (offer < np.inf)
            stretch = _stretch(normal, step[going], gain[going], share[going])
            share[going] = np.where(better, stretch, share[going] / 2)
            moved = going[better]
            its_curves = some.each_curve(better)
            best.shared[moved] = shared[better]
            best.own[curves[its_curves]] = own.coef[its_curves]
            slowed = ~(offer < gain[going]) | ~better
            rss[moved] = trial[better]
            step[moved] = proposal[better]
            gain[moved] = offer[better]
            steps[moved] += 1

            variance = rss[going] / rows[going]
            wanted = np.where(slowed, np.maximum(enough[going], _STALLED_GAIN), enough[going])
            has_start = steps[going] > 0
            converged[going] = has_start & (gain[going] <= wanted * variance + floor)
            hopeful = has_start & (share[going] > _LEAST_SHARE) & (steps[going] <= max_steps)
            going = going[hopeful & ~converged[going]]
        return Descended(best, rss, converged, np.maximum(steps - 1, 0))


def _stretch(normal: Normal, last: np.ndarray, gain: np.ndarray, share: np.ndarray) -> np.ndarray:
    """The share of the last step at which the pull along it would have vanished, by the secant.

    Gauss and Newton's steps miss by a steady factor where residuals are large. So the next step
    takes that share (Barzilai and Borwein 1988, IMA Journal of Numerical Analysis 8, 141–148).
    """
    left = np.vecdot(normal.pull * normal.lengths, last) / gain
    stretch = np.where(left < 1, share / (1 - left), _MOST_STRETCH)
    return stretch.clip(1 / _MOST_STRETCH, _MOST_STRETCH)
