"""Scans of survival times against each pair's whole fit, and the newer scans against R."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support import ROOT, close, quiet, same_bits

import manyfit as mf

NAMES = "coef", "stderr", "pvalue", "df_terms"


@pytest.mark.parametrize(
    ("name", "response", "options"),
    [
        ("linear", "y", {"interaction": "e"}),
        ("logit", "case", {"interaction": "e", "family": "binomial"}),
        ("cox", "time", {"family": "cox", "event": "event"}),
        (
            "stratified",
            "time",
            {"family": "cox", "event": "event", "entry": "entry", "strata": "site"}
            | {"interaction": "e"},
        ),
    ],
)
def test_against_r(name, response, options):
    known = json.loads((ROOT / "tests" / "references" / "scans.json").read_text())
    G = np.array(known["data"].pop("G"), float)
    frame = pd.DataFrame(known["data"])
    found = mf.scan(G, frame[response], ("~ age", frame), **options)
    close(found.coef, np.array([own["coef"] for own in known["fits"][name]]), 1e-6)
    close(found.cov, np.array([own["cov"] for own in known["fits"][name]]), 1e-6)


def study(seed, rows=60, predictors=70):
    rng = np.random.default_rng(seed)
    G = rng.binomial(2, 0.2, (rows, predictors)).astype(float)
    C = rng.normal(size=(rows, 2))
    times = np.ceil(8 * rng.exponential(size=(rows, 2)) / np.exp(0.5 * C[:, :1] + G[:, 5:6]))
    return G, C, times, 1.0 * (rng.random((rows, 2)) < 0.7)


@quiet
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tests": "textbook", "weights": np.linspace(0, 2, 60), "offset": np.linspace(0, 1, 60)},
        {"strata": np.resize(["a", "b", None], 60), "entry": np.resize([0, 0.5], 60)},
        {"cov": mf.Cluster(np.arange(60) % 20)},
        {"freq_weights": np.arange(60) % 3},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_pair_is_its_whole_fit(options):
    G, C, times, events = study(0)
    G[:, 0] = 1
    G[:, 1] = np.nan
    G[:, 2] = events[:, 0] == 0  # no carrier has an event
    G[3, 3::4] = C[4, 0] = times[6, 1] = events[7, 0] = np.nan
    found = mf.scan(G, times, C, "cox", event=events, **options)
    X = np.stack([np.column_stack([C, g]) for g in G.T])
    for k in range(2):
        whole = mf.cox(X, times[:, k], event=events[:, k], **options)
        for name in NAMES:
            close(getattr(found, name)[:, k, 0], getattr(whole, name)[:, -1], 1e-6, 1e-9)
        same_bits(found[:, k], whole, ["status", "nobs"])
        close(found[:, k].conf_int()[:, 0], whole.conf_int()[:, -1], 1e-6, 1e-9)
    assert found.status[2, 0] & mf.Status.SEPARATED
    assert not hasattr(found, "sigma")


@quiet
def test_hits_nearby_pairs_and_sparse_predictors():
    G, _, times, events = study(1)
    options = {"family": "cox", "event": events}
    everything = mf.scan(G, times, **options)
    close(everything.coef[:, 0], mf.cox(G.T[..., None], times[:, 0], event=events[:, 0]).coef)
    near = np.arange(70), [10, 30], 15
    hits = mf.scan(sparse.csr_array(G), times, near=near, max_pvalue=0.3, **options)
    wanted = (abs(near[0][:, None] - near[1]) <= 15) & (everything.pvalue[..., 0] <= 0.3)
    same_bits(hits, everything[wanted], NAMES)


def test_bad_calls():
    G, C, times, events = study(2)
    for options, message in [
        ({"family": "cox"}, "needs event="),
        ({"event": events}, "pass family='cox'"),
        ({"family": "Cox", "event": events}, "cox"),
        ({"family": "cox", "event": events, "firth": True}, "no link, power or firth"),
        ({"family": "cox", "event": events, "absorb": C[:, 0] > 0}, "pass strata="),
        ({"family": "cox", "event": events, "kinship": np.eye(60)}, "kinship= is for"),
        ({"family": "cox", "event": events, "draws": 99}, "draws= permutes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mf.scan(G, times, C, **options)
    with pytest.raises(ValueError, match="event has the value 2"):
        mf.scan(G, times[:, 0], C, "cox", event=events[:, 0] + 1)
    events[:, 0] += 1
    with pytest.warns(mf.FitWarning, match="70 INVALID_DATA"):
        assert not mf.scan(G, times, C, "cox", event=events).status[:, 1].any()


def test_several_keys_are_crossed_into_strata():
    G, C, times, events = study(0, predictors=6)
    frame = pd.DataFrame({"age": C[:, 0], "sex": np.arange(60) % 2, "site": np.arange(60) % 3})
    options = {"family": "cox", "event": events[:, 0]}
    crossed = mf.scan(G, times[:, 0], ("~ age", frame), strata=["sex", "site"], **options)
    joined = mf.scan(G, times[:, 0], ("~ age", frame), strata=np.arange(60) % 6, **options)
    close(crossed.pvalue, joined.pvalue, 1e-9)
    alone = mf.scan(G, times[:, 0], strata=[frame["sex"], frame["site"]], **options)
    close(alone.pvalue, mf.scan(G, times[:, 0], strata=np.arange(60) % 6, **options).pvalue, 1e-9)
