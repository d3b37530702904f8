"""Null data for times to an event, and for matched sets."""

import numpy as np

import manyfit as mf

from .draws import UNWEIGHTED, Null

_IN_A_SET = 4


def cox(longest=np.inf, steps=None, late=False, **options):
    """Follow-up is uniform up to the longest. Times may be rounded up to so many steps a unit."""

    def fit(d):
        life = d.rng.exponential(size=d.shape) * np.exp(-d.signal)
        limit = longest * d.rng.random(d.shape)
        time = np.minimum(life, limit)
        time = time if steps is None else np.ceil(steps * time)
        entry = d.rng.random(d.shape) / 4 if late else None
        time = time + entry if late else time
        own = {"event": life <= limit, "entry": entry, "baseline": False}
        return d.fit(mf.cox, time, **own, **options)

    return fit


def matched(d):
    """Each row of the draw is a set, whose first two members have the regressors."""
    members = np.arange(_IN_A_SET) < 2
    X = (d.X[:, :, None] * members[:, None]).reshape(len(d.X), -1, d.X.shape[2])
    level = d.signal[..., None] * members + d.noise()[..., None]
    y = (level + d.rng.logistic(size=level.shape) > 0) + d.gaps[..., None]
    case = np.arange(X.shape[1]) // _IN_A_SET
    return mf.choice(X, y.reshape(len(X), -1), case=case, tests=d.tests)


def _null(fit, tested_from, share=0.3, **options):
    return Null(fit, designs=UNWEIGHTED, term=0, tested_from=tested_from, share=share, **options)


NULLS = {
    "cox": _null(cox(), 8),
    "cox, few events": _null(cox(0.2), 50, effect=1),
    "cox, ties": _null(cox(3, steps=5), 12),
    "cox, late entry": _null(cox(2, late=True), 20),
    "cox, HC1": _null(cox(5, cov="HC1"), 200),
    "choice, matched sets": _null(matched, 20, 0.1, effect=0.8),
}
