"""Scans recover an interaction, a nearby predictor's slope and a hazard ratio."""

import numpy as np
from recovery import recovers, recovery

import manyfit as mf


def own_pairs(G):
    """Each response is near one predictor."""
    return np.arange(G.shape[1]), np.arange(G.shape[1]), 0


@recovery(mf.scan, rows=[60, 600], effect=[0.1, 3, 1e6])
def test_an_interaction_with_unequal_variances(draw, effect):
    G = draw.rng.binomial(2, 0.4, (draw.rows, draw.fits))
    e = np.arange(draw.rows)[:, None] % 2
    Y = 0.5 * G + effect * G * e + e + (1 + 2 * e) * draw.normal().T
    recovers(mf.scan(G, Y, interaction=e[:, 0], near=own_pairs(G)), [0.5, effect])


@recovery(mf.scan, rows=[200], effect=[0.1, 2])
def test_a_hazard_ratio(draw, effect):
    G = draw.rng.binomial(2, 0.4, (draw.rows, draw.fits))
    age = draw.rng.normal(size=(draw.rows, 1))
    times = draw.rng.exponential(size=G.shape) / np.exp(effect * G + age)
    ends = draw.rng.exponential(2, G.shape)
    options = {"event": times <= ends, "near": own_pairs(G)}
    recovers(mf.scan(G, np.minimum(times, ends), age, "cox", **options), [effect])
