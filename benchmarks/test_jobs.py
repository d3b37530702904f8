"""The table of jobs under pytest-benchmark: pytest benchmarks -k stack"""

import pytest

from .jobs import JOBS


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", JOBS)
def test_job(benchmark, name):
    try:
        case = JOBS[name]()
    except ModuleNotFoundError as error:
        pytest.skip(f"its baseline needs {error.name}")
    benchmark.pedantic(case.ours, rounds=5, warmup_rounds=1)
