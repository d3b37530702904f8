import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import BATCHES, WINDOWS, fit_in


@pytest.fixture(params=BATCHES + WINDOWS)
def layout(request):
    return request.param


@pytest.fixture
def ols(layout):
    return fit_in(layout)


@pytest.fixture(params=["pandas", "polars", "pyarrow"])
def convert(request):
    """Turns a pandas frame, or a dict of columns, into a frame of each library."""

    def to_library(columns):
        frame = pd.DataFrame(columns)
        table = pa.Table.from_pandas(frame, preserve_index=False)
        return {"pandas": frame, "polars": pl.from_arrow(table), "pyarrow": table}[request.param]

    return to_library
