"""Looks for slow corners in every estimator, on data that none was tuned for.

python benchmarks/survey.py layouts lasso pls    one table, for names that match
python benchmarks/survey.py                      all tables

layouts  each interface and shape of data, as a multiple of the plain stack's time
single   microseconds for a call of one problem
methods  each method of the result, as a multiple of the fit's time
growth   the time of ten times the fits, and the megabytes that they take beyond their result
threads  the gain from more threads

Each estimator has as many fits as take about a tenth of a second. A dash is what it does not take.
"""

import copy
import re
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import manyfit as mf
from benchmarks.survey_calls import ESTIMATORS, Job
from manyfit._engine.machine import default_threads

INTERFACES = "pandas polars arrow formula xarray".split()
SHAPES = "gaps weights ragged shuffled windows".split()
METHODS = {
    "cov": lambda fit, job: fit.cov,
    "conf_int": lambda fit, job: fit.conf_int(),
    "test": lambda fit, job: fit.test(dict.fromkeys(fit.terms[-1:], 1)),
    "anova": lambda fit, job: fit.anova(),
    "vif": lambda fit, job: fit.vif,
    "predict": lambda fit, job: fit.predict(job.X),
    "interval": lambda fit, job: fit.predict_interval(job.X),
    "residuals": lambda fit, job: fit.residuals(job.X, job.y),
    "cooks": lambda fit, job: fit.diagnostics(job.X, job.y).cooks_distance,
    "tidy": lambda fit, job: fit.tidy(),
    "glance": lambda fit, job: fit.glance(),
    "to_xarray": lambda fit, job: fit.to_xarray(),
    "summary": lambda fit, job: fit.summary(),
    "select": lambda fit, job: fit[::2],
    "concat": lambda fit, job: mf.concat([fit, fit]),
    "reopen": lambda fit, job: reopen(fit),
}


def reopen(fit):
    with tempfile.TemporaryDirectory() as folder:
        fit.save(Path(folder, "fit"))
        return mf.load(Path(folder, "fit"))


def seconds(run, *arguments, **keywords):
    """The best of a few, or None if the call is refused."""
    times = []
    while len(times) < 2 or (sum(times[1:]) < 0.1 and len(times) < 20):
        start = time.perf_counter()
        try:
            run(*arguments, **keywords)
        except (AttributeError, TypeError, ValueError):
            return None
        times.append(time.perf_counter() - start)
    return min(times)


def sized(name, lasting=0.1, most=170_000):
    count = 64
    while (spent := seconds(Job(name, count).stack())) < lasting / 4 and count < 100_000:
        count *= 3
    return Job(name, max(min(int(count * lasting / spent), most), 64))


def over(times, base):
    return [spent and spent / base for spent in times]


def layouts(name):
    job = sized(name)
    base = seconds(job.stack())
    times = [seconds(getattr(job, shape)()) for shape in INTERFACES + SHAPES]
    return [1e6 * base / job.count, *over(times, base)]


def single(name):
    job = Job(name, 1)
    return over([seconds(getattr(job, shape)()) for shape in ["stack", *INTERFACES]], 1e-6)


def methods(name):
    job = sized(name)
    fit = job.stack().fit()
    times = [seconds(lambda use=use: use(copy.copy(fit), job)) for use in METHODS.values()]
    return over(times, seconds(job.stack()))


def growth(name):
    job = sized(name)
    large = Job(name, 10 * job.count).stack()
    tracemalloc.start()
    fit = large.fit()
    result, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del fit
    given = sum(array.nbytes for array in large.arguments)
    return [seconds(large) / seconds(job.stack()), *over([given, result, peak - result], 1e6)]


COUNTS = sorted({min(2**k, default_threads()) for k in range(1, 8)})


def threads(name):
    call = sized(name, most=1_000_000).stack()
    base = seconds(call, threads=1)
    return [1e3 * base, *(base / seconds(call, threads=count) for count in COUNTS)]


TABLES = {
    layouts: ["µs a fit", *INTERFACES, *SHAPES],
    single: ["arrays", *INTERFACES],
    methods: list(METHODS),
    growth: ["time", "input", "result", "beyond"],
    threads: ["ms on 1", *map(str, COUNTS)],
}


def main(*words):
    warnings.simplefilter("ignore")
    tables = [table for table in TABLES if table.__name__ in words] or TABLES
    patterns = [word for word in words if word not in (t.__name__ for t in TABLES)] or [""]
    for table in tables:
        print(f"\n{table.__name__:26}", *(f"{head:>9}" for head in TABLES[table]))
        for name in ESTIMATORS:
            if any(re.search(pattern, name) for pattern in patterns):
                cells = ("-" if cell is None else f"{cell:.2f}" for cell in table(name))
                print(f"{name:26}", *(f"{cell:>9}" for cell in cells), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
