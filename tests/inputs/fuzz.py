"""Feeds each parser seeded nonsense, under a cap on memory. Prints whatever is not a clear error.

python tests/inputs/fuzz.py [cases] [seed]
"""

import copy
import json
import random
import resource
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

import manyfit as mf

ROWS = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (30, 4)), columns=list("yabc"))
ROWS = ROWS.assign(g=np.resize(list("uvw"), 30), t=pd.date_range("2020", periods=30))
NUMBERS = "0 1 2 -1 3.5 1e999 99999999999999999999 9**9**9 10**9".split()
SIGNS = "+ + + - * : / ** ^ | || ~ ( ) ( ) [ ] { } , = . ` ' \" \\ % \0 \n é".split(" ")
CALLS = (
    "log( I( C( poly( bs( cr( lag( diff( offset( s( scale( Q( np.exp( df= by= k= levels=".split()
)
ABSURD = [
    "a + " * 30_000 + "b",
    "(" * 3000 + "a" + ")" * 3000,
    "I(" + "-" * 9000 + "a)",
    "I(a" + "+a" * 9000 + ")",
    "I(a" + "+a" * 300 + ")",
    "*".join(f"I(a+{k})" for k in range(40)),
    "(a + b + c)**40",
    "(a + b)**999999999999",
    "I(a + 9**9**9)",
    "I(a + (1 << 10**12))",
    "poly(a, 10**9)",
    "bs(a, df=10**9)",
    "cr(a, df=10**6)",
    "s(a, k=10**6)",
    "lag(a, 10**30)",
    "I('a' * 10**12)",
    "I([a] * 10**11)",
    "a" + ":a" * 20_000,
    "a" + "*1" * 9000,
    "-" * 9000 + "a",
    "(1 | " + "/".join("g" * 3000) + ")",
    "I(" + "diff(" * 30 + "a" + ")" * 31,
    "c``a",
    "C(g, a)",
]


def text(rng, words):
    return rng.choice(["", " "]).join(rng.choices(words, k=rng.randint(1, 9)))


def formulas(rng, count):
    right = [*ABSURD, *(text(rng, [*"abcgtabcg", *NUMBERS, *SIGNS, *CALLS]) for _ in range(count))]
    right += [
        f"{rng.choice(CALLS[:12])}{rng.choice('agt')}, "
        f"{text(rng, [*NUMBERS, *CALLS[13:], 'a', ','])[:9]})"
        for _ in range(count)
    ]
    for k, own in enumerate(right):
        for estimator in (
            (mf.ols, mf.mixed, mf.gam)
            if k < len(ABSURD)
            else [rng.choice([mf.ols, mf.mixed, mf.gam])]
        ):
            yield own, lambda own=own, estimator=estimator: estimator(f"y ~ {own}", ROWS)
        yield own, lambda own=own: mf.ols("y ~ a", ROWS, weights=own)


def hypotheses(rng, count):
    fit = mf.ols("y ~ a + b + g", ROWS)
    for own in (
        *ABSURD,
        "a, " * 20_000 + "b",
        *(text(rng, [*"ababg==", "_term9", *NUMBERS, *SIGNS]) for _ in range(count)),
    ):
        yield own, lambda own=own: fit.test(own)


def durations(rng, count):
    words = [*NUMBERS, ".", " ", "d", "h", "mo", "y", "q", "min", "ns", "days", "é", "٣", "\0"]
    for own in (
        "1d" * 10**6,
        "9" * 10**6 + "d",
        "1 " * 10**5,
        "1y" * 10**5 + "!",
        *(text(rng, words) for _ in range(count)),
    ):
        for kind in mf.Rolling, mf.Decay:
            yield own, lambda own=own, kind=kind: mf.ols("y ~ a", ROWS, window=kind(own, on="t"))


def places(node):
    for key, child in (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    ):
        yield node, key
        yield from places(child)


def use(path):
    """A file that opens must be safe to use, though what it says may be nonsense."""
    fit = mf.load(path)
    try:
        fit = fit.fit() if isinstance(fit, mf.Accumulator) else fit
        fit.summary(), fit.tidy(), fit.predict(ROWS), fit.cov
    except Exception as error:
        if isinstance(error, MemoryError):
            raise


def files(rng, count):
    fits = [
        mf.ols("y ~ bs(a, df=4) + b", ROWS, by="g", cov="HC1"),
        mf.ols("y ~ a | g", ROWS),
        mf.ols("y + c ~ a", ROWS, window=mf.Rolling("9d", on="t")),
        mf.mixed("y ~ a + (1 | g)", ROWS),
        mf.lasso("y ~ a + g", ROWS),
        mf.gam("y ~ s(a)", ROWS),
        mf.Accumulator("y ~ a", "g").update(ROWS),
    ]
    with tempfile.TemporaryDirectory() as folder:
        path, saved = Path(folder, "fit"), []
        for fit in fits:
            fit.save(path)
            with zipfile.ZipFile(path) as archive:
                saved.append({name: archive.read(name) for name in archive.namelist()})
        for _ in range(count):
            members = copy.copy(rng.choice(saved))
            document, name = json.loads(members["manyfit.json"]), rng.choice(list(members))
            node, key = rng.choice(list(places(document)))
            if rng.random() < 0.7 or name == "manyfit.json":
                node[key] = rng.choice([None, -1, 10**12, 0.5, "x", [], {}, True, {"array": name}])
                members["manyfit.json"], name = json.dumps(document), f"{key} = {node[key]}"
            else:
                cut, own = rng.randrange(len(members[name])), members[name]
                huge = own.replace(b"'shape': (", b"'shape': (99999999999, ", 1).replace(
                    b" " * 13 + b"\n", b"\n", 1
                )
                members[name] = rng.choice(
                    [own[:cut], own[:cut] + rng.randbytes(1) + own[cut + 1 :], huge]
                )
            with zipfile.ZipFile(path, "w") as archive:
                for member, content in members.items():
                    archive.writestr(member, content)
            yield name, lambda: use(path)


def is_clear(error):
    """Ours, and about the input rather than the interpreter."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    ours = "manyfit" in Path(place.filename).parts and place.line.startswith("raise")
    return (
        ours and isinstance(error, ValueError | TypeError | MemoryError) and len(str(error)) < 3000
    )


def main(count=300, seed=0):
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    for source in formulas, hypotheses, durations, files:
        for given, run in source(random.Random(seed), count):
            start = time.perf_counter()
            try:
                run()
            except Exception as error:
                if not is_clear(error):
                    print(source.__name__, f"{given!r:.60}", f"{error!r:.120}", flush=True)
            if (seconds := time.perf_counter() - start) > 1:
                print(
                    f"{seconds:.0f} s",
                    source.__name__,
                    f"{given!r:.60}",
                    file=sys.stderr,
                    flush=True,
                )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
