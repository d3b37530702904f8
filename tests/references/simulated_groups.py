"""Seeded problems that are hard for a mixed model. Run as a script, it writes them for mixed.R."""

import sys

import numpy as np
import pandas as pd

FORMULAS = {
    "intercept": "y ~ x + (1 | g)",
    "slope": "y ~ x + (1 + x | g)",
    "uncorrelated": "y ~ x + (1 + x || g)",
    "three": "y ~ x + z + (1 + x + z | g)",
    "nested": "y ~ x + (1 | g/h)",
    "crossed": "y ~ x + (1 + x | g) + (1 | h)",
    "binomial": "I(y > 0) ~ x + (1 | g)",
    "poisson": "count ~ x + (1 + x | g)",
}


def simulate(kind, fits=60, seed=0):
    """Zero variances, correlations of ±1, tiny and unbalanced groups, and wild units."""
    rng, frames = np.random.default_rng([seed, list(FORMULAS).index(kind)]), []
    for fit in range(fits):
        groups = rng.choice([3, 4, 6, 10, 25, 60])
        sizes = np.maximum(rng.geometric(1 / rng.choice([3, 5, 12]), groups), 1)
        sizes[:3] += 3
        g = np.repeat(np.arange(groups), sizes)
        x, z = (
            rng.normal(size=(2, len(g))) + rng.choice([0, 1]) * rng.normal(size=(2, groups))[:, g]
        )
        h, rho = rng.integers(0, 4, len(g)), rng.choice([-1, 0, 0.5, 1])
        sds, (a, b) = rng.choice([0, 0.3, 1, 10], 3), rng.normal(size=(2, groups))[:, g]
        sds = sds.clip(0, 1) if kind in ("binomial", "poisson") else sds
        mean = sds[0] * a + sds[2] * rng.normal(size=4)[h] * (kind in ("nested", "crossed"))
        mean += sds[1] * (rho * a + (1 - rho**2) ** 0.5 * b) * x * ("x |" in FORMULAS[kind]) / 2
        unit, origin = rng.choice([1, 1, 1e-4, 1e4]), rng.choice([0, 0, 0, 30])
        columns = {"fit": fit, "g": g, "h": h, "x": (x + origin) * unit, "z": z}
        columns |= {
            "y": mean + rng.standard_t(5, len(g)),
            "count": rng.poisson(np.exp(1 + mean.clip(-5, 5))),
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


if __name__ == "__main__":
    fits = int(sys.argv[1]) if len(sys.argv) > 1 else 60
    tables = [
        simulate(kind, fits).assign(kind=kind, formula=text) for kind, text in FORMULAS.items()
    ]
    pd.concat(tables).to_csv(sys.stdout, index=False)
