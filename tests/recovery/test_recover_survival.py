"""Cox's model and the exact conditional logit recover what they model."""

import numpy as np
from recovery import covers, recovers, recovery

import manyfit as mf

UNITS = np.array([365.0, 0.01])
CENTRES = np.array([19_000.0, 0.0])


@recovery(mf.cox, effect=[0.1, 3], longest=[0.5, 20])
def test_cox(draw, effect, longest):
    standard = np.dstack([draw.normal(), draw.rng.exponential(size=(draw.fits, draw.rows)) - 1])
    X = CENTRES + UNITS * standard
    slopes = np.array([effect, -effect / 2])
    life = draw.rng.exponential(size=X.shape[:2]) * np.exp(-standard @ slopes)
    limit = draw.rng.uniform(0, longest, X.shape[:2])
    time = np.minimum(life, limit)
    event = life <= limit
    fit = mf.cox(X, time, event=event)
    latest_first = np.argsort(-time, axis=1)

    def loss(coef):
        eta = np.take_along_axis(np.vecdot(X - CENTRES, coef[:, None]), latest_first, 1)
        with np.errstate(invalid="ignore"):
            terms = np.logaddexp.accumulate(eta, axis=1) - eta
        return np.sum(terms, axis=1, where=np.take_along_axis(event, latest_first, 1))

    has_no_optimum = fit.status & (mf.Status.SEPARATED | mf.Status.TOO_FEW_ROWS) != 0
    recovers(fit, slopes / UNITS, loss, has_no_optimum & (draw.rows <= 20))
    if draw.rows > 20:
        covers(fit.survival(CENTRES[None], 0.3).conf_int(), np.exp(-0.3))


@recovery(mf.choice, rows=[60, 600], effect=[0.1, 2])
def test_matched_sets(draw, effect):
    x = draw.normal()
    case = np.arange(draw.rows) // 5
    y = effect * x + draw.normal()[:, case] + draw.rng.logistic(size=x.shape) > 0
    fit = mf.choice(x[..., None], y, case=case)
    recovers(fit, [effect], excused=(fit.status == mf.Status.SEPARATED) & (draw.rows <= 60))
